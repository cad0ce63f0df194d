//! The clusters that have not started, and `clusterlaunchcontrol.try_cancel`, which takes one over.

use tilesim_isa::gpu::{Address, Shape};

use super::memory::SharedPointer;
use super::step::{Flow, Step};
use crate::{Fault, Proxy};

/// The clusters that are dealt to one place on the chip: a first one, then evenly spaced ones.
#[derive(Clone, Debug)]
pub(super) struct Backlog {
    first: Option<u64>,
    rest: std::iter::StepBy<std::ops::Range<u64>>,
}

impl Backlog {
    /// The first clusters start in order. The seed rotates who gets which of the others.
    pub fn deal(clusters: u64, room: u64, seed: u64) -> impl Iterator<Item = Backlog> {
        let places = room.min(clusters);
        (0..places).map(move |place| {
            let second = places + (place + seed % places) % places;
            Backlog { first: Some(place), rest: (second..clusters).step_by(places as usize) }
        })
    }

    /// Moves the earliest cluster that waits in any of `backlogs` to a backlog of its own.
    pub fn take_earliest<'a>(backlogs: impl Iterator<Item = &'a mut Backlog>) -> Option<Backlog> {
        let waiting = backlogs.filter_map(|backlog| Some((backlog.clone().next()?, backlog)));
        let (_, backlog) = waiting.min_by_key(|(id, _)| *id)?;
        Some(Backlog { first: backlog.next(), rest: (0..0).step_by(1) })
    }
}

impl Iterator for Backlog {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.first.take().or_else(|| self.rest.next())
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

impl Step<'_, '_> {
    pub(super) fn try_cancel(
        &mut self,
        response: &Address,
        mbarrier: &Address,
        multicast: bool,
    ) -> Result<Flow, Fault> {
        const RESPONSE_BYTES: u32 = 16;
        let access = self.access(Proxy::Async);
        for lane in self.lanes() {
            let response = self
                .shared_pointer(response, lane)?
                .aligned(RESPONSE_BYTES, "a `try_cancel` response")?;
            let mbarrier = self.shared_pointer(mbarrier, lane)?;
            let cancelled = self.backlog.next().map(|id| block_id(&self.program.shape, id, 0));
            let words = cancelled.map_or([0; 4], |[x, y, z]| [x, y, z, 1]).map(u32::to_le_bytes);
            let blocks =
                if multicast { 0..self.memory.blocks() } else { self.block..self.block + 1 };
            for block in blocks {
                self.memory.write(
                    access,
                    SharedPointer { block, ..response }.into(),
                    words.as_flattened(),
                )?;
                self.complete_bytes(SharedPointer { block, ..mbarrier }, RESPONSE_BYTES)?;
            }
        }
        Ok(Flow::Next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_is_dealt_once_whatever_the_seed() {
        for (clusters, room, seed) in
            [(0, 4, 0), (3, 8, 5), (10, 4, 0), (10, 4, 3), (11, 1, u64::MAX)]
        {
            let mut dealt: Vec<u64> = Backlog::deal(clusters, room, seed).flatten().collect();
            dealt.sort_unstable();
            assert_eq!(dealt, Vec::from_iter(0..clusters));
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
