//! Holds Ctrl-C and SIGTERM back while they would leave a file half made.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use signal_hook::{consts, flag, low_level};

static MAY_END: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
static PENDING: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Gives [`held`] its effect. It is for the command, since a library must leave signals to its host.
pub fn take_over() -> io::Result<()> {
    for signal in [consts::SIGINT, consts::SIGTERM] {
        flag::register_usize(signal, PENDING.clone(), signal as usize)?;
        flag::register_conditional_default(signal, MAY_END.clone())?;
    }
    // A write beyond `ulimit -f` then fails like any other.
    #[cfg(unix)]
    flag::register(consts::SIGXFSZ, Arc::default())?;
    Ok(())
}

/// A signal that comes during `work` ends the process after it.
pub fn held<T>(work: impl FnOnce() -> T) -> T {
    MAY_END.store(false, SeqCst);
    let result = work();
    MAY_END.store(true, SeqCst);
    if let signal @ 1.. = PENDING.load(SeqCst) {
        let _ = low_level::emulate_default_handler(signal as i32);
    }
    result
}
