//! The runtime's rendezvous, for threads that bring Python objects.

use std::sync::Arc;

use pyo3::exceptions::PyInterruptedError;
use pyo3::prelude::*;
use tilesim_runtime::{Place, Stuck};

use crate::Interrupt;

#[pyclass(frozen)]
#[derive(Default)]
pub struct Rendezvous(tilesim_runtime::Rendezvous<Py<PyAny>, Arc<PyErr>>);

#[pymethods]
impl Rendezvous {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn begin(&self, py: Python<'_>, devices: usize) {
        py.detach(|| self.0.begin(devices));
    }

    fn fail(&self, py: Python<'_>, error: Bound<'_, PyAny>) {
        let error = Arc::new(PyErr::from_value(error));
        py.detach(|| self.0.fail(error));
    }

    /// `place` is a number, and how many devices pass there. In a deadlock, it returns the number of
    /// each place at which devices wait, with those devices.
    fn attend(
        &self,
        place: (u64, usize),
        device: usize,
        share: Py<PyAny>,
        interrupt: &Bound<'_, Interrupt>,
        run: Py<PyAny>,
    ) -> PyResult<Vec<(u64, Vec<usize>)>> {
        let (py, place, interrupt) =
            (interrupt.py(), Place { number: place.0, devices: place.1 }, &interrupt.get().0);
        let run =
            |shares| Python::attach(|py| run.call1(py, (shares,)).map(drop).map_err(Arc::new));
        match py.detach(|| self.0.attend(place, (device, share), interrupt, run)) {
            Ok(()) => Ok(Vec::new()),
            Err(Stuck::Failed(error)) => Err(error.clone_ref(py)),
            Err(Stuck::Deadlock(places)) => {
                Ok(places.into_iter().map(|(place, present)| (place.number, present)).collect())
            }
            Err(Stuck::Interrupted) => {
                Err(PyInterruptedError::new_err("the kernel was interrupted"))
            }
        }
    }
}
