//! A block's shared memory is gone once the block has exited (PTX 2.2.2).

use rustc_hash::FxHashMap;

use super::{Conflict, Hazard, Order, Place, Side, Stamp};
use crate::gpu::memory::SharedPointer;

/// For each block and timeline, the latest access that came from another block.
pub(super) type Visits = FxHashMap<(usize, u32), (Stamp, Side, SharedPointer)>;

impl Order {
    /// Once every warp has exited. A block lasts as long as its last warp, so any one will do.
    pub fn judge_exits(&mut self) {
        let mut visits: Vec<_> = self.visits.drain().collect();
        visits.sort_unstable_by_key(|visit| visit.0);
        let count = self.warps_per_block as usize;
        for (_, (done, side, at)) in visits {
            let hosts = &self.warps[at.block * count..][..count];
            if !hosts.iter().any(|warp| done.is_before(&warp.clock)) {
                let (hazard, place) = (Hazard::ExitedBlock, Place::Shared(at));
                self.found.add(Conflict { hazard, place, at: side, other: None });
            }
        }
    }
}
