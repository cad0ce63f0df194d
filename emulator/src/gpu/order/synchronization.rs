//! What barriers, fences, groups and atomics do to the clocks.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::barrier::Fence;

use super::{Conflict, Hazard, Order, Own, Place, REMEMBERED_GROUPS, Side, Stamp, Stream, own};
use crate::clock::Clock;
use crate::gpu::access::Access;
use crate::gpu::limits::warpgroup;
use crate::gpu::members;

/// Atomics whose addresses agree modulo this many words are taken to order each other.
const ATOMIC_CLASSES: u64 = 61;

/// Far more than a wait leaves pending. Awaiting a later group covers those that are forgotten.
const MAX_COPY_GROUPS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::gpu) enum Barrier {
    Named { block: usize, id: usize },
    Cluster,
}

#[derive(Default)]
struct Meeting {
    gathering: Clock,
    completed: Clock,
    /// The warps that have arrived and will wait.
    waiters: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Barriers {
    meetings: FxHashMap<Barrier, Meeting>,
    atomics: FxHashMap<u64, Clock>,
    /// Each block's latest allocation of tensor memory as one of a pair.
    paired_allocations: FxHashMap<usize, (Stamp, Side)>,
}

impl Order {
    pub fn arrive(&mut self, warp: u32, barrier: Barrier, will_wait: bool) {
        let meeting = self.barriers.meetings.entry(barrier).or_default();
        meeting.gathering.join(&self.warps[warp as usize].clock);
        meeting.waiters.extend(will_wait.then_some(warp));
        self.tick(warp);
    }

    pub fn complete(&mut self, barrier: Barrier) {
        let meeting = self.barriers.meetings.entry(barrier).or_default();
        std::mem::swap(&mut meeting.completed, &mut meeting.gathering);
        meeting.gathering.clear();
        // These are blocked, whereas a warp runs on between arriving at the cluster's barrier and waiting.
        for warp in meeting.waiters.drain(..).filter(|_| barrier != Barrier::Cluster) {
            self.warps[warp as usize].clock.join(&meeting.completed);
        }
    }

    /// A warp goes on after waiting. The barrier may have completed because another one exited.
    pub fn resume(&mut self, warp: u32, barrier: Barrier) {
        if self
            .barriers
            .meetings
            .get(&barrier)
            .is_some_and(|meeting| meeting.waiters.contains(&warp))
        {
            self.complete(barrier);
        }
        if let (Barrier::Cluster, Some(meeting)) = (barrier, self.barriers.meetings.get(&barrier)) {
            self.warps[warp as usize].clock.join(&meeting.completed);
        }
    }

    pub fn fence(&mut self, warp: u32, fence: Fence) {
        let everyone = 0..self.warps.len() as u32;
        match fence {
            Fence::AsyncProxy { shared, global } => {
                if shared {
                    self.catch_up(warp, everyone.clone(), Own::SharedFenced);
                }
                // Pallas has only the fence for shared memory.
                if global || !self.strict {
                    self.catch_up(warp, everyone, Own::GlobalFenced);
                }
            }
            Fence::BeforeThreadSync => {
                let covered = if self.strict {
                    warp..warp + 1
                } else {
                    warpgroup(warp, self.warps_per_block)
                };
                self.catch_up(warp, covered, Own::HandedOver);
            }
            Fence::AfterThreadSync => {
                let state = &mut self.warps[warp as usize];
                state.taken_over.clone_from(&state.clock);
            }
            Fence::Memory | Fence::MbarrierInit => {
                self.signalling.has_fenced |= fence == Fence::Memory;
                self.release_mbarriers(warp);
            }
        }
    }

    /// Lets a fence of `warp`'s cover all that it knows `others` to have done.
    fn catch_up(&mut self, warp: u32, others: Range<u32>, fenced: Own) {
        let clock = &mut self.warps[warp as usize].clock;
        for other in others {
            clock.raise(own(other, fenced), clock.get(own(other, Own::Generic)));
        }
    }

    /// Every atomic acquires and releases, since a relaxed one beside a fence does.
    pub fn acquire_at(&mut self, warp: u32, address: u64) {
        if let Some(released) = self.barriers.atomics.get(&(address / 4 % ATOMIC_CLASSES)) {
            self.warps[warp as usize].clock.join(released);
        }
    }

    pub fn release_at(&mut self, warp: u32, address: u64) {
        self.barriers
            .atomics
            .entry(address / 4 % ATOMIC_CLASSES)
            .or_default()
            .join(&self.warps[warp as usize].clock);
        self.release_mbarriers(warp);
    }

    /// An empty group counts like any other.
    pub fn commit_bulk_group(&mut self, warp: u32, lanes: u32) {
        for lane in members(lanes & self.warps[warp as usize].bulk_lanes) {
            for writes in [false, true] {
                self.streams.close(Stream::Bulk { warp, lane: lane as u8, writes });
            }
        }
    }

    pub fn await_bulk_groups(
        &mut self,
        warp: u32,
        lanes: u32,
        newest_pending: u32,
        reads_only: bool,
    ) {
        for lane in members(lanes & self.warps[warp as usize].bulk_lanes) {
            for writes in [false, !reads_only] {
                self.await_groups(
                    warp,
                    Stream::Bulk { warp, lane: lane as u8, writes },
                    newest_pending,
                );
            }
        }
    }

    pub fn commit_thread_copies(&mut self, warp: u32) {
        let groups = &mut self.warps[warp as usize].copy_groups;
        if groups.len() == MAX_COPY_GROUPS {
            groups.pop_front();
        }
        groups.push_back(self.streams.close(Stream::ThreadCopies { warp }));
    }

    pub fn await_thread_copies(&mut self, warp: u32, newest_pending: u32) {
        let super::Warp { clock, copy_groups, .. } = &mut self.warps[warp as usize];
        let over = copy_groups.len().saturating_sub(newest_pending as usize);
        copy_groups.drain(..over).for_each(|group| group.end_in(clock));
    }

    pub fn commit_wgmma_group(&mut self, warp: u32) {
        let group = self.streams.close(Stream::Wgmma { warp });
        let committed =
            Stamp { epoch: group.epoch, ..*self.streams.open(Stream::WgmmaCommitted { warp }) };
        let state = &mut self.warps[warp as usize];
        committed.end_in(&mut state.clock);
        let known = &mut state.wgmma_groups[group.epoch as usize % REMEMBERED_GROUPS];
        known.clone_from(&state.clock);
        group.end_in(known);
        self.tick(warp);
    }

    /// One warp's wait stands for its warpgroup's: Mosaic and CUTLASS both let a single thread
    /// release an operand after it.
    pub fn await_wgmma_groups(&mut self, warp: u32, newest_pending: u32) {
        let epoch = self.await_groups(warp, Stream::Wgmma { warp }, newest_pending);
        for other in warpgroup(warp, self.warps_per_block).filter(|_| !self.strict && epoch > 0) {
            if let Ok([own, other]) = self.warps.get_disjoint_mut([warp as usize, other as usize]) {
                own.clock.join(&other.wgmma_groups[epoch as usize % REMEMBERED_GROUPS]);
            }
        }
    }

    /// `tcgen05.wait::ld` or `tcgen05.wait::st`.
    pub fn await_tmem(&mut self, warp: u32, loads: bool) {
        let stream = if loads { Stream::TmemLoads { warp } } else { Stream::TmemStores { warp } };
        self.streams.close(stream).end_in(&mut self.warps[warp as usize].clock);
    }

    /// Returns the epoch that is now over.
    fn await_groups(&mut self, warp: u32, stream: Stream, newest_pending: u32) -> u32 {
        let open = *self.streams.open(stream);
        let over = Stamp { epoch: (open.epoch - 1).saturating_sub(newest_pending), ..open };
        over.end_in(&mut self.warps[warp as usize].clock);
        over.epoch
    }

    pub fn allocate_paired(&mut self, access: Access, block: usize) {
        self.barriers
            .paired_allocations
            .insert(block, (self.now(access.actor), Side::new(access, true)));
    }

    pub fn release_paired(&mut self, access: Access, peer: usize, place: Place) {
        if let Some(&(allocated, side)) = self.barriers.paired_allocations.get(&peer)
            && !allocated.is_before(&self.warps[access.actor as usize].clock)
        {
            self.found.add(Conflict {
                hazard: Hazard::EarlyRelease,
                place,
                at: Side::new(access, true),
                other: Some(side),
            });
        }
    }
}
