//! A block's shared memory exists only from the block's start to its exit (PTX 2.2.2).

use rustc_hash::FxHashMap;

use super::lanes::ALL;
use super::proof::Doubt;
use super::record::{Record, execution_of, side_of};
use super::timelines::Own;
use super::{Hazard, Place, Races, Side};
use crate::check::{Epoch, Waiver};
use crate::gpu::machine::{Route, SharedPointer};

/// For each block and timeline, the latest access that its own warps do not end by exiting.
pub type Outstanding = FxHashMap<(usize, u32), (Epoch, Side, Place)>;

impl Races<'_> {
    #[inline]
    pub(super) fn note_lifetime(&mut self, record: &Record, at: SharedPointer) {
        let is_copy = matches!(record.by.route, Route::Bulk { .. } | Route::Counted { .. });
        if self.rules.block_of(record.by.warp()) != at.block || (is_copy && !record.writes()) {
            self.note_outstanding(
                execution_of(record),
                side_of(record),
                at.block,
                Place::Shared(at),
            );
        } else if is_copy && self.landing.is_none() {
            let end = execution_of(record);
            self.incoming
                .insert((at.block, end.timeline), (end, side_of(record), Place::Shared(at)));
        }
    }

    /// The signal has been made once `issued` has been executed, or soon after.
    pub(super) fn note_remote_signal(&mut self, issued: Epoch, side: Side, at: SharedPointer) {
        if self.rules.block_of(side.warp) != at.block {
            self.note_outstanding(issued, side, at.block, Place::Mbarrier(at));
        }
    }

    fn note_outstanding(&mut self, end: Epoch, side: Side, block: usize, place: Place) {
        if self.warps[side.warp as usize].started_blocks >> block & 1 == 0 {
            let mut hosts = self.rules.warps_of(block);
            if hosts.any(|host| self.has_executed(side.warp, Own::Issued.at(host, 1))) {
                self.warps[side.warp as usize].started_blocks |= 1 << block;
            } else if matches!(place, Place::Shared(_)) {
                self.find(Hazard::UnstartedBlock, place, side, None);
            }
        }
        if self.landing.is_none() || !self.rules.waivers.excuse(Waiver::ResponseToExitedBlock) {
            // A signal must not hide an earlier access of its warp.
            let key = 2 * end.timeline + u32::from(matches!(place, Place::Mbarrier(_)));
            self.outstanding.insert((block, key), (end, side, place));
        }
    }

    /// Once every warp has exited. A block lasts as long as its last warp, so any one will do.
    pub(super) fn exit(&mut self) {
        if let Some(launch) = &mut self.launch {
            let known = self.warps.iter().flat_map(|state| state.threads.known_to_any(ALL));
            known.for_each(|known| launch.note_exit(self.cluster, known.node, &mut self.causality));
        }
        let mut copies = Vec::from_iter(self.incoming.drain());
        copies.sort_unstable_by_key(|copy| copy.0);
        for ((block, _), (end, side, _)) in copies {
            if !self.rules.warps_of(block).any(|host| self.has_executed(host, end)) {
                self.doubts.add(Doubt::LateCopy, side.site, side.site);
            }
        }
        let mut accesses: Vec<_> = self.outstanding.drain().collect();
        accesses.sort_unstable_by_key(|access| access.0);
        for ((block, _), (end, side, place)) in accesses {
            if self.rules.warps_of(block).any(|host| self.has_executed(host, end)) {
                continue;
            }
            let (waivers, is_own) = (&self.rules.waivers, self.rules.block_of(side.warp) == block);
            let is_store = matches!(side.route, Route::Bulk { .. });
            if !(is_store && waivers.excuse(Waiver::ExitUnderStore)) {
                let hazard = if is_own { Hazard::ExitUnderCopy } else { Hazard::ExitedBlock };
                self.find(hazard, place, side, None);
            }
        }
    }
}
