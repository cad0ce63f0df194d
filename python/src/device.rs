//! Kernels and modules, and the device that runs them.

use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use tilesim_emulator::probe::{Probe, Watch};
use tilesim_runtime::inspect::Settings;
use tilesim_runtime::{
    Allocation, Error, HostArray, Launch, Options, Outcome, Report, failure_record,
};

use crate::inspect::{self, Kept};
use crate::{Failure, Interrupt, buffers, guarded, progress, value_error};

/// An address, a size, and whether it may be written.
type Lent = (usize, usize, bool);

#[expect(unsafe_code, reason = "Python lends its arrays by address")]
fn borrow((address, bytes, is_writable): Lent) -> Allocation {
    // SAFETY: the package takes these from live arrays, and holds on to their owners.
    unsafe { Allocation::borrow(address, bytes, is_writable) }
}

/// Each array is JSON.
pub fn borrowed(arrays: Vec<(String, Lent)>) -> Vec<HostArray> {
    let read =
        |(array, lent): (String, _)| Some((serde_json::from_str(&array).ok()?, borrow(lent)));
    arrays.into_iter().filter_map(read).collect()
}

fn read_launch(json: &str) -> Result<Launch, Error> {
    serde_json::from_str(json).map_err(|error| Error::Invalid(error.to_string()))
}

fn failure(record: serde_json::Value) -> PyErr {
    Failure::new_err(record.to_string())
}

#[pyclass(frozen)]
pub struct Kernel(tilesim_runtime::Kernel);

#[pymethods]
impl Kernel {
    #[new]
    fn lower(py: Python<'_>, launch: &str) -> PyResult<Self> {
        let lower = || tilesim_runtime::Kernel::lower(read_launch(launch)?);
        py.detach(|| guarded(None, lower)).map(Kernel).map_err(failure)
    }
}

#[pyclass(frozen)]
pub struct Module(tilesim_runtime::Module);

#[pymethods]
impl Module {
    #[new]
    fn load(py: Python<'_>, text: &str, file: &str, target: &str) -> PyResult<Self> {
        let target = target.parse().map_err(value_error)?;
        let load = || tilesim_runtime::Module::load(text, file, target);
        py.detach(|| guarded(None, load)).map(Module).map_err(failure)
    }

    /// Each one's symbol, name in the source, type, address and size.
    fn variables(&self) -> Vec<(&str, Option<&str>, String, usize, usize)> {
        let variables = self.0.variables().filter(|it| !it.0.is_heap()).map(|(it, memory)| {
            let (name, dtype) = (it.array.name.as_deref(), it.array.dtype.to_string());
            (&*it.symbol, name, dtype, memory.range().start, it.bytes)
        });
        variables.collect()
    }
}

/// A call of a module's entry, read once and launched any number of times.
#[pyclass(frozen)]
pub struct Entry(Py<Module>, Launch);

#[pymethods]
impl Entry {
    #[new]
    fn read(module: Py<Module>, launch: &str) -> PyResult<Self> {
        Ok(Entry(module, read_launch(launch).map_err(value_error)?))
    }
}

#[pyclass(frozen)]
pub struct Device {
    pub device: Arc<tilesim_runtime::Device>,
    watches: Vec<Watch>,
}

#[pymethods]
impl Device {
    /// The first two are JSON.
    #[new]
    fn new(settings: &str, watches: &str, keeps: Option<bool>) -> PyResult<Self> {
        let settings: Settings = serde_json::from_str(settings).map_err(value_error)?;
        let watches = serde_json::from_str(watches).map_err(value_error)?;
        Ok(Device { device: tilesim_runtime::Device::new(settings, keeps).into(), watches })
    }

    /// Fails if the chip's compiler would refuse the kernel, and the settings make that an error.
    fn check(&self, kernel: &Kernel) -> PyResult<()> {
        let options = self.device.settings.options(Probe::default());
        guarded(None, || kernel.0.check(&options, &mut Report::default())).map_err(failure)
    }

    /// Returns the run's new findings, prints, failure and verdict, as JSON. `place` names the device
    /// that runs the kernel on its own, if there are several.
    fn run(
        &self,
        kernel: &Kernel,
        lent: (Vec<PyBuffer<u8>>, Vec<PyBuffer<u8>>),
        place: Option<usize>,
        interrupt: &Bound<'_, Interrupt>,
        on_hit: Py<PyAny>,
    ) -> PyResult<(String, Option<Kept>)> {
        let run = |buffers: tilesim_runtime::Buffers| {
            self.follow(kernel.0.launch(), interrupt, on_hit, |options| {
                Ok(self.device.run(&kernel.0, buffers, place, options))
            })
        };
        buffers::lend(&lent.0, &lent.1, run).map_err(value_error)?
    }

    /// As `run`, for an entry of a module. `reachable` lists arrays as JSON, each with its memory.
    /// The caller must keep all that memory alive until this returns.
    fn launch(
        &self,
        entry: &Entry,
        memory: (Vec<Lent>, Py<PyAny>),
        interrupt: &Bound<'_, Interrupt>,
        on_hit: Py<PyAny>,
    ) -> PyResult<(String, Option<Kept>)> {
        let (memory, reachable) = memory;
        let reachable =
            || borrowed(Python::attach(|py| reachable.call0(py)?.extract(py)).unwrap_or_default());
        let (module, launch) = (entry.0.get(), &entry.1);
        let allocations = memory.into_iter().map(borrow).collect();
        self.follow(launch, interrupt, on_hit, |options| {
            self.device.launch(&module.0, launch.clone(), allocations, reachable, options)
        })
    }

    /// What kernels have left on semaphores that no later one took, as the JSON of `run`.
    fn end_program(&self) -> String {
        let options = self.device.settings.options(Probe::default());
        record(self.device.end_program(&options), options.seed).0
    }

    /// Fills new memory, which is unwritten from now on.
    #[expect(unsafe_code, reason = "Python lends its arrays by address")]
    fn allocate(&self, address: usize, bytes: usize, file: &str, line: u32) {
        // SAFETY: the caller has just allocated these bytes, and has not yet handed them on.
        let memory = unsafe { Allocation::borrow(address, bytes, true) };
        self.device.marks.allocate(memory, tilesim_isa::Site::new(file, line));
    }

    /// The bytes to repeat over an array that this line leaves unwritten, if its type has any.
    fn fill(&self, dtype: &str, file: &str, line: u32) -> Option<Vec<u8>> {
        self.device.fills.for_line(dtype.parse().ok()?, &tilesim_isa::Site::new(file, line), None)
    }

    /// The host has written a strided array. Offsets and strides are in bytes.
    fn define(&self, address: usize, offset: usize, width: usize, axes: Vec<(usize, usize)>) {
        self.device.marks.define(address, offset..offset + width, axes);
    }

    /// All of an allocation counts as defined from now on.
    fn release(&self, address: usize) {
        self.device.marks.release(address);
    }

    /// The failure, as JSON, of a launch that only the `present` devices have reached.
    fn absence(&self, kernel: &Kernel, present: Vec<usize>) -> String {
        failure_record(&kernel.0.absence(&present), Some(self.device.settings.seed)).to_string()
    }
}

impl Device {
    /// Runs `work` without the GIL, under its stops or else its progress line.
    fn follow(
        &self,
        launch: &Launch,
        interrupt: &Bound<'_, Interrupt>,
        on_hit: Py<PyAny>,
        work: impl FnOnce(&Options) -> Result<Outcome, Error> + Send,
    ) -> PyResult<(String, Option<Kept>)> {
        let mut options = self.device.settings.options(inspect::probe(&self.watches, on_hit));
        options.interrupt = interrupt.get().0.clone();
        // The line would overwrite a debugger's prompt.
        let shown = || match self.watches.is_empty() {
            true => progress::shown(launch, &options.progress, || work(&options)),
            false => work(&options),
        };
        let outcome = interrupt.py().detach(|| guarded(None, shown)).map_err(failure)?;
        Ok(record(outcome, options.seed))
    }
}

pub fn record(outcome: Outcome, seed: u64) -> (String, Option<Kept>) {
    (outcome.record(seed).to_string(), outcome.kept.map(Kept))
}
