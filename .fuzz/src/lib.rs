//! What the targets share. docs/evidence/testing.md says how to run them.

mod mutate;

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

pub use mutate::mutate_text;
use tilesim::{Array, Interrupt, Launch};

/// A legal kernel may run for hours, so a hang is a run that ignores the interrupt after this.
const PATIENCE: Duration = Duration::from_millis(50);
/// The targets themselves allocate a launch's arrays.
const MAX_ARRAY_BYTES: u64 = 8 << 20;

pub fn impatiently<T>(interrupt: &Interrupt, run: impl FnOnce() -> T) -> T {
    let (done, wait) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = wait.recv_timeout(PATIENCE);
            interrupt.request();
        });
        let _done = done;
        run()
    })
}

/// The inputs and the outputs: zeros, small numbers or noise, as `seed` picks.
pub fn arrays(launch: &Launch, seed: u64) -> Option<[Vec<Vec<u8>>; 2]> {
    let (mut random, mut left) = (fastrand::Rng::with_seed(seed), MAX_ARRAY_BYTES);
    let mut fill = |Array { dtype, shape, .. }: &Array| {
        let length = dtype.bytes(shape)?;
        left = left.checked_sub(length)?;
        let mut bytes = vec![0; length as usize];
        match seed % 3 {
            0 => {}
            1 => bytes.iter_mut().step_by(4).for_each(|byte| *byte = random.u8(..4)),
            _ => random.fill(&mut bytes),
        }
        Some(bytes)
    };
    let devices = Some(launch.devices()).filter(|&devices| devices <= 64)?;
    let mut all = |arrays: &[Array]| {
        arrays.iter().cycle().take(devices * arrays.len()).map(&mut fill).collect::<Option<_>>()
    };
    Some([all(&launch.inputs)?, all(&launch.outputs)?])
}

/// Runs `tilesim` with `files` in a new folder. An argument `@NAME` is a path in that folder.
pub fn command(files: &[(&str, &[u8])], arguments: &str) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let path = |name: &str| Path::join(folder.path(), name);
    for (name, bytes) in files {
        std::fs::write(path(name), bytes).expect("room for a small file");
    }
    let word = |word: &str| word.strip_prefix('@').map_or(OsString::from(word), |it| path(it).into());
    tilesim::cli::main(["tilesim"].into_iter().chain(arguments.split(' ')).map(word), None);
}
