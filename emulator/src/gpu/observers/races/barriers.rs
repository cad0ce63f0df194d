//! What the barriers of a warp, of a block and of the cluster order.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::barrier::NAMED_BARRIERS;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::semantics::Scope;
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::wgmma::WgmmaOp;

use super::Races;
use super::knowledge::Knowledge;
use super::lanes::ALL;
use super::proof_barriers::Rounds;
use crate::check::Waiver;
use crate::gpu::events::Barrier;
use crate::gpu::machine::{Issue, members};

#[derive(Default)]
pub struct BarrierClocks {
    /// What the arrivals since it last completed have released, and what those before did.
    released: Released,
    completed: Released,
    /// The warps that have arrived and will wait.
    waiters: Vec<u32>,
    pub rounds: Rounds,
}

/// The barriers that have been used: the cluster's, and then those of each block.
#[derive(Default)]
pub struct Table(Vec<Option<Box<BarrierClocks>>>);

impl Table {
    #[inline]
    pub fn of(&mut self, barrier: Barrier) -> &mut BarrierClocks {
        let place = match barrier {
            Barrier::Cluster => 0,
            Barrier::Named { block, id } => 1 + block * NAMED_BARRIERS + id,
        };
        if place >= self.0.len() {
            self.0.resize_with(place + 1, || None);
        }
        self.0[place].get_or_insert_default()
    }
}

#[derive(Default)]
struct Released {
    to_all: Knowledge,
    /// By rank, what fences of a block's scope have released through relaxed arrivals.
    within_blocks: Vec<Knowledge>,
}

impl Races<'_> {
    /// Comes before an instruction for which all lanes wait for each other. That is no barrier, but
    /// the manual has it wait as one does.
    #[inline]
    pub(super) fn gather(&mut self, warp: &Issue, op: &Op) {
        let is_collective = match op {
            Op::Memory(op) => {
                matches!(op, MemoryOp::LoadMatrix { .. } | MemoryOp::StoreMatrix { .. })
            }
            Op::MmaSync(_) | Op::WmmaAccess(_) => true,
            Op::Wgmma(op) => !matches!(op, WgmmaOp::Overwrite(_)),
            Op::Tcgen05(op) => !op.is_per_thread(),
            _ => false,
        };
        if is_collective
            && warp.await_lanes(ALL).is_none()
            && self.rules.waivers.allow(Waiver::CollectiveOrdersLanes)
            && self.warps[warp.actor as usize].threads.meet(self.current.lanes, &mut self.causality)
        {
            self.rules.waivers.excuse(Waiver::CollectiveOrdersLanes);
        }
    }

    /// Comes after a `bar.warp.sync`, a shuffle or the like.
    pub(super) fn exchange(&mut self, warp: &Issue, op: &WarpOp) {
        if !matches!(op, WarpOp::Sync { .. })
            && !self.rules.waivers.allow(Waiver::CollectiveOrdersLanes)
        {
            return;
        }
        let (threads, present) = (&mut self.warps[warp.actor as usize].threads, self.current.lanes);
        // Every partner is in the group of some lane that executes this very instruction.
        let mut left = present & !warp.partners;
        while let Some(lane) = members(left).next() {
            let group = (warp.word(op.members(), lane) & present) | 1 << lane;
            if threads.meet(group, &mut self.causality) && !matches!(op, WarpOp::Sync { .. }) {
                self.rules.waivers.excuse(Waiver::CollectiveOrdersLanes);
            }
            left &= !group;
        }
    }

    pub(super) fn arrive(&mut self, warp: u32, barrier: Barrier, will_wait: bool, relaxed: bool) {
        self.question_arrival(warp, barrier);
        let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
        let (clocks, lanes) = (self.barriers.of(barrier), state.threads.live);
        let Released { to_all, within_blocks } = &mut clocks.released;
        if will_wait && barrier != Barrier::Cluster {
            state.threads.meet(lanes, causality);
        }
        if !relaxed {
            state.threads.release(lanes, to_all, causality);
        } else {
            let block = self.rules.block_of(warp);
            within_blocks.resize(within_blocks.len().max(block + 1), Knowledge::default());
            state.threads.release_relaxed(to_all, causality);
            state.fences.release(warp, lanes, Scope::Cluster, to_all, causality);
            state.fences.release(warp, lanes, Scope::Block, &mut within_blocks[block], causality);
        }
        clocks.waiters.extend(will_wait.then_some(warp));
        state.threads.tick();
    }

    pub(super) fn complete(&mut self, barrier: Barrier) {
        let clocks = self.barriers.of(barrier);
        std::mem::swap(&mut clocks.completed, &mut clocks.released);
        clocks.rounds.complete();
        clocks.released.to_all.clear();
        clocks.released.within_blocks.clear();
        // These are blocked, whereas a warp runs on between arriving at the cluster's barrier and waiting.
        for warp in clocks.waiters.drain(..).filter(|_| barrier != Barrier::Cluster) {
            self.warps[warp as usize]
                .threads
                .pass_barrier(&clocks.completed.to_all, &mut self.causality);
        }
    }

    /// A warp goes on after waiting. The barrier may have completed because another one exited.
    #[inline]
    pub(super) fn pass(&mut self, warp: u32, barrier: Barrier) {
        if self.barriers.of(barrier).waiters.contains(&warp) {
            self.complete(barrier);
        }
        if barrier == Barrier::Cluster {
            let Released { to_all, within_blocks } = &self.barriers.of(barrier).completed;
            for released in [to_all].into_iter().chain(within_blocks.get(self.rules.block_of(warp)))
            {
                self.warps[warp as usize].threads.acquire(ALL, released, &mut self.causality);
            }
        }
    }
}
