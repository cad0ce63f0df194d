//! Whether every wait is matched with the same arrivals under any schedule.
//!
//! It is if each arrival is ordered after the whole round or phase before its own, and each wait
//! before the end of the next. The findings of `phases` take a warp for one thread; here lanes count.

use super::Races;
use super::knowledge::Knowledge;
use super::phases::Signal;
use super::proof::Doubt;
use super::timelines::Own;
use super::warp::Earlier;
use crate::check::Epoch;
use crate::gpu::events::Barrier;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::barrier::BarrierOp;

/// The arrivals on one barrier.
#[derive(Default)]
pub struct Rounds {
    open: Vec<Epoch>,
    last: Vec<Epoch>,
    /// Whether the open round's have a thread count. One without stops waiting for warps that exit.
    has_count: bool,
}

impl Rounds {
    pub fn complete(&mut self) {
        std::mem::swap(&mut self.open, &mut self.last);
        self.open.clear();
    }
}

impl Races<'_> {
    #[inline]
    pub(super) fn question_arrival(&mut self, warp: u32, barrier: Barrier) {
        let (instruction, now) =
            (&self.rules.program.instructions[self.current.pc], self.now(warp));
        let has_count =
            matches!(instruction.op, Op::Barrier(BarrierOp::Named { threads: Some(_), .. }));
        let (rounds, threads) =
            (&mut self.barriers.of(barrier).rounds, &self.warps[warp as usize].threads);
        let is_known = |&arrival: &Epoch| {
            arrival.happens_before(&threads.common().clock)
                || threads.has_executed(arrival, &mut self.causality)
        };
        let is_sure = rounds.last.iter().all(is_known)
            && (rounds.open.is_empty() || rounds.has_count == has_count);
        rounds.open.push(now);
        rounds.has_count = has_count;
        if !is_sure {
            self.doubts.add(Doubt::BarrierRound, instruction.site, instruction.site);
        }
    }

    /// Doubts unless the lanes of `later` are ordered after each of some signals or waits.
    pub(super) fn question_order<'s>(
        &mut self,
        later: &Signal,
        mut earlier: impl Iterator<Item = &'s Signal>,
    ) {
        if !self.doubts.has(Doubt::Phase, later.side.site)
            && let Some(other) = earlier.find(|it| !self.is_surely_after(later, it))
        {
            self.doubts.add(Doubt::Phase, later.side.site, other.side.site);
        }
    }

    /// Whether all the lanes of `later` know that an epoch of an asynchronous unit is over.
    pub(super) fn all_know(&mut self, later: &Signal, epoch: Epoch) -> bool {
        let threads = &self.warps[later.side.warp as usize].threads;
        threads.groups(later.lanes).all(|lanes| {
            let mut known = threads.known_to_all(lanes);
            known.clone().any(|it| it.has_executed(epoch))
                || known.any(|it| self.causality.has_executed(it, self.cluster, epoch))
        })
    }

    pub(super) fn is_surely_after(&mut self, later: &Signal, earlier: &Signal) -> bool {
        if !self.rules.has_lanes || earlier.epoch != earlier.issued {
            return self.all_know(later, earlier.epoch);
        }
        let (threads, made) = (&self.warps[later.side.warp as usize].threads, self.made(earlier));
        threads.groups(later.lanes).all(|lanes| {
            earlier.lanes & !threads.lanes_before(lanes, made, earlier.lanes, &mut self.causality)
                == 0
        })
    }

    /// Whether the signals of a phase, which have `released` so much, are ordered after a wait.
    pub(super) fn has_surely_waited(&mut self, released: &[Knowledge; 2], waiter: &Signal) -> bool {
        let Earlier { cluster, epoch, .. } = self.made(waiter);
        let lanes = |known: &Knowledge| known.lanes_before_in(epoch, true);
        let found = released.iter().fold(0, |found, known| found | lanes(known));
        let is_enough = |more: u32| waiter.lanes & !(found | more) == 0;
        !self.rules.has_lanes
            || is_enough(0)
            || released
                .iter()
                .any(|known| is_enough(self.causality.ask(known.node, cluster, lanes, is_enough)))
    }

    /// A use of an mbarrier counts among its lanes' accesses, which tells it from those of the others.
    fn made(&self, signal: &Signal) -> Earlier {
        let epoch = Own::Generic.at(signal.side.warp, signal.issued.time);
        Earlier { cluster: self.cluster, epoch, is_shared: true }
    }
}
