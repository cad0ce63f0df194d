//! A block's named barriers and the cluster's barrier. Both count whole warps.

use tilesim_isa::gpu::barrier::{BarrierOp, Count, NAMED_BARRIERS};
use tilesim_isa::gpu::{LANES, Op};

use super::Port;
use crate::gpu::events::{Barrier, Event, Move, Observer};
use crate::gpu::machine::{Flow, Issue, Route, Wait, illegal, members};
use crate::{Fault, Kind};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct NamedBarrier {
    arrived_warps: u32,
    /// `None` for all the block's warps that have not exited.
    expected_warps: Option<u32>,
    /// The warps that wait, as a mask.
    waiters: u32,
    /// How many threads brought a true predicate.
    count: u32,
}

#[derive(Clone, PartialEq, Eq)]
struct Block {
    named: [NamedBarrier; NAMED_BARRIERS],
    /// A bit for each of those that has arrivals.
    open: u32,
    /// These are masks of warps.
    live: u32,
    arrived_at_cluster_barrier: u32,
    released_by_cluster_barrier: u32,
    entering_scope: u32,
    released_into_scope: u32,
    released_by_exits: u32,
    /// For each warp that a named barrier has released and that has yet to go on, the count.
    released: [Option<u32>; LANES],
}

#[derive(Clone)]
pub struct Barriers {
    blocks: Vec<Block>,
    warps_per_block: u32,
    /// Arrivals so far. One is progress, although its instruction has not completed.
    events: u64,
}

impl Barriers {
    pub fn new(blocks: usize, warps_per_block: usize) -> Barriers {
        let block = Block {
            named: Default::default(),
            open: 0,
            live: u32::MAX >> (32 - warps_per_block),
            arrived_at_cluster_barrier: 0,
            released_by_cluster_barrier: 0,
            entering_scope: 0,
            released_into_scope: 0,
            released_by_exits: 0,
            released: [None; LANES],
        };
        Barriers { blocks: vec![block; blocks], warps_per_block: warps_per_block as u32, events: 0 }
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    pub fn same_state(&self, other: &Barriers) -> bool {
        self.blocks == other.blocks
    }

    /// The warps that have arrived at a named barrier, and those that it needs.
    #[inline]
    pub fn named_progress(&self, block: usize, id: usize) -> (u32, u32) {
        let block = &self.blocks[block];
        (
            block.named[id].arrived_warps,
            block.named[id].expected_warps.unwrap_or(block.live.count_ones()),
        )
    }

    pub fn missing_at_cluster_barrier(&self) -> u32 {
        self.blocks
            .iter()
            .map(|block| (block.live & !block.arrived_at_cluster_barrier).count_ones())
            .sum()
    }

    /// A barrier that waits for nothing but warps that have exited is released (9.7.12.7).
    pub fn exit(&mut self, block: usize, warp: usize) {
        self.blocks[block].live &= !(1 << warp);
        members(self.blocks[block].open).for_each(|id| self.release_named_if_complete(block, id));
        self.release_cluster_if_complete();
    }

    #[inline]
    fn release_named_if_complete(&mut self, block: usize, id: usize) {
        let (arrived, expected) = self.named_progress(block, id);
        let block = &mut self.blocks[block];
        let all_wait = block.live & !block.named[id].waiters == 0;
        if arrived >= expected || (all_wait && expected <= self.warps_per_block) {
            block.released_by_exits |= if arrived < expected { block.named[id].waiters } else { 0 };
            let NamedBarrier { waiters, count, .. } = std::mem::take(&mut block.named[id]);
            block.open &= !(1 << id);
            members(waiters).for_each(|warp| block.released[warp] = Some(count));
        }
    }

    fn release_cluster_if_complete(&mut self) {
        if self.missing_at_cluster_barrier() == 0 {
            for block in &mut self.blocks {
                block.released_by_cluster_barrier |=
                    std::mem::take(&mut block.arrived_at_cluster_barrier);
            }
        }
    }

    pub fn execute(
        &mut self,
        op: &BarrierOp,
        partners: &[(usize, u32)],
        warp: &mut Issue,
        port: &mut Port<impl Observer>,
    ) -> Result<Flow, Fault> {
        if let Some(blocked) = warp.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let (state, own) = (&mut self.blocks[warp.block], 1 << warp.index);
        match *op {
            BarrierOp::Named { id, threads, waits, count, .. } => {
                let id = warp.agreed(id, "a barrier's number")?;
                let threads = threads
                    .map(|threads| warp.agreed(threads, "a barrier's thread count"))
                    .transpose()?
                    // `ptxas` takes a count of 0 for none.
                    .filter(|&threads| threads != 0 || !waits);
                if id >= NAMED_BARRIERS as u64 {
                    return Err(illegal(format!(
                        "a block has {NAMED_BARRIERS} barriers, so there is no number {id}"
                    )));
                }
                if let Some(threads) =
                    threads.filter(|&threads| threads == 0 || threads % LANES as u64 != 0)
                {
                    return Err(illegal(format!(
                        "a barrier's thread count must be a positive multiple of 32, but it is {threads}"
                    )));
                }
                let expected_warps = threads.map(|threads| threads as u32 / LANES as u32);
                let instructions = &port.program.instructions;
                let others = partners.iter().filter_map(|&(pc, lanes)| match instructions[pc].op {
                    Op::Barrier(BarrierOp::Named { count, .. }) => Some((count?, lanes)),
                    _ => None,
                });
                let counts = count.map(|own| (own, others));
                return self.named(id as usize, expected_warps, waits, counts, warp, port);
            }
            BarrierOp::ClusterArrive { relaxed } => {
                if state.arrived_at_cluster_barrier & own != 0 {
                    return Err(Fault::new(
                        Kind::BarrierMisuse,
                        "the warp arrives at the cluster barrier twice without waiting",
                    ));
                }
                state.arrived_at_cluster_barrier |= own;
                state.released_by_cluster_barrier &= !own;
                self.release_cluster_if_complete();
                let completes = self.blocks[warp.block].arrived_at_cluster_barrier == 0;
                let (warp, barrier) = (warp.actor, Barrier::Cluster);
                port.emit(Event::BarrierArrived {
                    warp,
                    barrier,
                    will_wait: true,
                    relaxed,
                    completes,
                });
            }
            BarrierOp::ClusterWait if state.released_by_cluster_barrier & own == 0 => {
                return Ok(Flow::Blocked(Wait::ClusterBarrier));
            }
            BarrierOp::ClusterWait => {
                state.released_by_cluster_barrier &= !own;
                port.emit(Event::BarrierPassed { warp: warp.actor, barrier: Barrier::Cluster });
            }
            BarrierOp::EnterScope { .. } if state.released_into_scope & own != 0 => {
                state.released_into_scope &= !own;
            }
            // The scope begins at the one moment when no warp is in the old one or in the new one.
            BarrierOp::EnterScope { ref shared, ref tensor } => {
                self.events += u64::from(state.entering_scope & own == 0);
                state.entering_scope |= own;
                if state.live & !state.entering_scope != 0 {
                    return Ok(Flow::Blocked(Wait::Scope));
                }
                state.released_into_scope = std::mem::take(&mut state.entering_scope) & !own;
                let (shared, tensor) = (shared.clone(), tensor.clone());
                port.emit(Event::ScopeEntered { block: warp.block, shared, tensor });
            }
        }
        Ok(Flow::Next)
    }

    /// A reduction has the `counts` of its own lanes and of their partners.
    fn named(
        &mut self,
        id: usize,
        expected_warps: Option<u32>,
        will_wait: bool,
        counts: Option<(Count, impl Iterator<Item = (Count, u32)>)>,
        warp: &mut Issue,
        port: &mut Port<impl Observer>,
    ) -> Result<Flow, Fault> {
        let (state, barrier) =
            (&mut self.blocks[warp.block], Barrier::Named { block: warp.block, id });
        if let Some(total) = state.released[warp.index].take() {
            if let Some((Count { dst, .. }, others)) = counts {
                warp.registers.fill(dst, warp.mask, total.into());
                for (Count { dst, .. }, lanes) in others {
                    for lane in members(lanes) {
                        warp.registers.set(dst, lane, total.into());
                        port.moved(
                            warp.access(Route::Generic),
                            Move::CombineApart { dst, lane, parts: &[] },
                        );
                    }
                }
            }
            if state.released_by_exits >> warp.index & 1 != 0 {
                state.released_by_exits &= !(1 << warp.index);
                port.emit(Event::BarrierCutShort);
            }
            port.emit(Event::BarrierPassed { warp: warp.actor, barrier });
            return Ok(Flow::Next);
        }
        let (everyone, named) = (state.live.count_ones(), &mut state.named[id]);
        if named.waiters & (1 << warp.index) != 0 {
            return Ok(Flow::Blocked(Wait::NamedBarrier(id)));
        }
        let [earlier, own] = [named.expected_warps, expected_warps]
            .map(|warps| 32 * u64::from(warps.unwrap_or(everyone)));
        if named.arrived_warps > 0 && earlier != own {
            let message = format!(
                "barrier {id} is given a count of {own} threads while it is still waiting with a count of {earlier}"
            );
            return Err(Fault::new(Kind::BarrierMisuse, message));
        }
        let truths = counts.map_or(0, |(own, others)| {
            let truths =
                |(count, lanes): (Count, u32)| warp.registers.truths(count.predicate) & lanes;
            others.chain([(own, warp.mask.lanes)]).map(truths).sum()
        });
        *named = NamedBarrier {
            arrived_warps: named.arrived_warps + 1,
            expected_warps,
            waiters: named.waiters | (u32::from(will_wait) << warp.index),
            count: named.count + truths.count_ones(),
        };
        state.open |= 1 << id;
        self.events += 1;
        self.release_named_if_complete(warp.block, id);
        let (warp, completes) = (warp.actor, self.blocks[warp.block].named[id].arrived_warps == 0);
        port.emit(Event::BarrierArrived { warp, barrier, will_wait, relaxed: false, completes });
        // The last to arrive waits for its next turn too, so that it has no head start.
        Ok(if will_wait { Flow::Blocked(Wait::NamedBarrier(id)) } else { Flow::Next })
    }
}
