//! `mma.sync`: all of its matrices are in one warp's registers.

use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, ROWS, rhs_position};
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::DEPTH_BYTES;
use tilesim_isa::number::low_mask;

use super::illegal;
use super::step::{Flow, Step};
use crate::{Fault, tensor_core};

/// The elements of C or D in each lane.
const PER_LANE: usize = ROWS * COLUMNS / LANES;

impl Step<'_, '_> {
    pub(super) fn mma_sync(&mut self, mma: &MmaSync) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        if self.live != u32::MAX {
            return Err(illegal("`mma.sync` needs all 32 threads of a warp"));
        }
        let a: [_; ROWS] = self.fragment(&mma.a, lhs_position);
        let b: [_; COLUMNS] = self.fragment(&mma.b, rhs_position);
        let packing = PER_LANE / mma.c.len();
        let bits = 32 / packing;
        let cell = |lane, element| {
            let (row, column) = accumulator_position(lane, element);
            row * COLUMNS + column
        };
        let mut tile = [0; ROWS * COLUMNS];
        for element in 0..PER_LANE {
            for (lane, word) in self.registers.words(mma.c[element / packing]).iter().enumerate() {
                let shifted = word >> (element % packing * bits);
                tile[cell(lane, element)] = shifted & low_mask(bits as u32) as u32;
            }
        }
        tensor_core::mma_sync(mma.arithmetic, &a, &b, &mut tile);
        for (index, &reg) in mma.d.iter().enumerate() {
            let words = std::array::from_fn(|lane| {
                let part = |part| tile[cell(lane, index * packing + part)] << (part * bits);
                (0..packing).map(part).sum()
            });
            self.registers.set_words(reg, self.mask, &words);
        }
        self.follow_mma_sync(mma);
        Ok(Flow::Next)
    }

    /// The rows of A or the columns of B.
    fn fragment<const LINES: usize>(
        &self,
        registers: &[Reg],
        position: fn(usize, usize) -> (usize, usize),
    ) -> [[u8; DEPTH_BYTES]; LINES] {
        let mut lines = [[0; DEPTH_BYTES]; LINES];
        for (index, &reg) in registers.iter().enumerate() {
            for (lane, word) in self.registers.words(reg).iter().enumerate() {
                let (line, place) = position(lane, index);
                lines[line].as_chunks_mut().0[place] = word.to_le_bytes();
            }
        }
        lines
    }
}
