//! What surrounds every call: its session, its thread's state, and a net for panics.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex};

use tilesim_isa::Site;
use tilesim_runtime::Error;
use tilesim_runtime::context::{Answer, Call, CaptureMode, Code, Handle, State};

use crate::session::{Session, lock};
use crate::{sites, standalone};

static SESSION: LazyLock<Mutex<Option<Arc<Session>>>> =
    LazyLock::new(|| standalone::session().into());

thread_local! {
    pub static LAST_ERROR: Cell<Option<Code>> = const { Cell::new(None) };
    pub static GPU: Cell<usize> = const { Cell::new(0) };
    pub static CAPTURE_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
    /// It is never dropped, since a destructor may call while its thread ends.
    static STREAMS: ManuallyDrop<RefCell<HashMap<usize, Handle>>> = ManuallyDrop::default();
}

/// Makes all later calls go to `session`, and returns the one that had them.
pub fn install(session: Option<Arc<Session>>) -> Option<Arc<Session>> {
    std::mem::replace(&mut lock(&SESSION), session)
}

/// One call in progress.
pub struct Api {
    pub session: Arc<Session>,
    pub function: &'static str,
    /// Whether the program was built with `--default-stream per-thread`.
    is_per_thread: bool,
    /// The line of a `<<<…>>>`.
    pub site: RefCell<Option<Site>>,
}

/// Exports functions that return a `cudaError_t`. `#[also = "_ptsz"]` adds the name for a default
/// stream per thread.
macro_rules! api {
    ($(
        $(#[doc = $doc:literal])*
        $(#[also = $suffix:literal])?
        fn $name:ident($api:tt: &Api $(, $argument:tt: $type:ty)* $(,)?) -> Answer $body:block
    )*) => {$(
        $(#[doc = $doc])*
        mod $name {
            #![allow(clippy::too_many_arguments, reason = "the signatures are CUDA's")]
            use super::*;

            fn answer($api: &Api $(, $argument: $type)*) -> Answer $body

            $crate::boundary::export!($name [$($suffix)?] [$($type,)*] []);
        }
    )*};
}

/// Names each argument, and then defines the symbols.
macro_rules! export {
    ($name:ident $suffix:tt [$first:ty, $($rest:ty,)*] [$($named:tt)*]) => {
        $crate::boundary::export!($name $suffix [$($rest,)*] [$($named)* argument: $first,]);
    };
    ($name:ident [$suffix:literal] [] [$($argument:ident: $type:ty,)*]) => {
        $crate::boundary::export!($name [] [] [$($argument: $type,)*]);

        #[unsafe(export_name = concat!(stringify!($name), $suffix))]
        extern "C" fn per_thread($($argument: $type),*) -> std::ffi::c_int {
            $crate::boundary::enter(stringify!($name), true, |api| answer(api $(, $argument)*))
        }
    };
    ($name:ident [] [] [$($argument:ident: $type:ty,)*]) => {
        #[unsafe(export_name = stringify!($name))]
        pub extern "C" fn function($($argument: $type),*) -> std::ffi::c_int {
            $crate::boundary::enter(stringify!($name), false, |api| answer(api $(, $argument)*))
        }
    };
}

pub(crate) use {api, export};

pub fn enter(
    function: &'static str,
    is_per_thread: bool,
    work: impl FnOnce(&Api) -> Answer,
) -> c_int {
    let _floats = DefaultFloats::enter();
    let answer = catch_unwind(AssertUnwindSafe(|| {
        let session = lock(&SESSION).clone().ok_or(Code::NoDevice)?;
        // A forked child has none of the threads, and CUDA refuses it too.
        if session.process != std::process::id() {
            return Err(Code::InitializationError);
        }
        let api = Api { session, function, is_per_thread, site: RefCell::default() };
        catch_unwind(AssertUnwindSafe(|| work(&api))).unwrap_or_else(|_| {
            api.fail(Error::Invalid(format!("a bug in tilesim has ended `{function}`")));
            Err(Code::Unknown)
        })
    }));
    let code = answer.unwrap_or(Err(Code::Unknown)).err();
    // The driver's functions have no last error.
    let is_runtimes = function.trim_start_matches('_').starts_with("cuda");
    if is_runtimes && function != "cudaGetLastError" && code.is_some_and(|it| it != Code::NotReady)
    {
        LAST_ERROR.set(code);
    }
    code.map_or(0, |code| code as c_int)
}

impl Api {
    pub fn gpu(&self) -> usize {
        GPU.get()
    }

    pub fn gpu_numbered(&self, number: c_int) -> Answer<usize> {
        usize::try_from(number).ok().filter(|&it| it < self.session.gpus).ok_or(Code::InvalidDevice)
    }

    /// For what neither touches memory nor can be named in a finding.
    pub fn state<T>(&self, work: impl FnOnce(&mut State) -> Answer<T>) -> Answer<T> {
        self.session.context.call(Default::default(), work)
    }

    pub fn call<T>(&self, work: impl FnOnce(&mut State, &Call) -> Answer<T>) -> Answer<T> {
        let host = &self.session.host;
        let site = self.site.borrow().clone().or_else(|| host.site()).unwrap_or_else(sites::caller);
        let call = Call { function: self.function, site, gpu: self.gpu() };
        let (loan, _owners) =
            host.lend().or_else(|what| self.state(|state| Err(state.lacks(what, &call))))?;
        self.session.context.call(loan, |state| work(state, &call))
    }

    pub fn fail(&self, error: Error) -> Code {
        self.state(|state| Ok(state.fail(error))).unwrap_or_else(|code| code)
    }

    /// `what` is a noun phrase.
    pub fn lacks<T>(&self, what: impl Into<String>) -> Answer<T> {
        self.call(|state, call| Err(state.lacks(what, call)))
    }

    /// For a call that a graph would not repeat.
    pub fn outside_capture(&self) -> Answer {
        self.state(|state| state.refuse_under_capture(CAPTURE_MODE.get()))
    }

    /// Gives the calling thread's own stream a handle, if that is the one meant.
    pub fn stream(&self, handle: Handle) -> Answer<Handle> {
        if handle != Handle::THREADS_STREAM && !(handle == Handle::NULL && self.is_per_thread) {
            return Ok(handle);
        }
        let gpu = self.gpu();
        let known = STREAMS.with(|streams| streams.borrow().get(&gpu).copied());
        let handle = self.state(|state| {
            let known = known.filter(|&it| state.stream(it, gpu).is_ok());
            Ok(known.unwrap_or_else(|| {
                state.create_stream(gpu, true, 0, Some("a thread's default stream"))
            }))
        })?;
        STREAMS.with(|streams| streams.borrow_mut().insert(gpu, handle));
        Ok(handle)
    }
}

/// A program built with `-ffast-math` flushes subnormals, which would change the emulator's results.
struct DefaultFloats([u64; 8]);

unsafe extern "C" {
    fn fegetenv(saved: *mut [u64; 8]) -> c_int;
    fn fesetenv(wanted: *const [u64; 8]) -> c_int;
}

impl DefaultFloats {
    fn enter() -> DefaultFloats {
        const FE_DFL_ENV: usize = usize::MAX;
        let mut saved = [0; 8];
        // SAFETY: an `fenv_t` has at most 32 bytes, and the default environment is the one that Rust assumes.
        unsafe {
            fegetenv(&mut saved);
            fesetenv(std::ptr::without_provenance(FE_DFL_ENV));
        }
        DefaultFloats(saved)
    }
}

impl Drop for DefaultFloats {
    fn drop(&mut self) {
        // SAFETY: it is what `fegetenv` gave, and the caller's own code comes next.
        unsafe { fesetenv(&self.0) };
    }
}
