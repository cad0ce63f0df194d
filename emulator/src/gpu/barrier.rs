//! A block's named barriers and the cluster's barrier. Both count whole warps.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::barrier::{BarrierOp, Count, NAMED_BARRIERS};

use super::order::{Barrier, Order};
use super::step::{Flow, Step, Wait};
use super::{illegal, members};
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
    /// These are masks of warps.
    live: u32,
    arrived_at_cluster_barrier: u32,
    released_by_cluster_barrier: u32,
    entering_scope: u32,
    released_into_scope: u32,
    /// For each warp that a named barrier has released and that has yet to go on, the count.
    released: [Option<u32>; LANES],
}

#[derive(Clone)]
pub(super) struct Barriers {
    blocks: Vec<Block>,
    /// Arrivals so far. One is progress, although its instruction has not completed.
    events: u64,
}

impl Barriers {
    pub fn new(blocks: usize, warps_per_block: usize) -> Barriers {
        let block = Block {
            named: Default::default(),
            live: u32::MAX >> (32 - warps_per_block),
            arrived_at_cluster_barrier: 0,
            released_by_cluster_barrier: 0,
            entering_scope: 0,
            released_into_scope: 0,
            released: [None; LANES],
        };
        Barriers { blocks: vec![block; blocks], events: 0 }
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    pub fn same_state(&self, other: &Barriers) -> bool {
        self.blocks == other.blocks
    }

    /// The warps that have arrived at a named barrier, and those that it needs.
    pub fn named_progress(&self, block: usize, id: usize) -> (u32, u32) {
        let block = &self.blocks[block];
        (
            block.named[id].arrived_warps,
            block.named[id].expected_warps.unwrap_or(block.live.count_ones()),
        )
    }

    /// The warps of a block that have not exited.
    pub fn live_warps(&self, block: usize) -> u32 {
        self.blocks[block].live
    }

    pub fn missing_at_cluster_barrier(&self) -> u32 {
        self.blocks
            .iter()
            .map(|block| (block.live & !block.arrived_at_cluster_barrier).count_ones())
            .sum()
    }

    /// Barriers that wait for everyone no longer wait for a warp that has exited.
    pub fn exit(&mut self, block: usize, warp: usize) {
        self.blocks[block].live &= !(1 << warp);
        (0..NAMED_BARRIERS).for_each(|id| self.release_named_if_complete(block, id));
        self.release_cluster_if_complete();
    }

    fn release_named_if_complete(&mut self, block: usize, id: usize) {
        let (arrived, expected) = self.named_progress(block, id);
        if arrived >= expected {
            let block = &mut self.blocks[block];
            let NamedBarrier { waiters, count, .. } = std::mem::take(&mut block.named[id]);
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
}

impl Step<'_, '_> {
    pub(super) fn barrier(&mut self, op: &BarrierOp) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let (block, warp) = (self.block, 1 << self.warp);
        match *op {
            BarrierOp::Named { id, threads, waits, count, .. } => {
                let id = self.agreed(id, "a barrier's number")?;
                let threads = threads
                    .map(|threads| self.agreed(threads, "a barrier's thread count"))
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
                self.named_barrier(
                    id as usize,
                    threads.map(|threads| threads as u32 / LANES as u32),
                    waits,
                    count,
                )
            }
            BarrierOp::ClusterArrive { relaxed } => {
                if !relaxed {
                    self.tell(Order::release_mbarriers);
                }
                let barriers = &mut self.units.barriers;
                if barriers.blocks[block].arrived_at_cluster_barrier & warp != 0 {
                    return Err(Fault::new(
                        Kind::BarrierMisuse,
                        "the warp arrives at the cluster barrier twice without waiting",
                    ));
                }
                barriers.blocks[block].arrived_at_cluster_barrier |= warp;
                barriers.blocks[block].released_by_cluster_barrier &= !warp;
                barriers.release_cluster_if_complete();
                let is_complete = barriers.blocks[block].arrived_at_cluster_barrier == 0;
                self.tell_arrival(Barrier::Cluster, true, is_complete);
                Ok(Flow::Next)
            }
            BarrierOp::ClusterWait => {
                let released = &mut self.units.barriers.blocks[block].released_by_cluster_barrier;
                let flow = if *released & warp != 0 {
                    Flow::Next
                } else {
                    Flow::Blocked(Wait::ClusterBarrier)
                };
                *released &= !warp;
                if let Flow::Next = flow {
                    self.tell(|order, warp| order.resume(warp, Barrier::Cluster));
                }
                Ok(flow)
            }
            BarrierOp::EnterScope { ref shared, ref tensor } => {
                Ok(self.enter_scope(shared, tensor))
            }
        }
    }

    /// The memory is reset at the one moment when no warp is in the old scope or in the new one.
    fn enter_scope(&mut self, shared: &Range<u32>, tensor: &Range<u32>) -> Flow {
        let (block, warp) = (self.block, 1 << self.warp);
        let Barriers { blocks, events } = &mut self.units.barriers;
        let state = &mut blocks[block];
        if state.released_into_scope & warp != 0 {
            state.released_into_scope &= !warp;
            return Flow::Next;
        }
        *events += u64::from(state.entering_scope & warp == 0);
        state.entering_scope |= warp;
        if state.live & !state.entering_scope != 0 {
            return Flow::Blocked(Wait::Scope);
        }
        state.released_into_scope = std::mem::take(&mut state.entering_scope) & !warp;
        if let Some(definedness) = self.memory.definedness() {
            definedness.forget(block, shared.clone(), tensor.clone());
        }
        Flow::Next
    }

    fn named_barrier(
        &mut self,
        id: usize,
        expected_warps: Option<u32>,
        waits: bool,
        count: Option<Count>,
    ) -> Result<Flow, Fault> {
        let (block, warp) = (self.block, self.warp);
        let truths = count.map_or(0, |count| {
            (self.registers.truths(count.predicate) & self.mask.lanes).count_ones()
        });
        let barriers = &mut self.units.barriers;
        let state = &mut barriers.blocks[block];
        if state.named[id].waiters & (1 << warp) == 0 && state.released[warp].is_none() {
            let everyone = state.live.count_ones();
            let barrier = &mut state.named[id];
            let (earlier, own) =
                (barrier.expected_warps.unwrap_or(everyone), expected_warps.unwrap_or(everyone));
            if barrier.arrived_warps > 0 && earlier != own {
                let (earlier, own) = (32 * u64::from(earlier), 32 * u64::from(own));
                let message = format!(
                    "barrier {id} is told to expect {own} threads while it waits for {earlier}"
                );
                return Err(Fault::new(Kind::BarrierMisuse, message));
            }
            *barrier = NamedBarrier {
                arrived_warps: barrier.arrived_warps + 1,
                expected_warps,
                waiters: barrier.waiters | (u32::from(waits) << warp),
                count: barrier.count + truths,
            };
            barriers.events += 1;
            barriers.release_named_if_complete(block, id);
            let is_complete = barriers.blocks[block].named[id].arrived_warps == 0;
            self.tell_arrival(Barrier::Named { block, id }, waits, is_complete);
            // The last to arrive waits for its next turn too, so that it has no head start.
            return Ok(if waits { Flow::Blocked(Wait::NamedBarrier(id)) } else { Flow::Next });
        }
        match (barriers.blocks[block].released[warp].take(), count) {
            (None, _) => return Ok(Flow::Blocked(Wait::NamedBarrier(id))),
            (Some(total), Some(Count { dst, .. })) => {
                self.registers.fill(dst, self.mask, total.into())
            }
            _ => {}
        }
        self.tell(|order, warp| order.resume(warp, Barrier::Named { block, id }));
        Ok(Flow::Next)
    }

    fn tell_arrival(&mut self, barrier: Barrier, will_wait: bool, is_complete: bool) {
        if let Some(probed) = self.memory.probed() {
            probed.note_arrival(barrier, is_complete);
        }
        self.tell(|order, warp| {
            order.arrive(warp, barrier, will_wait);
            if is_complete {
                order.complete(barrier);
            }
        });
    }
}
