//! `tilesim run` on a whole launch.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use tilesim_emulator::probe::{Buffer, Probe, Snapshot};
use tilesim_isa::host_shape;

use super::answer::Answer;
use super::{Status, Stop, arrays, complain};
use crate::single::Tensor;
use crate::{Array, Checks, Dtype, Error, Producer, Require, Severity};
use tilesim_runtime::inspect::{Capture, Replay};

type Named = Vec<(String, Tensor)>;
/// The type and shape in which `--output` has each buffer of a PTX launch, if not its own.
pub type Forms = BTreeMap<String, (Dtype, Vec<usize>)>;

#[derive(clap::Args, Default, PartialEq)]
#[command(
    next_help_heading = "Options for a launch (a capture's own settings replace the defaults)"
)]
#[group(skip)]
pub struct Arguments {
    /// Stop the kernel at its first error (raise), report errors and go on (warn), or skip the
    /// checks (off) [default: raise]
    #[arg(long, value_parser = ["raise", "warn", "off"])]
    checks: Option<String>,
    /// Stop at the first NaN or infinity that an operation computes from finite inputs
    #[arg(long)]
    stop_at_nan: bool,
    /// Fail if a GPU cluster or a TPU grid step runs more than N instructions [default: 250000000]
    #[arg(long, value_name = "N")]
    step_limit: Option<NonZeroU64>,
    /// Also report patterns that break the vendor's documented rules but work on real chips
    #[arg(long)]
    strict: bool,
    /// Fail unless the run proves that every schedule gives the same result
    #[arg(long, value_parser = ["deterministic"])]
    require: Option<String>,
    /// If the launch is not proved deterministic, rerun it under N other schedules and compare
    /// the results [default: no reruns]
    #[arg(long, value_name = "N")]
    schedules: Option<NonZeroU32>,
    /// The compiler that built the kernel, which decides the tolerated patterns and the suggested
    /// fixes [default: inferred from the kernel]
    #[arg(long, value_parser = ["mosaic", "triton", "gluon", "cuda"])]
    producer: Option<String>,
    /// Print the final state of this buffer, barrier or semaphore; may be repeated
    #[arg(long, value_name = "NAME")]
    show: Vec<String>,
    /// Write the order of events as a Perfetto trace
    #[arg(long, value_name = "OUT.json")]
    pub timeline: Option<PathBuf>,
    /// Write an HTML report of the findings, the memory and the timeline
    #[arg(long, value_name = "OUT.html")]
    pub page: Option<PathBuf>,
}

pub fn replay(
    mut capture: Capture,
    arguments: &Arguments,
    output: Option<&Path>,
    forms: &Forms,
    answer: &mut Answer,
) -> Result<Status, Stop> {
    let Arguments {
        checks, stop_at_nan, step_limit, strict, producer, show, timeline, page, ..
    } = arguments;
    capture.launch.producer = match producer.as_deref() {
        None => capture.launch.producer,
        Some("mosaic") => Some(Producer::Mosaic),
        Some("triton") => Some(Producer::Triton),
        Some("gluon") => Some(Producer::Gluon),
        Some(_) => Some(Producer::Cuda),
    };
    capture.settings.stop_at_nan |= stop_at_nan;
    capture.settings.strict |= strict;
    capture.settings.step_limit = step_limit.or(capture.settings.step_limit);
    if arguments.require.is_some() {
        capture.settings.require = Some(Require::Deterministic);
    }
    capture.settings.schedules = arguments.schedules.or(capture.settings.schedules);
    capture.settings.checks = match checks.as_deref() {
        None => capture.settings.checks,
        Some("raise") => Checks::Raise,
        Some("warn") => Checks::Warn,
        Some(_) => Checks::Off,
    };
    let records = !show.is_empty() || timeline.is_some() || page.is_some();
    let probe = if records { Probe::recording() } else { Probe::default() };
    let replay = capture.replay(&capture.settings.options(probe));

    answer.printed(&replay.report.printed)?;
    let status = report(&replay, capture.settings.seed, answer);
    answer.heading(&capture.launch.name, capture.launch.target)?;
    let mut all = Named::new();
    answer.set("verdict", serde_json::json!(replay.report.verdict));
    if let Some(verdict) = &replay.report.verdict {
        all = results(&capture, &replay, output.is_some())?;
        for (name, tensor) in &mut all {
            answer.array("results", name, name, tensor)?;
            let form = forms.get(name).filter(|_| output.is_some());
            if let Some(stored) = form
                .and_then(|(dtype, shape)| Tensor::from_bytes(*dtype, shape, &tensor.to_bytes()))
            {
                *tensor = stored;
            }
        }
        answer.say(format_args!("verdict: {verdict}"))?;
    }
    let nothing = Snapshot::default();
    let memory = replay.history.memory.as_ref().map_or(&nothing, |kept| &*kept.1);
    for name in show {
        all.extend(describe(memory, name, answer)?);
    }
    let mut save = |path: Option<&Path>, write: &dyn Fn(&Path) -> Result<(), String>| {
        let Some(path) = path else { return Ok::<_, Stop>(()) };
        write(path).map_err(|cause| Stop::cannot_write(path, cause))?;
        Ok(answer.wrote(path)?)
    };
    let output = output.filter(|_| !all.is_empty() || replay.report.verdict.is_some());
    save(output, &|path| arrays::write_npz(path, &all).map_err(|it| it.to_string()))?;
    save(timeline.as_deref(), &|path| replay.save_timeline(path).map_err(|it| it.to_string()))?;
    save(page.as_deref(), &|path| replay.save_page(path).map_err(|it| it.to_string()))?;
    Ok(status)
}

fn report(replay: &Replay, seed: u64, answer: &mut Answer) -> Status {
    for finding in replay.findings() {
        let report = replay.render(finding);
        complain(&report);
        answer.push("findings", serde_json::json!(finding.reported(Some(seed), report)));
    }
    let status = match &replay.failure {
        None | Some(Error::Finding(_)) => {
            let is_faulty = replay.findings().any(|finding| finding.severity == Severity::Error);
            return if is_faulty { Status::Fault } else { Status::Well };
        }
        Some(Error::Unsupported(_)) => Status::Unsupported,
        Some(_) => Status::BadInput,
    };
    if let Some(error) = &replay.failure {
        complain(format_args!("error: {error}"));
        answer.set("error", error.to_string());
    }
    status
}

/// The outputs, after the inputs if those are wanted.
fn results(capture: &Capture, replay: &Replay, with_inputs: bool) -> Result<Named, Stop> {
    let (launch, mut all, mut elements) = (&capture.launch, Named::new(), 0);
    let inputs = if with_inputs { &capture.inputs[..] } else { &[] };
    for (role, arrays, buffers) in
        [("input", &launch.inputs, inputs), ("output", &launch.outputs, &replay.outputs)]
    {
        for (at, mut bytes) in buffers.iter().enumerate() {
            let (device, index) = (at / arrays.len(), at % arrays.len());
            if let Some(output) = launch.alias_of(index).filter(|_| role == "input") {
                bytes = &capture.outputs[device * launch.outputs.len() + output];
            }
            let Array { dtype, shape, name, .. } = &arrays[index];
            elements += arrays::count_elements(shape).unwrap_or(arrays::MAX_ELEMENTS + 1);
            match (elements > arrays::MAX_ELEMENTS || !arrays::has_room_for(elements), with_inputs)
            {
                (true, true) => {
                    let most = arrays::MAX_ELEMENTS;
                    return Err(Stop::bad_input(format!(
                        "the launch's arrays are too large for --output, which holds at most {most} elements if memory allows; leave it out"
                    )));
                }
                (true, false) => return Ok(all),
                (false, _) => {}
            }
            let shape = host_shape(shape);
            let suffix =
                if launch.devices() > 1 { format!("_device{device}") } else { String::new() };
            let own = name.clone().filter(|_| launch.ptx.is_some());
            let name = own.unwrap_or_else(|| format!("{role}{index}{suffix}"));
            all.extend(Tensor::from_bytes(*dtype, &shape, bytes).map(|it| (name, it)));
        }
    }
    Ok(all)
}

/// Returns a buffer's arrays, for `--output`.
fn describe(memory: &Snapshot, name: &str, answer: &mut Answer) -> Result<Named, Stop> {
    if let Some(at) = memory.position(name) {
        return describe_buffer(&memory.buffers[at], name, answer);
    }
    let is_asked = |own: &str| own == name || own.split('[').next() == Some(name);
    let mut barriers = memory.barriers.iter().filter(|barrier| is_asked(&barrier.name)).peekable();
    if barriers.peek().is_none() {
        return Err(Stop::bad_input(memory.missing(name)));
    }
    for barrier in barriers {
        answer.note(format!("{} of {}: {}", barrier.name, barrier.owner, barrier.state()))?;
    }
    Ok(Named::new())
}

fn describe_buffer(buffer: &Buffer, name: &str, answer: &mut Answer) -> Result<Named, Stop> {
    let Buffer { name: label, space, owner, is_logical, .. } = buffer;
    let values = buffer.tensor(buffer.dtype(), |element| element.bits);
    let raw = if *is_logical { "" } else { ", raw" };
    answer.array("memory", name, &format!("{label} ({space} of {owner}{raw})"), &values)?;
    let mut counts = BTreeMap::<_, u64>::new();
    for element in buffer.elements() {
        let writer = element.writer.map(|site| (&site.file, site.line));
        *counts.entry((writer, element.is_defined)).or_default() += 1;
    }
    for ((writer, is_defined), count) in counts {
        let state = if is_defined { "" } else { " undefined" };
        answer.note(match writer {
            Some((file, line)) => {
                format!("  {count}{state} elements last written at {file}:{line}")
            }
            None if is_defined => format!("  {count} elements with a value"),
            None => format!("  {count}{state} elements never written"),
        })?;
    }
    let lines = buffer.tensor(Dtype::Uint(32), |it| it.writer.map_or(0, |site| site.line.into()));
    Ok(vec![
        (name.to_owned(), values),
        (format!("{name}_defined"), buffer.tensor(Dtype::Bool, |it| it.is_defined.into())),
        (format!("{name}_lines"), lines),
    ])
}
