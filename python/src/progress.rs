//! A line on the terminal that follows a long launch.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use tilesim::{Chip, Launch, Progress};

const QUIET: Duration = Duration::from_secs(2);
const REFRESH: Duration = Duration::from_millis(250);
/// A line that wrapped could not be erased.
const MAX_NAME: usize = 28;
const ERASE: &str = "\r\x1b[K";

pub fn shown<T>(launch: &Launch, progress: &Progress, run: impl FnOnce() -> T) -> T {
    if !stderr().is_terminal() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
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
        let line =
            format!("{ERASE}tilesim: {name:.MAX_NAME$}: {done} of {total} {units}, {seconds} s");
        if stderr().write_all(line.as_bytes()).is_err() || !goes_on(REFRESH) {
            break;
        }
    }
    let _ = stderr().write_all(ERASE.as_bytes());
}
