//! A line on the terminal that follows a long launch, or `tilesim.fuzz`.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tilesim::cli::show_status;
use tilesim::{Chip, Launch, Progress};

const QUIET: Duration = Duration::from_secs(2);
const REFRESH: Duration = Duration::from_millis(250);
/// It leaves room for the counts.
const MAX_NAME: usize = 28;

pub fn shown<T>(launch: &Launch, progress: &Progress, run: impl FnOnce() -> T) -> T {
    if !stderr().is_terminal() {
        return run();
    }
    std::thread::scope(|scope| {
        let (_until_the_end, ended) = channel();
        // A launch goes on without its line if there is no thread to be had.
        let _ =
            std::thread::Builder::new().spawn_scoped(scope, move || draw(launch, progress, &ended));
        run()
    })
}

fn draw(launch: &Launch, progress: &Progress, ended: &Receiver<()>) {
    let (start, name) = (Instant::now(), &launch.name);
    let goes_on = |wait| ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    if !goes_on(QUIET) {
        return;
    }
    let units = if let Chip::Gpu(_) = launch.target.chip { "clusters" } else { "grid steps" };
    loop {
        let (done, total, seconds) = (progress.done(), progress.total(), start.elapsed().as_secs());
        show_status(|| {
            format!("tilesim: {name:.MAX_NAME$}: {done} of {total} {units}, {seconds} s")
        });
        if !goes_on(REFRESH) {
            return show_status(String::new);
        }
    }
}

/// `text` is called only if there is a terminal to show it.
#[pyfunction(name = "show_status")]
pub fn show_status_of(text: &Bound<'_, PyAny>) -> PyResult<()> {
    let mut outcome = Ok(());
    show_status(|| {
        let line = text.call0().and_then(|line| line.extract());
        line.map_err(|error| outcome = Err(error)).unwrap_or_default()
    });
    outcome
}
