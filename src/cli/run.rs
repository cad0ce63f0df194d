//! `tilesim run`.

use std::io::Write;
use std::path::PathBuf;

use super::inputs::Inputs;
use super::source::Source;
use super::{Status, Stop, arrays, choice, operations, ptx, replay};
use crate::inspect::{Capture, MAGIC};
use crate::single::Tensor;
use crate::{Dtype, Target};

/// How many elements of each array the summary shows.
const SHOWN: usize = 4;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tilesim run matmul.toml --output out.npz
  tilesim run softmax.json --target h100 --output out.npz
  tilesim run bug.tilesim --show acc --page report.html")]
pub struct Arguments {
    /// One config in JSON or TOML, a PTX launch in JSON, or a capture; `-` is standard input
    file: PathBuf,
    /// Run the config with this `id`, if the file has several
    #[arg(long)]
    id: Option<String>,
    /// The target of a PTX launch, or one to use instead of a config's own
    #[arg(long)]
    target: Option<Target>,
    /// Seeds the inputs that no file gives, or picks a launch's schedule
    #[arg(long)]
    seed: Option<u64>,
    /// Take a config's inputs from a .npy, .npz or safetensors file; may be repeated
    #[arg(long = "input", short, value_name = "[NAME=]FILE")]
    inputs: Vec<PathBuf>,
    /// Write the inputs and the results here
    #[arg(long, short, value_name = "OUT.npz")]
    output: Option<PathBuf>,
    #[command(flatten)]
    launch: replay::Arguments,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let bytes = source.runnable().map_err(Stop::bad_input)?;
    let text = std::str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}');
    let is_capture = bytes.starts_with(MAGIC);
    if !is_capture && !ptx::is_launch(&arguments.file, text) {
        return run_config(arguments, &bytes, out);
    }
    if arguments.id.is_some() || !arguments.inputs.is_empty() {
        return Err(Stop::bad_input(
            "--id and --input are for configs; a launch has its own inputs",
        ));
    }
    let (mut capture, forms) = if is_capture {
        let capture = Capture::read(&bytes).map_err(|cause| format!("{source}: {cause}"));
        (capture.map_err(Stop::bad_input)?, replay::Forms::new())
    } else {
        ptx::read(&arguments.file, text, arguments.target)?
    };
    drop(bytes);
    if let Some(target) = arguments.target.filter(|&target| target != capture.launch.target) {
        let own = capture.launch.target;
        return Err(Stop::bad_input(format!(
            "{source}: this was captured on {own}, not on {target}"
        )));
    }
    capture.settings.seed = arguments.seed.unwrap_or(capture.settings.seed);
    replay::replay(capture, &arguments.launch, arguments.output.as_deref(), &forms, out)
}

fn run_config(arguments: &Arguments, bytes: &[u8], out: &mut impl Write) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let file = source.configs_in(bytes);
    let config = &choice::legal_config(source, &file, arguments.id.as_deref(), arguments.target)?;
    if arguments.launch != replay::Arguments::default() {
        return Err(Stop::bad_input(format!(
            "{source} is a config, and some of these options are for launches; `tilesim explain` draws a config"
        )));
    }
    let mut inputs = Inputs::open(&arguments.inputs, arguments.seed.unwrap_or_default())?;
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
        arrays::write_npz(path, &all).map_err(|cause| Stop::cannot_write(path, cause))?;
        summary.push(format!("wrote {}", path.display()));
    }
    writeln!(out, "{}", summary.join("\n"))?;
    Ok(Status::Well)
}

/// Such as `float32[64, 128] = 0.5, -1, 0.25, 0, ... (from -1 to 1)`.
pub fn summarize(tensor: &Tensor) -> String {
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
