//! Holds back the signals of a kernel's DMAs, for an exploring schedule. The data moves at once.

use std::collections::VecDeque;

use crate::random::Random;
use crate::tpu::memory::{Memory, View};

/// Beyond so many, the oldest completes.
const MAX_DELAYED: usize = 1 << 10;

#[derive(Default)]
pub(in crate::tpu) enum Lateness {
    #[default]
    Never,
    Always,
    Sometimes(Random),
}

#[derive(Default)]
pub(in crate::tpu) struct Delays {
    pub lateness: Lateness,
    /// Semaphores, within their bounds, and what each is owed. The oldest is first.
    owed: VecDeque<(View, i64)>,
}

impl Delays {
    /// Takes over a DMA's signal, unless it is to be given at once.
    pub fn hold(&mut self, semaphore: &View, amount: i64, memory: &mut Memory) -> bool {
        let is_late = match &mut self.lateness {
            Lateness::Never => return false,
            Lateness::Always => true,
            Lateness::Sometimes(random) => random.next() % 2 == 0,
        };
        // Remote DMAs complete in order.
        let is_held = is_late || self.owed.iter().any(|it| it.0.allocation == semaphore.allocation);
        if is_held {
            self.owed.push_back((semaphore.clone(), amount));
        }
        if self.owed.len() > MAX_DELAYED {
            self.signal_oldest(memory);
        }
        is_held
    }

    /// Returns whether there was one.
    pub fn signal_oldest(&mut self, memory: &mut Memory) -> bool {
        let oldest = self.owed.pop_front();
        oldest.is_some_and(|(semaphore, amount)| memory.add_to_count(&semaphore, amount).is_ok())
    }

    /// Comes before an allocation is freed.
    pub fn settle(&mut self, freed: &View, memory: &mut Memory) {
        let last = self.owed.iter().rposition(|it| it.0.allocation == freed.allocation);
        for _ in 0..last.map_or(0, |last| last + 1) {
            self.signal_oldest(memory);
        }
    }
}
