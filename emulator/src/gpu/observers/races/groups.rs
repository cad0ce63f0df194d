//! Asynchronous operations that are committed and awaited in groups. An empty group counts too.

use super::Races;
use super::knowledge::Knowledge;
use super::lanes::ALL;
use super::proof::Doubt;
use super::timelines::Timeline;
use crate::check::{Epoch, Waiver};
use crate::gpu::events::Queue;
use crate::gpu::machine::{members, warpgroup};

/// A warp further ahead of its warpgroup than this passes on more than it should, which hides races.
const REMEMBERED_GROUPS: usize = 8;

impl Races<'_> {
    pub(super) fn commit_group(&mut self, warp: u32, queue: Queue) {
        let (state, timelines) = (&mut self.warps[warp as usize], &mut self.timelines);
        match queue {
            Queue::BulkCopies { lanes, .. } => {
                for lane in members(lanes & state.bulk_lanes).map(|lane| lane as u8) {
                    for writes in [false, true] {
                        timelines.close(Timeline::Bulk { warp, lane, writes });
                    }
                }
            }
            Queue::ThreadCopies => state.threads.copies.commit(self.current.lanes),
            Queue::Wgmma => {
                let group = timelines.close(Timeline::Wgmma { warp });
                let committed = timelines.open(Timeline::WgmmaCommitted { warp });
                state.threads.learn(ALL, |known| {
                    known.clock.include(Epoch { time: group.time, ..committed })
                });
                state.wgmma_groups.resize_with(REMEMBERED_GROUPS, Knowledge::default);
                let released = &mut state.wgmma_groups[group.time as usize % REMEMBERED_GROUPS];
                released.clear();
                state.threads.release(ALL, released, &mut self.causality);
                released.clock.include(group);
                self.has_released = true;
            }
        }
    }

    pub(super) fn await_groups(&mut self, warp: u32, queue: Queue, newest_pending: u32) {
        let (state, has_lanes) = (&mut self.warps[warp as usize], self.rules.has_lanes);
        let threads = &mut state.threads;
        let mut awaited = |timeline| {
            let open = self.timelines.open(timeline);
            Epoch { time: (open.time - 1).saturating_sub(newest_pending), ..open }
        };
        match queue {
            Queue::BulkCopies { lanes, reads_only } => {
                for lane in members(lanes & state.bulk_lanes) {
                    for writes in [false, !reads_only] {
                        let group = awaited(Timeline::Bulk { warp, lane: lane as u8, writes });
                        threads.learn(if has_lanes { 1 << lane } else { ALL }, |known| {
                            known.clock.include(group)
                        });
                    }
                }
            }
            Queue::ThreadCopies => {
                threads.copies.wait(self.current.lanes, newest_pending);
                if !has_lanes {
                    threads.meet(ALL, &mut self.causality);
                }
            }
            Queue::Wgmma => {
                let group = awaited(Timeline::Wgmma { warp });
                threads.learn(ALL, |known| known.clock.include(group));
                let is_for_all =
                    group.time > 0 && self.rules.waivers.excuse(Waiver::WarpgroupWgmmaWait);
                for other in warpgroup(warp, self.rules.warps_per_block).filter(|_| is_for_all) {
                    if let Ok([own, other]) =
                        self.warps.get_disjoint_mut([warp as usize, other as usize])
                    {
                        let open =
                            self.timelines.open(Timeline::Wgmma { warp: other.threads.number });
                        if open.time > group.time + REMEMBERED_GROUPS as u32 {
                            let site = self.rules.program.instructions[self.current.pc].site;
                            self.doubts.add(Doubt::Forgotten, site, site);
                        }
                        let place = group.time as usize % REMEMBERED_GROUPS;
                        if let Some(released) = other.wgmma_groups.get(place) {
                            own.threads.acquire(ALL, released, &mut self.causality);
                        }
                    }
                }
            }
        }
    }
}
