//! A block's shared memory is gone once the block has exited (PTX 2.2.2).

use rustc_hash::FxHashMap;

use super::{Conflict, Hazard, Place, Races, Side};
use crate::check::Epoch;
use crate::gpu::machine::SharedPointer;

/// For each block and timeline, the latest access that came from another block.
pub(super) type RemoteAccesses = FxHashMap<(usize, u32), (Epoch, Side, SharedPointer)>;

impl Races<'_> {
    /// Once every warp has exited. A block lasts as long as its last warp, so any one will do.
    pub(super) fn exit(&mut self) {
        self.release_to_device_exit();
        let mut accesses: Vec<_> = self.remote_accesses.drain().collect();
        accesses.sort_unstable_by_key(|access| access.0);
        let count = self.warps_per_block as usize;
        for (_, (end, side, at)) in accesses {
            let hosts = &self.warps[at.block * count..][..count];
            if !hosts.iter().any(|warp| end.happens_before(&warp.agent.clock)) {
                let (hazard, place) = (Hazard::ExitedBlock, Place::Shared(at));
                self.found.add(Conflict { hazard, place, at: side, other: None });
            }
        }
    }
}
