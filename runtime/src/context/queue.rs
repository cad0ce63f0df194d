//! Host callbacks, and the work that waits for them. They run on a thread of their own, as in CUDA,
//! so one may wait for a lock that the caller holds.

use std::collections::{HashMap, VecDeque};

use tilesim_emulator::check::{Clock, Epoch};

use super::State;
use super::call::{Answer, Code};
use super::work::{Callback, Step, Work};

/// CUDA's own queues hold about a thousand, and then make the caller wait.
const MAX_STEPS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Queue {
    /// In the order of their submission. The first is a callback.
    steps: VecDeque<Step>,
    /// The times of those steps, by timeline.
    times: HashMap<u32, VecDeque<u32>>,
    has_thread: bool,
}

impl Queue {
    pub fn is_busy(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Whether anything before `clock` has yet to run.
    pub fn holds_back(&self, clock: &Clock) -> bool {
        let first = |(&timeline, times): (&u32, &VecDeque<u32>)| {
            Some(Epoch { timeline, time: *times.front()? })
        };
        self.times.iter().filter_map(first).any(|epoch| epoch.happens_before(clock))
    }

    /// The caller must start one if so.
    pub fn needs_thread(&mut self) -> bool {
        self.is_busy() && !std::mem::replace(&mut self.has_thread, true)
    }

    fn pop(&mut self) -> Option<Step> {
        let step = self.steps.pop_front()?;
        self.times.entry(step.epoch.timeline).or_default().pop_front();
        Some(step)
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
        if self.queue.steps.len() >= MAX_STEPS {
            self.awaited.get_or_insert_default().include(self.queue.steps[0].epoch);
        }
        self.queue.times.entry(step.epoch.timeline).or_default().push_back(step.epoch.time);
        self.queue.steps.push_back(step);
        Ok(())
    }

    pub(super) fn start_callback(&mut self) -> Option<(Callback, Option<Code>)> {
        self.flush_prints();
        match self.queue.steps.front().map(|step| &step.work) {
            Some(Work::Callback(callback)) => Some((callback.clone(), self.sticky)),
            _ => {
                self.queue.has_thread = false;
                None
            }
        }
    }

    /// Runs what follows it, up to the next one.
    pub(super) fn end_callback(&mut self) {
        self.queue.pop();
        while self.queue.steps.front().is_some_and(|it| !matches!(it.work, Work::Callback(_))) {
            let step = self.queue.pop().expect("there is a first");
            // The call that could have refused it has returned.
            if let Err(code) = self.execute(&step) {
                _ = self.stop(code);
            }
        }
    }
}
