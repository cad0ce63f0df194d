//! When a DMA completes, which only a later wait can tell.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::matching::{Key, Sender};
use crate::check::{Clock, Completion, Epoch};
use crate::{Fault, Party};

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
    /// For the write of a remote DMA, the queue in which it lands.
    pub queue: Option<(Key, Sender)>,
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

impl Completion for Flight {
    fn happens_before(&self, clock: &Clock) -> bool {
        self.0.awaited.get().is_some_and(|epoch| epoch.happens_before(clock))
            || self.0.write.as_ref().is_some_and(|write| write.happens_before(clock))
    }
}
