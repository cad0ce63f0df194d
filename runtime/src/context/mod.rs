//! The GPUs of a CUDA program: their memory, and the streams, events and graphs that order its work.
//!
//! Work runs when it is submitted, unless it comes after a host callback that has yet to return. What
//! a chip might overlap is told by vector clocks, and never by what happened to run first.

mod call;
mod capture;
mod copies;
mod events;
mod function;
mod graph;
mod history;
mod launch;
mod memory;
mod order;
mod queue;
mod repeats;
mod streams;
mod work;

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tilesim_emulator::check::Clock;
use tilesim_emulator::{Fault, Finding, Interrupt, Kind, Options, Report};
use tilesim_isa::target::Gpu;
use tilesim_isa::{Target, Unsupported};

pub use self::call::{Answer, Call, Code, Handle, Launched, Notice};
pub use self::capture::{CaptureMode, CaptureStatus};
pub use self::copies::{Copy, Fill, Rows};
pub use self::function::{Attributes, Function, Resources};
pub use self::graph::{Executable, Graph, Node};
pub use self::launch::KernelLaunch;
pub use self::memory::{Block, MemoryKind};
pub use self::streams::Stream;
pub use self::work::Work;
use crate::device::Device;
use crate::error::Error;
use crate::module::HostArray;
use crate::outcome::Outcome;

/// A call waits so long for a callback that it has started, so that the usual program runs in one order.
const PATIENCE: Duration = Duration::from_millis(200);

/// Host threads take turns on it.
pub struct Context {
    state: Mutex<State>,
    has_moved: Condvar,
    /// It is called with no lock held.
    tell: Box<dyn Fn(Notice) + Send + Sync>,
}

/// What a framework gives for the length of a call.
#[derive(Default)]
pub struct Loan {
    pub arrays: Vec<HostArray>,
    pub interrupt: Interrupt,
}

pub struct State {
    target: Target,
    chip: &'static Gpu,
    device: Arc<Device>,
    options: Options,
    /// Whether a framework in the same process owns memory and streams too, and raises the errors.
    is_guest: bool,
    memory: memory::Memory,
    order: order::Order,
    history: history::History,
    queue: queue::Queue,
    repeats: repeats::Repeats,
    streams: HashMap<Handle, Stream>,
    events: HashMap<Handle, events::Event>,
    captures: HashMap<Handle, capture::Capture>,
    graphs: graph::Graphs,
    handles: Handle,
    /// What a kernel's failure has left for every later call to return.
    sticky: Option<Code>,
    /// What the call in progress waits for before it returns.
    awaited: Option<Clock>,
    printed: String,
    notices: Vec<Notice>,
}

impl Context {
    /// `chip` is the target's.
    pub fn new(
        (target, chip): (Target, &'static Gpu),
        device: Arc<Device>,
        is_guest: bool,
        tell: Box<dyn Fn(Notice) + Send + Sync>,
    ) -> Arc<Context> {
        let state = State {
            target,
            chip,
            options: device.settings.options(Default::default()),
            device,
            is_guest,
            memory: Default::default(),
            order: Default::default(),
            history: Default::default(),
            queue: Default::default(),
            repeats: Default::default(),
            streams: Default::default(),
            events: Default::default(),
            captures: Default::default(),
            graphs: Default::default(),
            handles: Handle::FIRST,
            sticky: None,
            awaited: None,
            printed: String::new(),
            notices: Vec::new(),
        };
        Arc::new(Context { state: state.into(), has_moved: Condvar::new(), tell })
    }

    /// Does one call of the host.
    pub fn call<T>(
        self: &Arc<Self>,
        loan: Loan,
        work: impl FnOnce(&mut State) -> Answer<T>,
    ) -> Answer<T> {
        let mut state = self.lock();
        state.memory.lend(loan.arrays);
        state.options.interrupt = loan.interrupt;
        let mut answer = work(&mut state);
        state.memory.lend(Vec::new());
        let mut awaited = state.awaited.take();
        if let Some(Err(code)) = awaited.as_ref().map(|clock| state.admit_wait(clock)) {
            (awaited, answer) = (None, Err(code));
        }
        if state.queue.needs_thread() {
            let context = Arc::clone(self);
            std::thread::spawn(move || context.run_callbacks());
            let waited =
                self.has_moved.wait_timeout_while(state, PATIENCE, |it| it.queue.is_busy());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some(clock) = awaited {
            let waited = self.has_moved.wait_while(state, |it| it.queue.holds_back(&clock));
            state = waited.unwrap_or_else(PoisonError::into_inner);
            state.observe(&clock);
            answer = answer.and_then(|value| state.check().map(|()| value));
        }
        self.unlock(state);
        answer
    }

    fn run_callbacks(&self) {
        let mut state = self.lock();
        while let Some((callback, code)) = state.start_callback() {
            self.unlock(state);
            callback(code);
            state = self.lock();
            state.end_callback();
            // Whoever waits may end the process, so what there is to tell comes first.
            while !state.notices.is_empty() {
                self.unlock(state);
                state = self.lock();
            }
            self.has_moved.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unlock(&self, mut state: MutexGuard<State>) {
        let notices = std::mem::take(&mut state.notices);
        drop(state);
        notices.into_iter().for_each(&self.tell);
    }
}

impl State {
    pub fn new_handle(&mut self) -> Handle {
        self.handles.advance()
    }

    /// Fails once a kernel has.
    pub fn check(&self) -> Answer {
        self.sticky.map_or(Ok(()), Err)
    }

    /// Ends a call with an error that is no finding, or with a finding that no setting excuses.
    pub fn fail(&mut self, error: Error) -> Code {
        let code = match error {
            Error::Unsupported(_) => Code::NotSupported,
            _ => Code::InvalidPtx,
        };
        self.tell_of(Err(error), &Report::default());
        code
    }

    /// `what` is a noun phrase.
    pub fn lacks(&mut self, what: impl Into<String>, call: &Call) -> Code {
        self.fail(Error::Unsupported(Unsupported { what: what.into(), site: call.site.clone() }))
    }

    /// For an argument that CUDA would turn down without saying why.
    pub fn refuse(&mut self, call: &Call, cause: String) -> Code {
        let fault = Fault::new(Kind::IllegalInstruction, cause);
        self.report(call.finding(fault.with_note("the call fails with \"invalid argument\"")));
        Code::InvalidValue
    }

    /// Passes on what kernels have printed. CUDA does so at a launch and when the host waits.
    pub fn flush_prints(&mut self) {
        if !self.printed.is_empty() {
            let outcome =
                Outcome { printed: std::mem::take(&mut self.printed), ..Outcome::default() };
            self.notices.push(Notice { launch: None, outcome });
        }
    }

    /// Reports as the settings ask, and says whether they make an error of it.
    fn report(&mut self, finding: Finding) -> bool {
        let mut report = Report::default();
        let result = report.add(finding, &self.options).map_err(Error::from);
        let is_error = result.is_err();
        self.tell_of(result, &report);
        is_error
    }

    fn tell_of(&mut self, result: Result<(), Error>, report: &Report) {
        let (outcome, is_news) = self.device.collect(&result, report);
        let is_repeated = !is_news && matches!(result, Ok(()) | Err(Error::Finding(_)));
        if !is_repeated || (self.is_guest && result.is_err()) {
            self.notices.push(Notice { launch: None, outcome });
        }
    }

    /// The chip has stopped. A framework gets an exception instead, and may go on.
    fn stop(&mut self, code: Code) -> Answer {
        if self.is_guest {
            return Err(code);
        }
        self.sticky.get_or_insert(code);
        Ok(())
    }

    /// The host knows that all of `clock` has ended.
    fn observe(&mut self, clock: &Clock) {
        self.order.host.join(clock);
        if !self.queue.is_busy() {
            self.history.forget(&self.order.host);
        }
        self.flush_prints();
    }

    /// As `cudaDeviceReset`, once its work has ended.
    pub fn reset(&mut self, call: &Call) {
        self.sticky = None;
        self.streams.retain(|_, stream| stream.gpu != call.gpu);
        self.events.retain(|_, event| event.gpu != call.gpu);
        self.repeats = Default::default();
        self.release_all(call);
    }
}
