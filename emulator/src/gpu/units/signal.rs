//! Blocks a signal to other clusters once, which lets the scheduler choose when it is sent.

use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::semantics::Ordering;

use crate::gpu::machine::{Issue, Pointer};
use crate::gpu::memory::Memory;

/// The signals of one cluster that have been held back once, and go through at the next try.
#[derive(Default)]
pub struct HeldSignals {
    /// Each is a warp and its lanes.
    senders: Vec<(u32, u32)>,
    pub is_any_new: bool,
}

impl HeldSignals {
    /// A signal is an ordered store or reduction to global memory, unless it looks like bulk data.
    #[inline]
    pub fn holds_back(&mut self, op: &MemoryOp, warp: &Issue, memory: &Memory) -> bool {
        let (MemoryOp::Store { address, transfer, .. }
        | MemoryOp::Atomic { address, transfer, returns: false, .. }) = op
        else {
            return false;
        };
        let is_signal = match transfer.semantics.ordering {
            Ordering::Weak | Ordering::NonCoherent => false,
            Ordering::Relaxed | Ordering::Volatile => warp.mask.lanes.is_power_of_two(),
            _ => true,
        };
        if !is_signal
            || !matches!(
                memory.pointer(warp, address, warp.first_lane()),
                Ok(Pointer::Global { .. })
            )
        {
            return false;
        }
        let sender = (warp.actor, warp.mask.lanes);
        let earlier = self.senders.iter().position(|&other| other == sender);
        match earlier {
            Some(at) => _ = self.senders.swap_remove(at),
            None => self.senders.push(sender),
        }
        self.is_any_new |= earlier.is_none();
        earlier.is_none()
    }
}
