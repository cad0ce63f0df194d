//! The special registers.

use std::array::from_fn;

use tilesim_isa::gpu::address::GRID_WORKSPACE;
use tilesim_isa::gpu::{LANES, Program, Reg, Special};

use crate::gpu::machine::Issue;

pub fn read(which: Special, dst: Reg, warp: &mut Issue, program: &Program, clock: &mut u32) {
    let block = program.shape.block;
    *clock = clock.wrapping_add((which == Special::Clock).into());
    let word = match which {
        Special::Clock => *clock,
        Special::Drift => 0,
        Special::GridWorkspace { is_high } if program.residency.is_cooperative => {
            (GRID_WORKSPACE >> (32 * u32::from(is_high))) as u32
        }
        Special::GridWorkspace { .. } => 0,
        Special::Multiprocessor => {
            let [x, y, z] = warp.block_id.map(u64::from);
            let [width, height, _] = program.shape.grid.map(u64::from);
            ((x + width * (y + height * z)) % u64::from(program.chip.multiprocessors)) as u32
        }
        Special::ThreadId(axis) => {
            let below: u32 = block[..axis.into()].iter().product();
            let (first, size) = ((warp.index * LANES) as u32, block[usize::from(axis)]);
            let words = match first % size {
                start if below == 1 && start + LANES as u32 <= size => {
                    from_fn(|lane| start + lane as u32)
                }
                _ => from_fn(|lane| (first + lane as u32) / below % size),
            };
            return warp.set_result(dst, words);
        }
        Special::BlockId(axis) => warp.block_id[usize::from(axis)],
        Special::GridSize(axis) => program.shape.grid[usize::from(axis)],
        Special::LaneId => return warp.set_result(dst, from_fn(|lane| lane as u32)),
        Special::ClusterRank => warp.block as u32,
        Special::ActiveLanes => warp.mask.lanes,
    };
    warp.set_result(dst, [word; LANES]);
}
