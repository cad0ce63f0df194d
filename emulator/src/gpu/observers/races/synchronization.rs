//! What barriers, fences, groups and atomics do to the clocks.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::address::RANK_SHIFT;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::tcgen05::TMEM_LANES;

use super::{
    Conflict, Hazard, Own, Place, REMEMBERED_GROUPS, Races, Side, Timeline, WarpClocks, own,
};
use crate::check::{Clock, Epoch, Waiver};
use crate::gpu::events::{Barrier, Queue};
use crate::gpu::machine::{Access, Effect, Issue, members, warpgroup};

/// Atomics whose addresses agree modulo this many words are taken to order each other.
const ATOMIC_CLASSES: u32 = 61;

/// Far more than a wait leaves pending. Awaiting a later group covers those that are forgotten.
const MAX_COPY_GROUPS: usize = 1024;

#[derive(Default)]
struct BarrierClocks {
    /// What the arrivals since it last completed have released, and what those before did.
    released: Clock,
    completed: Clock,
    /// The warps that have arrived and will wait.
    waiters: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Barriers {
    clocks: FxHashMap<Barrier, BarrierClocks>,
    atomics: FxHashMap<u32, Clock>,
    /// Each block's latest allocation of tensor memory as one of a pair.
    paired_allocations: FxHashMap<usize, (Epoch, Side)>,
}

impl Races<'_> {
    pub fn arrive(&mut self, warp: u32, barrier: Barrier, will_wait: bool, relaxed: bool) {
        if barrier == Barrier::Cluster && !relaxed {
            self.release_mbarriers(warp);
        }
        let clocks = self.barriers.clocks.entry(barrier).or_default();
        self.warps[warp as usize].agent.release(&mut clocks.released);
        clocks.waiters.extend(will_wait.then_some(warp));
    }

    pub fn complete(&mut self, barrier: Barrier) {
        let clocks = self.barriers.clocks.entry(barrier).or_default();
        std::mem::swap(&mut clocks.completed, &mut clocks.released);
        clocks.released.clear();
        // These are blocked, whereas a warp runs on between arriving at the cluster's barrier and waiting.
        for warp in clocks.waiters.drain(..).filter(|_| barrier != Barrier::Cluster) {
            self.warps[warp as usize].agent.acquire(&clocks.completed);
        }
    }

    /// A warp goes on after waiting. The barrier may have completed because another one exited.
    pub fn pass(&mut self, warp: u32, barrier: Barrier) {
        if self.barriers.clocks.get(&barrier).is_some_and(|clocks| clocks.waiters.contains(&warp)) {
            self.complete(barrier);
        }
        if let (Barrier::Cluster, Some(clocks)) = (barrier, self.barriers.clocks.get(&barrier)) {
            self.warps[warp as usize].agent.acquire(&clocks.completed);
        }
    }

    pub fn fence(&mut self, warp: u32, fence: Fence) {
        self.has_released = true;
        let everyone = 0..self.warps.len() as u32;
        match fence {
            Fence::AsyncProxy { shared, global } => {
                if shared {
                    self.catch_up(warp, everyone.clone(), Own::SharedFenced);
                }
                if global || self.waivers.excuse(Waiver::SharedFenceForGlobal) {
                    self.catch_up(warp, everyone, Own::GlobalFenced);
                }
            }
            Fence::BeforeThreadSync => {
                let covered = if self.waivers.excuse(Waiver::WarpgroupTcgen05Fence) {
                    warpgroup(warp, self.warps_per_block)
                } else {
                    warp..warp + 1
                };
                self.catch_up(warp, covered, Own::HandedOver);
            }
            Fence::AfterThreadSync => {
                let state = &mut self.warps[warp as usize];
                state.taken_over.clone_from(&state.agent.clock);
            }
            Fence::Memory | Fence::MbarrierInit => {
                self.ordered_accesses.has_fenced |= fence == Fence::Memory;
                self.release_mbarriers(warp);
            }
        }
    }

    /// Lets a fence of `warp`'s cover all of `others` that happens before it.
    fn catch_up(&mut self, warp: u32, others: Range<u32>, fenced: Own) {
        let clock = &mut self.warps[warp as usize].agent.clock;
        for other in others {
            clock.raise(own(other, fenced), clock.get(own(other, Own::Generic)));
        }
    }

    /// Every atomic acquires and releases, since a relaxed one beside a fence does.
    pub fn acquire_at(&mut self, warp: &Issue, address: Reg) {
        let agent = &mut self.warps[warp.actor as usize].agent;
        let released = classes(warp, address).filter_map(|class| self.barriers.atomics.get(&class));
        released.for_each(|released| agent.acquire(released));
        agent.tick();
    }

    pub fn release_at(&mut self, warp: &Issue, address: Reg) {
        let agent = &mut self.warps[warp.actor as usize].agent;
        for class in classes(warp, address) {
            self.barriers.atomics.entry(class).or_default().join(&agent.clock);
        }
        agent.tick();
        self.release_mbarriers(warp.actor);
    }

    /// An empty group counts like any other.
    pub fn commit_group(&mut self, warp: u32, queue: Queue) {
        let (state, timelines) = (&mut self.warps[warp as usize], &mut self.timelines);
        match queue {
            Queue::BulkCopies { lanes, .. } => {
                for lane in members(lanes & state.bulk_lanes).map(|lane| lane as u8) {
                    for writes in [false, true] {
                        timelines.close(Timeline::Bulk { warp, lane, writes });
                    }
                }
            }
            Queue::ThreadCopies => {
                if state.copy_groups.len() == MAX_COPY_GROUPS {
                    state.copy_groups.pop_front();
                }
                state.copy_groups.push_back(timelines.close(Timeline::ThreadCopies { warp }));
            }
            Queue::Wgmma => {
                let group = timelines.close(Timeline::Wgmma { warp });
                let committed = timelines.open(Timeline::WgmmaCommitted { warp });
                state.agent.clock.include(Epoch { time: group.time, ..committed });
                let released = &mut state.wgmma_groups[group.time as usize % REMEMBERED_GROUPS];
                released.clear();
                state.agent.release(released);
                released.include(group);
            }
        }
    }

    pub fn await_groups(&mut self, warp: u32, queue: Queue, newest_pending: u32) {
        let WarpClocks { agent, bulk_lanes, copy_groups, .. } = &mut self.warps[warp as usize];
        let mut acquire = |timeline| {
            let open = self.timelines.open(timeline);
            let time = (open.time - 1).saturating_sub(newest_pending);
            agent.clock.include(Epoch { time, ..open });
            time
        };
        match queue {
            Queue::BulkCopies { lanes, reads_only } => {
                for lane in members(lanes & *bulk_lanes).map(|lane| lane as u8) {
                    for writes in [false, !reads_only] {
                        acquire(Timeline::Bulk { warp, lane, writes });
                    }
                }
            }
            Queue::ThreadCopies => {
                let awaited = copy_groups.len().saturating_sub(newest_pending as usize);
                copy_groups.drain(..awaited).for_each(|group| agent.clock.include(group));
            }
            Queue::Wgmma => {
                let time = acquire(Timeline::Wgmma { warp }) as usize;
                let is_for_all = time > 0 && self.waivers.excuse(Waiver::WarpgroupWgmmaWait);
                for other in warpgroup(warp, self.warps_per_block).filter(|_| is_for_all) {
                    if let Ok([own, other]) =
                        self.warps.get_disjoint_mut([warp as usize, other as usize])
                    {
                        own.agent.acquire(&other.wgmma_groups[time % REMEMBERED_GROUPS]);
                    }
                }
            }
        }
    }

    pub fn await_tmem(&mut self, warp: u32, loads: bool) {
        let timeline =
            if loads { Timeline::TmemLoads { warp } } else { Timeline::TmemStores { warp } };
        self.warps[warp as usize].agent.clock.include(self.timelines.close(timeline));
    }

    pub fn allocate_paired(&mut self, access: Access, block: usize) {
        self.barriers
            .paired_allocations
            .insert(block, (self.now(access.actor), Side::new(access, true)));
    }

    pub fn free_tmem(&mut self, access: Access, block: usize, columns: &Range<u32>, paired: bool) {
        self.tmem(access, Effect::Write, block, &(0..TMEM_LANES), columns);
        if let Some(&(allocated, side)) = self.barriers.paired_allocations.get(&(block ^ 1))
            && paired
            && !allocated.happens_before(self.clock(access.actor))
        {
            self.found.add(Conflict {
                hazard: Hazard::EarlyRelease,
                place: Place::Tmem(columns.start.into()),
                at: Side::new(access, true),
                other: Some(side),
            });
        }
    }
}

/// A block's rank is no part of the class, so that its own address has that of a mapped one.
fn classes(warp: &Issue, address: Reg) -> impl Iterator<Item = u32> {
    warp.lanes().map(move |lane| warp.word(address, lane) % (1 << RANK_SHIFT) / 4 % ATOMIC_CLASSES)
}
