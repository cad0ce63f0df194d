//! How a launch's clusters, blocks and warps are numbered.

use tilesim_isa::gpu::{LANES, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClusterId {
    pub device: u32,
    pub number: u64,
}

pub fn warps_per_block(shape: &Shape) -> usize {
    (shape.threads_per_block() as usize).div_ceil(LANES)
}

/// The warps, numbered within the cluster, of the warpgroup that has `warp`.
pub fn warpgroup(warp: u32, warps_per_block: u32) -> std::ops::Range<u32> {
    let (block_start, first) = (warp - warp % warps_per_block, warp - warp % warps_per_block % 4);
    first..(first + 4).min(block_start + warps_per_block)
}

/// The index in the grid of block number `rank` of cluster number `cluster`. Both count x first.
pub fn block_id(shape: &Shape, mut cluster: u64, mut rank: u32) -> [u32; 3] {
    std::array::from_fn(|axis| {
        let (size, count) =
            (shape.cluster[axis], u64::from(shape.grid[axis] / shape.cluster[axis]));
        let id = (cluster % count) as u32 * size + rank % size;
        (cluster, rank) = (cluster / count, rank / size);
        id
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_and_clusters_count_x_first() {
        let shape =
            Shape { grid: [4, 6, 2], cluster: [2, 3, 1], block: [32, 1, 1], shared_bytes: 0 };
        assert_eq!(block_id(&shape, 0, 3), [1, 1, 0]);
        assert_eq!(block_id(&shape, 6, 4), [0, 5, 1]);
    }
}
