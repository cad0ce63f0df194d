//! The CUDA runtime for libraries that a block loads, on the block's own device.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use tilesim_cuda::{Host, Obstacle, Session};
use tilesim_isa::Site;
use tilesim_runtime::context::{Loan, Notice};

use crate::device::{Device, borrowed, record};
use crate::{Interrupt, value_error};

/// A `tilesim._cuda.guest.Guest`. An exception cannot pass through C, so it is only shown.
struct Guest(Py<PyAny>, u64);

impl Guest {
    fn ask<T>(&self, question: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Option<T> {
        Python::try_attach(|py| {
            question(self.0.bind(py)).map_err(|error| error.write_unraisable(py, None)).ok()
        })?
    }
}

impl Host for Guest {
    fn tell(&self, Notice { launch, outcome }: Notice) {
        let launch = launch.map(|it| {
            (serde_json::json!(*it.launch).to_string(), it.ptx.to_string(), it.is_repeat)
        });
        self.ask(|guest| guest.call_method1("tell", (launch, record(outcome, self.1))).map(drop));
    }

    fn is_framework(&self) -> bool {
        true
    }

    fn site(&self) -> Option<Site> {
        let line: Option<(String, u32)> =
            self.ask(|guest| guest.call_method0("site")?.extract())?;
        line.map(|(file, line)| Site::new(file, line))
    }

    fn lend(&self) -> Result<(Loan, Box<dyn Any>), String> {
        let lent = self.ask(|guest| guest.call_method0("lend")?.extract());
        let (refusal, arrays, interrupt, owners): (Option<String>, _, Py<Interrupt>, Py<PyAny>) =
            lent.ok_or("a call of CUDA while Python cannot list its tensors")?;
        let loan = Loan { arrays: borrowed(arrays), interrupt: interrupt.get().0.clone() };
        refusal.map_or_else(|| Ok((loan, Box::new(owners) as _)), Err)
    }
}

/// While it is open, calls of the CUDA runtime come to its device.
#[pyclass(frozen)]
pub struct Cuda {
    own: Option<Arc<Session>>,
    outer: Option<Arc<Session>>,
}

#[pymethods]
impl Cuda {
    #[new]
    fn open(
        device: &Device,
        gpus: (String, usize),
        ptxas: PathBuf,
        guest: Py<PyAny>,
    ) -> PyResult<Self> {
        let (device, gpus) =
            (Arc::clone(&device.device), (gpus.0.parse().map_err(value_error)?, gpus.1));
        let guest = Arc::new(Guest(guest, device.settings.seed));
        let own = Session::new(gpus, device, Some(ptxas), guest);
        Ok(Cuda { outer: tilesim_cuda::install(own.clone()), own })
    }

    fn synchronize(&self, py: Python<'_>) {
        py.detach(|| self.own.iter().for_each(|session| session.synchronize()));
    }

    fn close(&self) {
        tilesim_cuda::install(self.outer.clone());
    }
}

/// What keeps a program from running: its kind, and the names concerned.
#[pyfunction]
pub fn obstacle(program: PathBuf) -> Option<(&'static str, String)> {
    Some(match tilesim_cuda::obstacle(&program)? {
        Obstacle::StaticRuntime => ("static", String::new()),
        Obstacle::OtherRuntime(name) => ("runtime", name),
        Obstacle::Library(name) => ("library", name.into()),
        Obstacle::Driver(functions) => ("driver", functions.join(", ")),
    })
}

/// The C functions that this module exports.
#[pyfunction]
pub fn cuda_functions() -> Vec<String> {
    tilesim_cuda::exported_functions()
}
