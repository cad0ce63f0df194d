//! The vector path for s8 and u8. Their 32 products sum to less than 2^24, which f32 holds exactly.

use fearless_simd::{i32x16, prelude::*};
use tilesim_isa::mma::DEPTH_BYTES;

use super::operand::Operand;
use super::sweep::{Row, Tile, VectorStep, exact_sums};

pub struct IntegerStep<'a> {
    pub a: &'a Operand,
    pub b: &'a Operand,
    pub saturate: bool,
}

impl VectorStep for IntegerStep<'_> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, tile: Tile, rows: &mut [Row<S>; ROWS]) {
        let sums = exact_sums::<S, ROWS>(
            simd,
            self.a.values(tile.a, DEPTH_BYTES),
            tile.lane,
            self.b.values(tile.b, DEPTH_BYTES),
        );
        for r in 0..ROWS {
            let (c, sum) = (rows[r].bits, sums[r].to_int::<i32x16<S>>());
            rows[r].bits = if self.saturate { c.saturating_add(sum) } else { c + sum };
        }
    }
}
