//! What orders two `tcgen05` operations (9.7.16.6): pipelines, waits, and execution order between
//! fences. Whether a barrier releases and acquires does not matter here.

use std::ops::Range;

use tilesim_isa::gpu::tcgen05::TMEM_LANES;

use super::consumed::ConsumedLoads;
use super::judge::Judge;
use super::knowledge::Knowledge;
use super::lanes::ALL;
use super::proof::Doubt;
use super::record::{Manner, Record, execution_of};
use super::timelines::{Own, Timeline};
use super::{Hazard, Place, Races};
use crate::Producer;
use crate::check::Waiver;
use crate::check::shadow::History;
use crate::gpu::machine::{Access, Effect, Route, warpgroup};

/// What a [`Judge`] needs for tensor memory.
pub struct Handover<'a> {
    /// What the warp knew at its last `tcgen05.fence::after_thread_sync`.
    pub taken_over: &'a Knowledge,
    pub consumed: &'a ConsumedLoads,
}

impl Judge<'_> {
    pub(super) fn tmem_hazard(&mut self, old: &Record) -> Option<Hazard> {
        let (earlier, later, waivers) = (old.by, self.new.by, &self.rules.waivers);
        if !self.warp.has_executed(execution_of(old), self.causality) {
            let was_issued_before = self.warp.has_executed(earlier.issue(), self.causality);
            match (earlier.route, later.route) {
                // Only Mosaic frees it with no barrier after the load.
                (Route::TmemLoad, Route::TmemRelease)
                    if (was_issued_before || self.rules.program.producer == Producer::Mosaic)
                        && waivers.excuse(Waiver::DeallocUnderLoad) =>
                {
                    return None;
                }
                // The allocator has handed freed columns to another warp, which it does in order.
                (Route::TmemRelease, _) if self.doubts.has_anywhere(Doubt::Allocation) => {
                    return None;
                }
                _ if !was_issued_before => return Some(Hazard::Unordered),
                (Route::TensorCore { .. }, Route::TensorCore { .. }) => {
                    if earlier.warp == later.warp && earlier.route != later.route {
                        self.doubts.add(Doubt::TwoIssuers, later.site, earlier.site);
                    }
                    if !self.is_pipelined(old) && !waivers.excuse(Waiver::TensorCoreInOrder) {
                        return Some(Hazard::Unpipelined);
                    }
                }
                (Route::TmemLoad, _) if self.is_consumed(old) => {}
                (Route::TmemLoad | Route::TmemStore, _) => return Some(Hazard::TmemWait),
                _ => return Some(Hazard::Unordered),
            }
        }
        let is_release = earlier.route == Route::TmemRelease || later.route == Route::TmemRelease;
        let (handed_over, taken_over) =
            (Own::HandedOver.at(earlier.warp(), earlier.issued), self.handover.taken_over);
        let is_fine = earlier.warp == later.warp
            || is_release
            || taken_over.has_executed(handed_over)
            || self.causality.has_executed(taken_over, later.cluster, handed_over)
            || (warpgroup(earlier.warp(), self.rules.warps_per_block).contains(&later.warp())
                && waivers.excuse(Waiver::WarpgroupTcgen05Fence))
            || waivers.excuse(Waiver::TmemHandover);
        (!is_fine).then_some(Hazard::TmemHandover)
    }

    /// The five pairs of 9.7.16.6.2.
    fn is_pipelined(&self, old: &Record) -> bool {
        match (old.by.manner, self.new.by.manner) {
            (Manner::Mma { .. }, Manner::Shift) | (Manner::Shift, Manner::Refill) => true,
            (first @ Manner::Mma { .. }, second) => {
                first == second && old.writes() && self.new.writes()
            }
            (_, second) => matches!(second, Manner::Mma { .. }),
        }
    }

    /// The cells of the write at `index` that the same thread's tensor core has read since, in an
    /// operation that the new one is sure to follow. That read was held against the write, so
    /// pipelines chain: from a shift through an MMA to the next shift, for example.
    #[cold]
    pub(super) fn chained(&self, history: &History<Record>, index: usize) -> u16 {
        let new = &self.new.by;
        let is_link = |read: &Record| {
            !read.writes()
                && (read.by.warp, read.by.route) == (new.warp, new.route)
                && self.is_pipelined(read)
        };
        let links =
            history[index + 1..].iter().filter(|it| history[index].0.writes() && is_link(&it.0));
        links.fold(0, |all, (_, cells)| all | cells)
    }

    /// Whether values computed from a load were stored before the new access, or by it.
    fn is_consumed(&mut self, old: &Record) -> bool {
        let Manner::TmemLoad { pc: [low, middle, high] } = old.by.manner else { return false };
        let (warp, load) = (old.by.warp(), u32::from_le_bytes([low, middle, high, 0]) as usize);
        let consumed = self.handover.consumed.consumed_at(warp, load, old.by.issued);
        consumed.is_some_and(|at| self.warp.has_executed(Own::Issued.at(warp, at), self.causality))
    }
}

impl Races<'_> {
    /// `tcgen05.fence::before_thread_sync`
    pub(super) fn hand_over(&mut self, warp: u32) {
        let covered = match self.rules.waivers.excuse(Waiver::WarpgroupTcgen05Fence) {
            true => warpgroup(warp, self.rules.warps_per_block),
            false => warp..warp + 1,
        };
        let threads = &mut self.warps[warp as usize].threads;
        for other in covered {
            let issued = Own::Issued.at(other, 0).timeline;
            let time = threads.known_to_any(ALL).map(|known| known.executed_time(issued)).max();
            threads.learn(ALL, |known| {
                known.clock.include(Own::HandedOver.at(other, time.unwrap_or(0)))
            });
        }
    }

    /// `tcgen05.fence::after_thread_sync`
    pub(super) fn take_over(&mut self, warp: u32) {
        let state = &mut self.warps[warp as usize];
        state.threads.release_relaxed(&mut state.taken_over, &mut self.causality);
    }

    pub(super) fn await_tmem(&mut self, warp: u32, loads: bool) {
        let timeline =
            if loads { Timeline::TmemLoads { warp } } else { Timeline::TmemStores { warp } };
        let awaited = self.timelines.close(timeline);
        if loads {
            self.consumed.wait(warp);
        }
        self.warps[warp as usize].threads.learn(ALL, |known| known.clock.include(awaited));
    }

    pub(super) fn allocate_paired(&mut self, access: Access, block: usize) {
        let allocated = self.now(access.actor);
        self.paired_allocations.insert(block, (allocated, self.side(access, true)));
    }

    pub(super) fn free_tmem(
        &mut self,
        access: Access,
        block: usize,
        columns: &Range<u32>,
        paired: bool,
    ) {
        self.tmem(access, Effect::Write, block, &(0..TMEM_LANES), columns);
        if let Some(&(allocated, side)) = self.paired_allocations.get(&(block ^ 1))
            && paired
            && !self.has_executed(access.actor, allocated)
        {
            let place = Place::Tmem(columns.start.into());
            self.find(Hazard::EarlyRelease, place, self.side(access, true), Some(side));
        }
    }
}
