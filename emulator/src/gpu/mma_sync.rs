//! `mma.sync`: all of its matrices are in one warp's registers.

use tilesim_isa::gpu::alu::{AluOp, FloatOp};
use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, Product, ROWS, rhs_position};
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::{DEPTH_BYTES, Element};
use tilesim_isa::number::{Float, sign_extend};

use super::illegal;
use super::probed::first_overflow;
use super::step::{Flow, Step};
use crate::tensor_core::{Operand, Side};
use crate::{Fault, tensor_core};

/// The elements of C or D in each lane.
const PER_LANE: usize = ROWS * COLUMNS / LANES;

/// The registers' worth of K in a row of A or a column of B.
type Line = [u64; 16];
type Tile = [u64; ROWS * COLUMNS];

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

        // Two f16 elements share a register.
        let packing = PER_LANE / mma.c.len();
        let mask = if packing == 2 { 0xffff } else { u64::MAX };
        let cell = |lane, element| {
            let (row, column) = accumulator_position(lane, element);
            row * COLUMNS + column
        };
        let mut tile = [0; ROWS * COLUMNS];
        for element in 0..PER_LANE {
            for (lane, word) in self.registers.wide(mma.c[element / packing]).iter().enumerate() {
                tile[cell(lane, element)] = (word >> (element % packing * 16)) & mask;
            }
        }
        let (before, tile) = (tile, multiply(mma, &a, &b, tile));
        if let (true, Product::Step(arithmetic)) = (self.memory.stops_at_nan(), mma.product) {
            let (mut rows, mut columns) = (Operand::default(), Operand::default());
            rows.decode(Side::A, arithmetic.a, false, &a.map(bytes));
            columns.decode(Side::B, arithmetic.b, false, &b.map(bytes));
            let [before, after] = &[before, tile].map(|tile| tile.map(|cell| cell as u32));
            let made = first_overflow(arithmetic.d, [&rows, &columns], [before, after], COLUMNS);
            self.memory.note_overflow(made);
        }
        for (index, &reg) in mma.d.iter().enumerate() {
            let words = std::array::from_fn(|lane| {
                let part = |part| tile[cell(lane, index * packing + part)] << (part * 16);
                (0..packing).map(part).sum()
            });
            self.registers.set_wide(reg, self.mask, &words);
        }
        self.follow_mma_sync(mma);
        Ok(Flow::Next)
    }

    /// The rows of A or the columns of B.
    fn fragment<const LINES: usize>(
        &self,
        registers: &[Reg],
        position: fn(usize, usize) -> (usize, usize),
    ) -> [Line; LINES] {
        let mut lines = [Line::default(); LINES];
        for (index, &reg) in registers.iter().enumerate() {
            for (lane, word) in self.registers.wide(reg).into_iter().enumerate() {
                let (line, place) = position(lane, index);
                lines[line][place] = word;
            }
        }
        lines
    }
}

fn multiply(mma: &MmaSync, a: &[Line; ROWS], b: &[Line; COLUMNS], c: Tile) -> Tile {
    let depth = 4 * mma.b.len();
    let pairs = |cell: usize| a[cell / COLUMNS][..depth].iter().zip(&b[cell % COLUMNS]);
    match mma.product {
        Product::Step(arithmetic) => {
            let mut tile = c.map(|cell| cell as u32);
            tensor_core::mma_sync(arithmetic, &a.map(bytes), &b.map(bytes), &mut tile);
            tile.map(u64::from)
        }
        Product::Nibbles(arithmetic) => std::array::from_fn(|cell| {
            let nibble = |word: u64, index: u32, element| match (word >> (4 * index)) & 0xf {
                bits if element == Element::S8 => sign_extend(bits, 4) as i32,
                bits => bits as i32,
            };
            let products = pairs(cell).flat_map(|(&a, &b)| {
                (0..8).map(move |at| nibble(a, at, arithmetic.a) * nibble(b, at, arithmetic.b))
            });
            let (old, sum) = (c[cell] as i32, products.sum());
            let new =
                if arithmetic.saturate { old.saturating_add(sum) } else { old.wrapping_add(sum) };
            u64::from(new as u32)
        }),
        Product::Doubles => std::array::from_fn(|cell| {
            let fma = AluOp::Float(FloatOp::Fma, Float::F64);
            pairs(cell).fold(c[cell], |sum, (&a, &b)| fma.eval(a, b, sum))
        }),
    }
}

fn bytes(line: Line) -> [u8; DEPTH_BYTES] {
    std::array::from_fn(|byte| (line[byte / 4] >> (8 * (byte % 4))) as u8)
}
