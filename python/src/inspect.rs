//! Stops, captures and their replays.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use serde_json::json;
use tilesim::{Actor, Error, Site};
use tilesim_emulator::probe::{self, Hit, Probe, Watch};
use tilesim_runtime::inspect;

use crate::{Failure, Interrupt, guarded, value_error};

/// `on_hit` takes a hit's JSON and a [`Snapshot`], and says whether the run goes on.
pub fn probe(watches: &[Watch], on_hit: Py<PyAny>) -> Probe {
    let mut probe = Probe::default();
    probe.watches = watches.to_vec();
    probe.on_hit = Some(Box::new(move |Hit { watch, actor, site, memory }| {
        let mut record = json!({"watch": watch, "file": site.file, "line": site.line, "where": actor.to_string()});
        let (device, actor) = actor.split();
        record["device"] = json!(device);
        match actor {
            Actor::Warp { block, warp } => {
                (record["block"], record["warp"]) = (json!(block), json!(warp))
            }
            Actor::Core { core, grid_step } => {
                (record["core"], record["step"]) = (json!(core), json!(grid_step));
            }
            Actor::Subcore { core, .. } => record["core"] = json!(core),
            _ => {}
        }
        let arguments = (record.to_string(), Snapshot(Arc::new(memory)));
        Python::attach(|py| on_hit.call1(py, arguments)?.is_truthy(py)).unwrap_or(false)
    }));
    probe
}

#[pyclass(frozen)]
pub struct Snapshot(Arc<probe::Snapshot>);

#[pymethods]
impl Snapshot {
    /// The buffers and the barriers, as JSON.
    fn describe(&self) -> String {
        let buffer = |it: &probe::Buffer| {
            json!({
                "name": it.name, "space": it.space, "owner": it.owner,
                "is_logical": it.is_logical, "dtype": it.dtype(), "shape": it.shape(),
            })
        };
        let buffers: Vec<_> = self.0.buffers.iter().map(buffer).collect();
        json!({"buffers": buffers, "barriers": self.0.barriers}).to_string()
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.0.position(name)
    }

    fn missing(&self, name: &str) -> String {
        self.0.missing(name)
    }

    fn raw(&self, buffer: usize) -> &[u8] {
        &self.0.buffers[buffer].raw
    }

    /// Each element's bits in whole bytes, whether it is defined, and its writer as a `u32` that
    /// indexes the files and lines that follow. The first of those is nobody.
    fn elements(&self, buffer: usize) -> ([Vec<u8>; 3], Vec<(String, u32)>) {
        let (buffer, nobody) = (&self.0.buffers[buffer], Site::default());
        let (width, mut sites) = (buffer.dtype().bits().div_ceil(8) as usize, vec![&nobody]);
        let ([mut bits, mut defined, mut writers], mut last) = (<[Vec<u8>; 3]>::default(), 0);
        for element in buffer.elements() {
            bits.extend(&element.bits.to_le_bytes()[..width]);
            defined.push(element.is_defined.into());
            let writer = element.writer.unwrap_or(&nobody);
            if !std::ptr::eq(sites[last], writer) {
                last = sites.iter().position(|&it| std::ptr::eq(it, writer)).unwrap_or(sites.len());
                sites.extend((last == sites.len()).then_some(writer));
            }
            writers.extend((last as u32).to_le_bytes());
        }
        ([bits, defined, writers], sites.iter().map(|it| (it.file.clone(), it.line)).collect())
    }
}

#[pyclass(frozen)]
pub struct Kept(pub tilesim_runtime::Kept);

#[pymethods]
impl Kept {
    /// `read` gives a file's text.
    fn capture(&self, read: &Bound<'_, PyAny>) -> PyResult<Capture> {
        let read = |file: &str| read.call1((file,)).and_then(|text| text.extract()).ok();
        self.0.capture(read).map(Capture).map_err(value_error)
    }
}

#[pyclass(frozen)]
pub struct Capture(inspect::Capture);

#[pymethods]
impl Capture {
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| self.0.save(&path))?)
    }

    /// The replay, and its memory.
    fn replay(&self, interrupt: &Bound<'_, Interrupt>) -> PyResult<(Replay, Snapshot)> {
        let mut options = self.0.settings.options(Probe::recording());
        options.interrupt = interrupt.get().0.clone();
        let replay = || match self.0.replay(&options) {
            replay if replay.failure == Some(Error::Interrupted) => Err(Error::Interrupted),
            replay => Ok(replay),
        };
        let replay = interrupt.py().detach(|| guarded(None, replay));
        let replay = replay.map_err(|failure| Failure::new_err(failure.to_string()))?;
        let memory = replay.history.memory.as_ref().map(|kept| Arc::clone(&kept.1));
        Ok((Replay(replay, options.seed), Snapshot(memory.unwrap_or_default())))
    }
}

#[pyclass(frozen)]
pub struct Replay(inspect::Replay, u64);

#[pymethods]
impl Replay {
    fn findings(&self) -> String {
        let findings = self.0.findings().map(|it| it.reported(Some(self.1), self.0.render(it)));
        json!(findings.collect::<Vec<_>>()).to_string()
    }

    /// As JSON.
    fn verdict(&self) -> String {
        json!(self.0.report.verdict).to_string()
    }

    fn page(&self) -> String {
        self.0.page()
    }

    fn save_page(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| self.0.save_page(&path))?)
    }

    fn save_timeline(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| self.0.save_timeline(&path))?)
    }
}
