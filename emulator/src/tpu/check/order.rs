//! Vector clocks over the cores, and what each knows of the DMAs in flight.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Checker;
use crate::clock::Clock;
use crate::{Fault, Party};

/// A stretch of one core's run. It ends when the core signals, or starts a DMA to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Epoch {
    pub core: u32,
    pub tick: u32,
}

impl Epoch {
    pub fn is_known_to(self, clock: &Clock) -> bool {
        clock.get(self.core as usize) >= self.tick
    }
}

/// One side of a remote DMA, or all the local DMAs of one size on one semaphore, which no wait can
/// tell apart. It lives as long as a semaphore or some memory refers to it.
#[derive(Clone, Default)]
pub(super) struct Flight(pub Rc<FlightState>);

#[derive(Default)]
pub(super) struct FlightState {
    /// When a wait proved it to be over.
    pub awaited: Cell<Option<Epoch>>,
    /// For the read of a remote DMA, its write, which cannot end before it.
    pub write: Option<Flight>,
    /// Whether a wait on the semaphore has passed, which something else could have satisfied.
    pub outlived_a_wait: Cell<bool>,
    /// A race with the end of a buffer's scope. It stands only if the DMA is awaited at all.
    pub abandoned: RefCell<Option<Box<(Fault, Party, Party)>>>,
}

impl PartialEq for Flight {
    fn eq(&self, other: &Flight) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Flight {
    pub fn is_known_to(&self, clock: &Clock) -> bool {
        self.0.awaited.get().is_some_and(|epoch| epoch.is_known_to(clock))
            || self.0.write.as_ref().is_some_and(|write| write.is_known_to(clock))
    }
}

/// What the checker keeps for each core.
#[derive(Clone, Default)]
pub(super) struct CoreState {
    pub clock: Clock,
    /// Up to date only while another core runs.
    step: u64,
}

impl CoreState {
    pub fn new(core: u32) -> CoreState {
        let mut clock = Clock::default();
        clock.raise(core as usize, 1);
        CoreState { clock, step: 0 }
    }
}

impl Checker<'_> {
    pub fn switch_to(&mut self, core: u32) {
        self.cores[self.core as usize].step = self.step;
        (self.core, self.step) = (core, self.cores[core as usize].step);
    }

    pub(super) fn clock(&self) -> &Clock {
        &self.cores[self.core as usize].clock
    }

    pub(super) fn epoch(&self) -> Epoch {
        Epoch { core: self.core, tick: self.clock().get(self.core as usize) }
    }

    /// What the running core knows, to be passed to another. Its next epoch begins.
    pub(super) fn release_clock(&mut self) -> Clock {
        let (released, Epoch { core, tick }) = (self.clock().clone(), self.epoch());
        self.cores[core as usize].clock.raise(core as usize, tick.saturating_add(1));
        released
    }
}
