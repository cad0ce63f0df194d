//! The special registers.

use tilesim_isa::gpu::{LANES, Program, Reg, Special};

use crate::gpu::machine::Issue;

pub fn read(which: Special, dst: Reg, warp: &mut Issue, program: &Program, clock: &mut u32) {
    let block = program.shape.block;
    *clock = clock.wrapping_add((which == Special::Clock).into());
    let words = std::array::from_fn(|lane| match which {
        Special::Clock => *clock,
        Special::Drift => 0,
        Special::Multiprocessor => {
            let [x, y, z] = warp.block_id.map(u64::from);
            let [width, height, _] = program.shape.grid.map(u64::from);
            ((x + width * (y + height * z)) % u64::from(program.chip.multiprocessors)) as u32
        }
        Special::ThreadId(axis) => {
            let below: u32 = block[..axis.into()].iter().product();
            (warp.index * LANES + lane) as u32 / below % block[usize::from(axis)]
        }
        Special::BlockId(axis) => warp.block_id[usize::from(axis)],
        Special::GridSize(axis) => program.shape.grid[usize::from(axis)],
        Special::LaneId => lane as u32,
        Special::ClusterRank => warp.block as u32,
        Special::ActiveLanes => warp.mask.lanes,
    });
    warp.set_result(dst, words);
}
