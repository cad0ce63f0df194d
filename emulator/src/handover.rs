//! What a TPU launch takes over from earlier ones, and leaves to later ones: semaphores that are
//! its operands, and the DMAs in flight on them.
//!
//! A buffer's number counts the launch's outputs, and then its inputs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::Party;

/// A buffer, and an element of it.
pub type Semaphore = (usize, usize);

/// The first run fills it in, if it ends. Those of other schedules change nothing.
#[derive(Debug, Default)]
pub struct Handover {
    pub inherited: Vec<InFlight>,
    pub counts: OnceLock<BTreeMap<Semaphore, i64>>,
    /// Absent if checks are off.
    pub left: OnceLock<Left>,
}

#[derive(Debug, Default)]
pub struct Left {
    /// Those on the launch's own semaphores.
    pub in_flight: Vec<InFlight>,
    pub uses: BTreeMap<Semaphore, Uses>,
}

/// The latest uses of a semaphore.
#[derive(Clone, Debug, Default)]
pub struct Uses {
    pub name: String,
    pub signal: Option<Party>,
    pub by_dma: bool,
    pub wait: Option<Party>,
}

/// The read or the write of a DMA that has outlasted its kernel.
#[derive(Clone, Debug)]
pub struct InFlight {
    pub started: Party,
    pub writes: bool,
    pub is_remote: bool,
    pub is_in_vmem: bool,
    /// Absent if the launch does not have it, and so cannot await the DMA.
    pub semaphore: Option<Semaphore>,
    /// A wait that leaves less than this on the semaphore proves that it is over.
    pub threshold: i64,
    /// The launch's buffers that are its array.
    pub buffers: Vec<usize>,
    /// In order.
    pub bits: Arc<[Range<u64>]>,
    /// How the caller knows its array again. Absent if this launch has started it.
    pub fingerprint: Option<u64>,
}
