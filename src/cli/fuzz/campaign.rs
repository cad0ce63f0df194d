//! Runs the cases, shows how far they are, and keeps what an interruption would lose.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, panic};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};
use tilesim_conformance::fuzz::{
    Drawer, End, Group, Subject, Tally, Workers, fingerprint, guarded, judge, shrink,
};

use super::super::{complain, outputs, show_status};
use super::cases::Cases;
use super::jax::{Installed, Oracle};
use super::{Arguments, Stop, summary};
use crate::config::Config;
use tilesim_runtime::files::replace::{self, replace};

const REFRESH: Duration = Duration::from_secs(1);
/// For one case. The largest that is run takes about a second.
const PATIENCE: Duration = Duration::from_secs(60);
const CHECKPOINT_VERSION: u32 = 1;

pub struct Outcome {
    pub tally: Tally,
    /// For each failure, the file that replays it, if that could be written.
    pub saved: Vec<Option<PathBuf>>,
    pub seconds: f64,
    pub is_interrupted: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Checkpoint {
    version: u32,
    seconds: f64,
    tally: Tally,
}

struct Worker {
    cases: Arc<Cases>,
    drawer: Drawer,
    oracle: Option<Oracle>,
}

impl Subject for Worker {
    fn draw(&mut self, position: u64) -> Config {
        self.cases.config(&self.drawer, position)
    }

    fn judge(&mut self, config: &Config) -> End {
        self.oracle.as_mut().map_or_else(|| judge(config), |oracle| oracle.judge(config))
    }
}

pub fn run(arguments: &Arguments, cases: &Cases, jax: Option<&Installed>) -> Result<Outcome, Stop> {
    let failed = |cause: io::Error| Stop::bad_input(format!("cannot start: {cause}"));
    let interrupt = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupt.clone()).map_err(failed)?;
    }
    let is_interrupted = || interrupt.load(Ordering::Relaxed);
    // Each panic is reported as the failure of its case.
    panic::set_hook(Box::new(|_| {}));

    let settings =
        format!("{} {cases:?} {jax:?} {:?}", env!("CARGO_PKG_VERSION"), arguments.seconds);
    let name = format!("unfinished-{:016x}.json", fingerprint(&settings));
    let inputs = Vec::from_iter(arguments.space.iter().chain(&arguments.replay).cloned());
    let mut folder = Folder { path: &arguments.directory, inputs, has_failed: false };
    // A replay saves no failures.
    if arguments.replay.is_none() {
        folder.check(&name).map_err(|cause| Stop::cannot_write(folder.path, cause))?;
    }
    let mut state = folder.resume(&name);
    let worker = {
        let (cases, jax) = (Arc::new(cases.clone()), jax.cloned());
        move || {
            let (drawer, oracle) = (Drawer::new(&cases.scope), jax.clone().map(Oracle::new));
            Box::new(Worker { cases: cases.clone(), drawer, oracle }) as Box<dyn Subject>
        }
    };
    let (positions, threads) = (state.tally.cases..cases.positions(), rayon::current_num_threads());
    let mut workers =
        Workers::start(positions, threads, PATIENCE, worker.clone()).map_err(failed)?;

    let (start, earlier, mut shown) = (Instant::now(), state.seconds, Instant::now());
    let limit = arguments.seconds.map_or(f64::INFINITY, |limit| limit.as_secs_f64());
    while !workers.is_done() && !is_interrupted() && state.seconds < limit {
        // A signal to the whole group also ends JAX, whose last answers then mean nothing.
        if let Some((position, config, end)) = workers.poll().map_err(failed)?
            && !is_interrupted()
        {
            state.tally.add(cases.number(position), config, end);
        }
        state.seconds = earlier + start.elapsed().as_secs_f64();
        if shown.elapsed() >= REFRESH {
            folder.write(&name, &serde_json::json!(state));
            show_status(|| format!("{}, {:.0} s", summary::counts(&state.tally), state.seconds));
            shown = Instant::now();
        }
    }
    drop(workers);

    let mut subject = worker();
    for group in state.tally.failures.iter_mut().filter(|_| !cases.are_given()) {
        show_status(|| format!("shrinking {}", group.cause));
        make_smaller(group, &mut *subject, is_interrupted);
    }
    show_status(String::new);
    let saved = state.tally.failures.iter().map(|group| match &arguments.replay {
        Some(path) => Some(path.clone()),
        None => {
            let name = format!(
                "{}-{:08x}.json",
                group.config.operation.name(),
                fingerprint(&group.config) >> 32
            );
            folder.write(&name, &summary::record(&group.config))
        }
    });
    let saved = saved.collect();
    let is_interrupted = is_interrupted();
    if is_interrupted {
        folder.write(&name, &serde_json::json!(state));
    } else {
        folder.remove(&name);
    }
    Ok(Outcome { tally: state.tally, saved, seconds: state.seconds, is_interrupted })
}

fn make_smaller(group: &mut Group, subject: &mut dyn Subject, gives_up: impl Fn() -> bool) {
    if group.cause.ends_with(Workers::ENDLESS) {
        return;
    }
    group.config = shrink(group.config.clone(), |config| {
        match (!gives_up()).then(|| guarded(config, |config| subject.judge(config))) {
            Some(End::Failed { cause, detail }) if cause == group.cause => {
                group.detail = detail;
                true
            }
            _ => false,
        }
    });
}

/// The run goes on without its files if they can no longer be written.
struct Folder<'a> {
    path: &'a Path,
    inputs: Vec<PathBuf>,
    has_failed: bool,
}

impl Folder<'_> {
    /// It makes no folder, since most runs need none.
    fn check(&self, name: &str) -> io::Result<()> {
        let file = self.path.join(name);
        let is_missing = |path: &&Path| *path != Path::new("") && path.symlink_metadata().is_err();
        let first_to_make = file.ancestors().take_while(is_missing).last().unwrap_or(&file);
        replace::check(first_to_make.components().as_path())
    }

    fn resume(&self, name: &str) -> Checkpoint {
        let fresh = Checkpoint { version: CHECKPOINT_VERSION, ..Checkpoint::default() };
        let path = self.path.join(name);
        let Ok(bytes) = fs::read(&path) else { return fresh };
        match serde_json::from_slice::<Checkpoint>(&bytes) {
            Ok(state) if state.version == CHECKPOINT_VERSION => {
                complain(format!("resuming after {} cases", state.tally.cases));
                state
            }
            _ => {
                complain(format!(
                    "warning: cannot resume from {}; starting from the first case",
                    path.display()
                ));
                fresh
            }
        }
    }

    fn write(&mut self, name: &str, json: &serde_json::Value) -> Option<PathBuf> {
        let path = self.path.join(name);
        let written = fs::create_dir_all(self.path).and_then(|()| {
            outputs::spare(&path, &self.inputs).map_err(io::Error::other)?;
            replace(&path, |mut file| file.write_all(format!("{json}\n").as_bytes()))
        });
        if let Err(cause) = &written
            && !std::mem::replace(&mut self.has_failed, true)
        {
            complain(format!("warning: cannot write {}: {cause}", path.display()));
        }
        written.ok().map(|()| path)
    }

    /// The folder goes too, if that leaves it empty.
    fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(name)).and_then(|()| fs::remove_dir(self.path));
    }
}
