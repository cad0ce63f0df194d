//! `tilesim run`.

use std::io::Write;
use std::path::PathBuf;

use super::check::{describe, locate};
use super::inputs::Inputs;
use super::source::Source;
use super::{Status, Stop, arrays, operations};
use crate::config::{Record, Verdict};
use crate::single::Tensor;
use crate::{Dtype, Target};

/// How many elements of each array the summary shows.
const SHOWN: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// One config in JSON or TOML; `-` is standard input
    file: PathBuf,
    /// Run the config with this `id`, if the file has several
    #[arg(long)]
    id: Option<String>,
    /// Use this target instead of the config's own
    #[arg(long)]
    target: Option<Target>,
    /// Seeds the inputs that no file gives
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Take inputs from a .npy, .npz or safetensors file; may be repeated
    #[arg(long = "input", short, value_name = "[NAME=]FILE")]
    inputs: Vec<PathBuf>,
    /// Write the inputs and the results here
    #[arg(long, short, value_name = "OUT.npz")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let record = choose_record(source, arguments)?;
    let (config, verdict) = (&record.config, Verdict::of(&record.config));
    if !verdict.ok {
        return Err(Stop::Report(Status::Fault, describe(&verdict, &record, source)));
    }
    let mut inputs = Inputs::open(&arguments.inputs, arguments.seed)?;
    let results = operations::run(config, &mut inputs)?;

    let mut summary = vec![format!("{} on {}", config.operation.name(), config.target)];
    let mut all = Vec::new();
    for (name, tensor, origin) in inputs.into_used() {
        summary.push(format!("input  {name} ({origin}): {}", summarize(&tensor)));
        all.push((name, tensor));
    }
    for (name, tensor) in results.arrays {
        summary.push(format!("result {name}: {}", summarize(&tensor)));
        all.push((name, tensor));
    }
    summary.extend(results.notes);
    if let Some(path) = &arguments.output {
        arrays::write_npz(path, &all).map_err(|cause| {
            Stop::bad_input(format!("cannot write {}: {cause}", path.display()))
        })?;
        summary.push(format!("wrote {}", path.display()));
    }
    writeln!(out, "{}", summary.join("\n"))?;
    Ok(Status::Well)
}

fn choose_record(source: Source, arguments: &Arguments) -> Result<Record, Stop> {
    let file = source.configs().map_err(Stop::bad_input)?;
    let mut records = file.records(arguments.target).filter(|record| {
        let id = record.as_ref().map_or_else(|error| &error.id, |record| &record.config.id);
        arguments.id.is_none() || *id == arguments.id
    });
    let id = arguments.id.as_deref().unwrap_or_default();
    let first = records.next();
    let first =
        first.ok_or_else(|| Stop::bad_input(format!("{source}: no config has the id {id:?}")))?;
    let located = |error| Stop::bad_input(locate(&error, source));
    match (first.map_err(located)?, records.next().transpose().map_err(located)?) {
        (only, None) => Ok(only),
        (_, Some(Record { line, .. })) => Err(Stop::bad_input(format!(
            "{source}:{line}: this is a second config; choose one with --id and an `id` of its own"
        ))),
    }
}

/// Such as `float32[64, 128] = 0.5, -1, 0.25, 0, ... (from -1 to 1)`.
fn summarize(tensor: &Tensor) -> String {
    let show = |value: f64| match tensor.dtype() {
        Dtype::Float(_) if value != 0.0 && !(1e-3..1e6).contains(&value.abs()) => {
            format!("{value:.3e}")
        }
        Dtype::Float(_) => format!("{value:.4}"),
        _ if value.abs() >= 1e15 => format!("{value:.3e}"),
        _ => value.to_string(),
    };
    let values = tensor.values();
    let first: Vec<_> = values.iter().take(SHOWN).copied().map(show).collect();
    let mut text = format!("{}{:?} = {}", tensor.dtype(), tensor.shape(), first.join(", "));
    if values.len() > SHOWN {
        let [least, most] =
            [f64::min, f64::max].map(|pick| values.fold(f64::NAN, |a, &b| pick(a, b)));
        let nans = values.iter().filter(|value| value.is_nan()).count();
        let nans = if nans > 0 { format!(", and {nans} NaN") } else { String::new() };
        text += &format!(", ... ({} to {}{nans})", show(least), show(most));
    }
    text
}
