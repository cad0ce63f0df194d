//! The GPUs that a process sees, and the modules that are loaded on them.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tilesim_isa::target::{Chip, Gpu};
use tilesim_isa::{Site, Target};
use tilesim_runtime::context::{Context, Function, Handle, Loan, Notice, State};
use tilesim_runtime::{Device, Module};

/// Whoever the findings are for. None of its methods is called with a lock held.
pub trait Host: Send + Sync {
    fn tell(&self, notice: Notice);

    /// Whether it is a framework, which has memory and streams of its own.
    fn is_framework(&self) -> bool {
        false
    }

    /// The line of the call in progress, unless that is to be found on the C stack.
    fn site(&self) -> Option<Site> {
        None
    }

    /// Its own memory, and what keeps that alive. An error names what is unsupported.
    fn lend(&self) -> Result<(Loan, Box<dyn Any>), String> {
        Ok((Loan::default(), Box::new(())))
    }
}

/// Its owner, its name and its number.
type Hint = (Handle, &'static str, u32);

pub struct Session {
    pub(crate) context: Arc<Context>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) target: Target,
    pub(crate) chip: &'static Gpu,
    pub(crate) gpus: usize,
    pub(crate) ptxas: Option<PathBuf>,
    pub(crate) process: u32,
    pub(crate) loaded: Mutex<Loaded>,
    /// What a program can set and read back, and that changes nothing here.
    pub(crate) hints: Mutex<HashMap<Hint, [u64; 8]>>,
    said: Mutex<HashSet<&'static str>>,
}

/// Each key ends with a GPU.
#[derive(Default)]
pub(crate) struct Loaded {
    pub modules: HashMap<(usize, usize), Vec<Arc<Module>>>,
    /// By the kernel's handle and its image, since a library that is loaded later may reuse the first.
    pub functions: HashMap<(usize, usize, usize), Arc<Function>>,
}

/// A panic has been reported where it happened, and the program goes on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    /// `None` unless the target is a GPU. `ptxas` tells the registers that kernels take.
    pub fn new(
        (target, gpus): (Target, usize),
        device: Arc<Device>,
        ptxas: Option<PathBuf>,
        host: Arc<dyn Host>,
    ) -> Option<Arc<Session>> {
        let Chip::Gpu(chip) = target.chip else { return None };
        let listener = Arc::clone(&host);
        let tell = Box::new(move |notice| listener.tell(notice));
        let context = Context::new((target, chip), device, host.is_framework(), tell);
        let (process, (loaded, hints, said)) = (std::process::id(), Default::default());
        Some(Arc::new(Session {
            context,
            host,
            target,
            chip,
            gpus,
            ptxas,
            process,
            loaded,
            hints,
            said,
        }))
    }

    /// Waits for all work. Its errors have been told.
    pub fn synchronize(&self) {
        let wait =
            |state: &mut State| (0..self.gpus).try_for_each(|gpu| state.synchronize_device(gpu));
        _ = self.context.call(Loan::default(), wait);
    }

    pub(crate) fn say_once(&self, text: &'static str) {
        if lock(&self.said).insert(text) {
            _ = writeln!(std::io::stderr(), "tilesim: {text}");
        }
    }

    pub(crate) fn hint(&self, key: Hint) -> Option<[u64; 8]> {
        lock(&self.hints).get(&key).copied()
    }

    pub(crate) fn number(&self, key: Hint) -> Option<u64> {
        self.hint(key).map(|words| words[0])
    }

    pub(crate) fn set_number(&self, key: Hint, value: u64) {
        lock(&self.hints).insert(key, [value; 8]);
    }
}
