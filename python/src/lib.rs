//! The module `tilesim._native`: the Rust facade, with JSON for records and bytes for arrays.

mod buffers;
mod inspect;
mod product;
mod progress;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use serde_json::{Value, json};
use tilesim::config::{ConfigFile, Syntax, Verdict};
use tilesim::inspect::Settings;
use tilesim::{Chip, Dtype, Error, Finding, Kind, Report, Target, render};
use tilesim_emulator::probe::{Probe, Watch};

pyo3::create_exception!(_native, Failure, PyException, "Holds the JSON of a failed lowering.");

/// What JAX may ask about the target's devices, as JSON.
#[pyfunction]
fn describe_target(name: &str) -> PyResult<String> {
    let target: Target = name.parse().map_err(value_error)?;
    let (family, mut device) = match target.chip {
        Chip::Gpu(gpu) => {
            let (major, minor) = gpu.compute_capability;
            let device = json!({
                "compute_capability": format!("{major}.{minor}"),
                "core_count": gpu.multiprocessors,
                "shared_memory_per_block_optin": gpu.smem_bytes_per_block,
            });
            ("GPU", device)
        }
        Chip::Tpu(tpu) => ("TPU", json!({ "num_cores": tpu.cores })),
    };
    device["device_kind"] = target.device_kind.into();
    Ok(json!({ "name": target.name, "family": family, "device": device }).to_string())
}

#[pyfunction]
fn is_known_dtype(name: &str) -> bool {
    name.parse::<Dtype>().is_ok()
}

/// The verdict on a config, both as JSON.
#[pyfunction]
fn check(config: &str) -> PyResult<String> {
    let file = ConfigFile::new(config.as_bytes(), Some(Syntax::Json));
    let record = file.records(None).next().expect("there is a record or an error");
    let config = record.map_err(|error| value_error(error.cause))?.config;
    serde_json::to_string(&Verdict::of(&config)).map_err(value_error)
}

/// The `tilesim` command, which returns its exit status.
#[pyfunction(name = "main")]
fn command(py: Python<'_>) -> PyResult<u8> {
    // Python's handler would hold Ctrl-C back until the command ends. `signal` is slow to import.
    let signal = py.import("_signal")?;
    signal.call_method1("signal", (signal.getattr("SIGINT")?, signal.getattr("SIG_DFL")?))?;
    let arguments: Vec<OsString> = py.import("sys")?.getattr("argv")?.extract()?;
    let python = py.import("sys")?.getattr("executable")?.extract()?;
    Ok(py.detach(|| tilesim::cli::main(arguments, python)))
}

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Interrupt(tilesim::Interrupt);

#[pymethods]
impl Interrupt {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn request(&self) {
        self.0.request();
    }

    fn is_requested(&self) -> bool {
        self.0.is_requested()
    }
}

#[pyclass(frozen)]
struct Options {
    settings: Settings,
    watches: Vec<Watch>,
}

#[pymethods]
impl Options {
    /// Both are JSON.
    #[new]
    fn new(settings: &str, watches: &str) -> PyResult<Self> {
        Ok(Options {
            settings: serde_json::from_str(settings).map_err(value_error)?,
            watches: serde_json::from_str(watches).map_err(value_error)?,
        })
    }
}

#[pyfunction]
fn check_kind(kind: &str) -> PyResult<()> {
    kind.parse::<Kind>().map(drop).map_err(value_error)
}

#[pyclass(frozen)]
struct Kernel(tilesim::Kernel);

#[pymethods]
impl Kernel {
    #[new]
    fn lower(py: Python<'_>, launch: &str) -> PyResult<Self> {
        let lower = || {
            let launch = serde_json::from_str(launch);
            tilesim::Kernel::lower(launch.map_err(|error| Error::Invalid(error.to_string()))?)
        };
        let kernel = py.detach(|| guarded(None, lower));
        kernel.map(Kernel).map_err(|failure| Failure::new_err(failure.to_string()))
    }

    /// Fails if the chip's compiler would refuse the kernel, and `options` make that an error.
    fn check(&self, options: &Options) -> PyResult<()> {
        let options = options.settings.options(Probe::default());
        let verdict = guarded(None, || self.0.check(&options, &mut Report::default()));
        verdict.map_err(|failure| Failure::new_err(failure.to_string()))
    }

    /// Returns the run's findings, prints and failure, if any, as JSON. `device` names the one
    /// that runs a launch on its own, if there are several.
    fn run(
        &self,
        inputs: Vec<PyBuffer<u8>>,
        outputs: Vec<PyBuffer<u8>>,
        options: &Options,
        interrupt: &Bound<'_, Interrupt>,
        device: Option<usize>,
        on_hit: Py<PyAny>,
    ) -> PyResult<String> {
        let has_stops = !options.watches.is_empty();
        let mut options = options.settings.options(inspect::probe(&options.watches, on_hit));
        let seed = Some(options.seed);
        options.interrupt = interrupt.get().0.clone();

        let mut report = Report::default();
        let mut run = |buffers: tilesim::Buffers| match device {
            Some(device) => self.0.run_on(device, buffers, &options, &mut report),
            None => self.0.run(buffers, &options, &mut report),
        };
        let result = buffers::lend(&inputs, &outputs, |buffers| {
            // The line would overwrite a debugger's prompt.
            let shown = || match has_stops {
                true => run(buffers),
                false => progress::shown(self.0.launch(), &options.progress, || run(buffers)),
            };
            interrupt.py().detach(|| guarded(seed, shown))
        });
        let failure = result.map_err(value_error)?.err();
        let findings: Vec<_> =
            report.findings.iter().map(|it| finding_json(it, seed, render(it, seed))).collect();
        let outcome =
            json!({ "findings": findings, "printed": report.printed, "failure": failure });
        Ok(outcome.to_string())
    }

    /// The failure, as JSON, of a launch that only the `present` devices have reached.
    fn absence(&self, present: Vec<usize>, options: &Options) -> String {
        error_json(&self.0.absence(&present), Some(options.settings.seed)).to_string()
    }
}

/// Runs `work`, and describes its error or its panic.
fn guarded<T>(seed: Option<u64>, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Value> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| error_json(&error, seed)),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let cause = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(json!({ "type": "panic", "text": format!("a bug in tilesim: {cause}") }))
        }
    }
}

fn error_json(error: &Error, seed: Option<u64>) -> Value {
    let text = error.to_string();
    match error {
        Error::Finding(finding) => {
            json!({ "type": "finding", "finding": finding_json(finding, seed, render(finding, seed)) })
        }
        Error::Unsupported(cause) => {
            json!({ "type": "unsupported", "text": text, "site": cause.site })
        }
        Error::Interrupted => json!({ "type": "interrupted" }),
        _ => json!({ "type": "invalid", "text": text }),
    }
}

fn finding_json(finding: &Finding, seed: Option<u64>, report: String) -> Value {
    let party = |party: &tilesim::Party| {
        let (site, actor) = (&party.site, party.actor.to_string());
        json!({ "file": site.file, "line": site.line, "where": actor, "action": party.action })
    };
    json!({
        "kind": finding.kind,
        "severity": finding.severity,
        "message": finding.message,
        "at": party(&finding.at),
        "other": finding.other.as_ref().map(party),
        "buffer": finding.buffer,
        "index": finding.index,
        "notes": finding.notes,
        "help": finding.help,
        "seed": seed,
        "report": report,
    })
}

fn value_error(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        Failure, Interrupt, Kernel, Options, check, check_kind, command, describe_target,
        inspect::{Capture, Replay, Snapshot},
        is_known_dtype,
        product::product,
    };
}
