//! Host callbacks, and the work that waits for them. They run on a thread of their own, as in CUDA,
//! so one may wait for a lock that the caller holds.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::thread::{self, ThreadId};

use tilesim_emulator::check::Clock;
use tilesim_emulator::{Fault, Kind};

use super::State;
use super::call::{Answer, Code};
use super::work::{Callback, Step, Work};

/// CUDA's own queues hold about a thousand, and then make the caller wait.
const MAX_STEPS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Queue {
    /// By the order of their submission. The first is a callback.
    steps: BTreeMap<u64, Step>,
    submitted: u64,
    /// The keys of those steps, by timeline.
    timelines: HashMap<u32, VecDeque<u64>>,
    has_thread: bool,
    /// The thread that is in a callback.
    caller: Option<ThreadId>,
}

impl Queue {
    pub fn is_busy(&self) -> bool {
        !self.steps.is_empty()
    }

    /// The first step of each timeline.
    fn fronts(&self) -> impl Iterator<Item = (u64, &Step)> {
        self.timelines.values().map(|keys| (keys[0], &self.steps[&keys[0]]))
    }

    /// Whether anything before `clock` has yet to run.
    pub fn holds_back(&self, clock: &Clock) -> bool {
        self.fronts().any(|(_, step)| step.epoch.happens_before(clock))
    }

    /// The caller must start one if so.
    pub fn needs_thread(&mut self) -> bool {
        self.is_busy() && !std::mem::replace(&mut self.has_thread, true)
    }

    /// It is the first of its timeline.
    fn remove(&mut self, key: u64) -> Option<Step> {
        let step = self.steps.remove(&key)?;
        let keys = self.timelines.get_mut(&step.epoch.timeline)?;
        keys.pop_front();
        if keys.is_empty() {
            self.timelines.remove(&step.epoch.timeline);
        }
        Some(step)
    }

    /// The earliest step that is no callback, and comes after none.
    fn pop_ready(&mut self) -> Option<Step> {
        let is_ready = |&(key, step): &(u64, &Step)| {
            !matches!(step.work, Work::Callback(_))
                && !self.fronts().any(|it| it.0 != key && it.1.epoch.happens_before(&step.clock))
        };
        self.remove(self.fronts().filter(is_ready).map(|it| it.0).min()?)
    }
}

impl State {
    pub(super) fn enqueue(&mut self, mut step: Step) -> Answer {
        if !matches!(step.work, Work::Callback(_)) && !self.queue.holds_back(&step.clock) {
            return self.execute(&step);
        }
        if let Work::Copy(copy) = &mut step.work {
            self.stage(copy);
        }
        let queue = &mut self.queue;
        if let Some(first) = queue.steps.values().next().filter(|_| queue.steps.len() >= MAX_STEPS)
        {
            self.awaited.get_or_insert_default().include(first.epoch);
        }
        queue.submitted += 1;
        queue.timelines.entry(step.epoch.timeline).or_default().push_back(queue.submitted);
        queue.steps.insert(queue.submitted, step);
        Ok(())
    }

    pub(super) fn start_callback(&mut self) -> Option<(Callback, Option<Code>)> {
        self.flush_prints();
        match self.queue.steps.values().next().map(|step| &step.work) {
            Some(Work::Callback(callback)) => {
                self.queue.caller = Some(thread::current().id());
                Some((callback.clone(), self.sticky))
            }
            _ => {
                self.queue.has_thread = false;
                None
            }
        }
    }

    /// Runs all that has waited only for it.
    pub(super) fn end_callback(&mut self) {
        self.queue.caller = None;
        self.queue.steps.keys().next().copied().and_then(|first| self.queue.remove(first));
        while let Some(step) = self.queue.pop_ready() {
            // The call that could have refused it has returned.
            if let Err(code) = self.execute(&step) {
                _ = self.stop(code);
            }
        }
    }

    /// Fails if a callback is about to wait for what cannot run before it returns.
    pub(super) fn admit_wait(&mut self, clock: &Clock) -> Answer {
        let is_stuck =
            self.queue.caller == Some(thread::current().id()) && self.queue.holds_back(clock);
        let Some(callback) = self.queue.steps.values().next().filter(|_| is_stuck) else {
            return Ok(());
        };
        let fault = Fault::new(
            Kind::Deadlock,
            "a host callback waits for work that is itself waiting for the callback",
        )
        .with_help("a callback must not call CUDA");
        self.report(callback.call.finding(fault));
        Err(Code::NotPermitted)
    }
}
