//! The clusters that have not started, and `clusterlaunchcontrol.try_cancel`, which takes one over.

use tilesim_isa::gpu::{Address, Shape};

use super::memory::{Memory, SharedPointer};
use super::order::Order;
use super::step::{Context, Flow, Step};
use crate::clock::Clock;
use crate::gpu::access::{Access, Route};
use crate::{Fault, Kind};

/// Clusters that start when a place on the chip comes free, unless they are cancelled first.
pub(super) struct Backlog(std::iter::StepBy<std::ops::Range<u64>>);

impl Backlog {
    /// All that do not fit the chip's `places`.
    pub fn common(places: u64, clusters: u64) -> Backlog {
        Backlog((places..clusters).step_by(1))
    }

    /// One place's share of them. The seed rotates who gets which.
    pub fn dealt(place: u64, places: u64, clusters: u64, seed: u64) -> Backlog {
        let first = places + (place + seed % places) % places;
        Backlog((first..clusters).step_by(places as usize))
    }

    pub fn remaining(&self) -> usize {
        self.0.size_hint().0
    }

    pub fn next(&mut self) -> Option<u64> {
        self.0.next()
    }
}

/// The index in the grid of block number `rank` of cluster number `cluster`. Both count x first.
pub(super) fn block_id(shape: &Shape, mut cluster: u64, mut rank: u32) -> [u32; 3] {
    std::array::from_fn(|axis| {
        let (size, count) =
            (shape.cluster[axis], u64::from(shape.grid[axis] / shape.cluster[axis]));
        let id = (cluster % count) as u32 * size + rank % size;
        (cluster, rank) = (cluster / count, rank / size);
        id
    })
}

const RESPONSE_BYTES: u32 = 16;

/// An answer to `try_cancel` that is on its way to one block.
///
/// Unlike a copy's data, it lands only once the cluster has had time to do all else: the work
/// scheduler is far away. JAX 0.11.2's collective matmul asks twice per mbarrier phase, and
/// relies on the phase's arrivals coming first.
pub(super) struct Response {
    pub access: Access,
    /// What the warp knew when it asked.
    clock: Clock,
    to: SharedPointer,
    mbarrier: SharedPointer,
    /// The first block of the cancelled cluster.
    cancelled: Option<[u32; 3]>,
}

impl Step<'_, '_> {
    pub(super) fn try_cancel(
        &mut self,
        to: &Address,
        mbarrier: &Address,
        multicast: bool,
    ) -> Result<Flow, Fault> {
        for lane in self.lanes() {
            let to = self
                .shared_pointer(to, lane)?
                .aligned(RESPONSE_BYTES, "a `try_cancel` response")?;
            let mbarrier = self.shared_pointer(mbarrier, lane)?;
            let cancelled = self.backlog.next().map(|id| block_id(&self.program.shape, id, 0));
            let blocks =
                if multicast { 0..self.memory.blocks() } else { self.block..self.block + 1 };
            for block in blocks {
                let (to, mbarrier) =
                    (SharedPointer { block, ..to }, SharedPointer { block, ..mbarrier });
                let collides = |other: &Response| {
                    (other.to.block, other.to.offset) == (block, to.offset)
                        && other.cancelled != cancelled
                };
                if self.units.responses.iter().any(collides) {
                    let message = "two different `try_cancel` responses are on their way to one place, so a cancelled cluster's work is lost";
                    return Err(Fault::new(Kind::Race, message));
                }
                let (access, mut clock) =
                    (self.access(Route::counted_by(mbarrier)), Clock::default());
                self.tell(|order, warp| clock = order.clock_of(warp));
                self.units.responses.push_back(Response { access, clock, to, mbarrier, cancelled });
            }
        }
        self.tell(Order::tick);
        Ok(Flow::Next)
    }
}

impl Context<'_> {
    pub(super) fn land(&mut self, mut response: Response) -> Result<(), Fault> {
        let words =
            response.cancelled.map_or([0; 4], |[x, y, z]| [x, y, z, 1]).map(u32::to_le_bytes);
        let Response { access, to, mbarrier, .. } = response;
        let mut swap_clock = |memory: &mut Memory| {
            memory.order().map(|order| order.swap_clock(access.actor, &mut response.clock))
        };
        swap_clock(&mut self.memory);
        self.memory.write(access, to.into(), words.as_flattened())?;
        self.complete_bytes(access, mbarrier, RESPONSE_BYTES)?;
        swap_clock(&mut self.memory);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_is_dealt_once_whatever_the_seed() {
        for (clusters, places, seed) in [(3, 3, 5), (10, 4, 0), (10, 4, 3), (11, 1, u64::MAX)] {
            let shares =
                (0..places).flat_map(|place| Backlog::dealt(place, places, clusters, seed).0);
            let mut dealt: Vec<u64> = shares.collect();
            dealt.sort_unstable();
            assert_eq!(dealt, Vec::from_iter(places..clusters));
        }
    }

    #[test]
    fn ranks_and_clusters_count_x_first() {
        let shape =
            Shape { grid: [4, 6, 2], cluster: [2, 3, 1], block: [32, 1, 1], shared_bytes: 0 };
        assert_eq!(block_id(&shape, 0, 3), [1, 1, 0]);
        assert_eq!(block_id(&shape, 6, 4), [0, 5, 1]);
    }
}
