//! The module `tilesim._native`: the Rust facade, with JSON for records and bytes for arrays.

mod buffers;
#[cfg(target_os = "linux")]
mod cuda;
mod device;
mod inspect;
mod product;
mod progress;
mod rendezvous;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use serde_json::{Value, json};
use tilesim::config::{ConfigFile, Syntax, Verdict};
use tilesim::{Chip, Dtype, Error, Kind, Target};
use tilesim_runtime::failure_record;

pyo3::create_exception!(_native, Failure, PyException, "Holds the JSON of a failed lowering.");

/// What a framework may ask about the target's devices, as JSON.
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
                "shared_memory_per_multiprocessor": gpu.smem_bytes_per_multiprocessor,
                "max_threads_per_block": gpu.threads_per_block,
                "max_threads_per_multiprocessor": gpu.threads_per_multiprocessor,
                "max_blocks_per_cluster": gpu.blocks_per_cluster,
                "memory_bytes": gpu.memory_bytes,
                "l2_bytes": gpu.l2_bytes,
                "clock_khz": gpu.clock_khz,
                "memory_clock_khz": gpu.memory_clock_khz,
                "memory_bus_bits": gpu.memory_bus_bits,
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
}

#[pyfunction]
fn check_kind(kind: &str) -> PyResult<()> {
    kind.parse::<Kind>().map(drop).map_err(value_error)
}

/// A file's text, as the command reads it.
#[pyfunction]
fn decode(text: &[u8]) -> String {
    tilesim_isa::decode_text(text)
}

/// Text that cannot steer a terminal.
#[pyfunction]
fn visible(text: &Bound<'_, pyo3::types::PyString>) -> String {
    tilesim_runtime::files::terminal::visible(&text.to_string_lossy())
}

/// Runs `work`, and describes its error or its panic.
fn guarded<T>(seed: Option<u64>, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Value> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| failure_record(&error, seed)),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let cause = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(json!({ "type": "panic", "text": format!("a bug in tilesim: {cause}") }))
        }
    }
}

fn value_error(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

#[pymodule]
mod _native {
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use super::cuda::{Cuda, cuda_functions, obstacle};
    #[pymodule_export]
    use super::{
        Failure, Interrupt, check, check_kind, command, decode, describe_target,
        device::{Device, Entry, Kernel, Module},
        inspect::{Capture, Kept, Replay, Snapshot},
        is_known_dtype,
        product::product,
        progress::show_status_of,
        rendezvous::Rendezvous,
        visible,
    };
}
