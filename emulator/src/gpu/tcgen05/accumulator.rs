//! The cells of D that a `tcgen05.mma` updates, and the values that it starts from.

use std::ops::Range;

use tilesim_isa::gpu::tcgen05::Band;
use tilesim_isa::mma::Accumulator;
use tilesim_isa::number::Float;

use super::mma::Issued;
use crate::gpu::definedness::Lines;
use crate::gpu::memory::{Memory, TMEM_STRIDE};
use crate::{AccessKind, Fault};

impl Issued {
    fn columns_of(&self, band: &Band) -> Range<u32> {
        let first = self.d.column + self.columns * u32::from(band.beside_first_half);
        first..first + self.columns
    }

    fn is_enabled(&self, block: usize, lane: u32) -> bool {
        self.disabled_lanes[block % 2] >> lane & 1 == 0
    }

    /// Lets `multiply` add to a band's cells, whose rows are `TMEM_STRIDE` apart.
    pub fn update(
        &self,
        memory: &mut Memory,
        block: usize,
        band: &Band,
        multiply: impl FnOnce(&mut [u32]),
    ) -> Result<(), Fault> {
        let (first, width) = (self.d.lane + band.lane, self.columns as usize);
        let lanes = first..first + band.rows;
        if self.disabled_lanes == [0; 2] {
            let cells =
                memory.tmem(self.access, AccessKind::Write, block, lanes, self.columns_of(band))?;
            let mut rows = cells.chunks_mut(TMEM_STRIDE).take(band.rows as usize);
            rows.try_for_each(|row| self.prepare(&mut row[..width]))?;
            multiply(cells);
            return Ok(());
        }
        // A disabled lane is not accessed at all, so that others may use it meanwhile.
        let mut copy = vec![0; band.rows as usize * TMEM_STRIDE];
        let mut exchange = |copy: &mut [u32], loads: bool| {
            let rows = lanes.clone().zip(copy.chunks_mut(TMEM_STRIDE));
            for (lane, row) in rows.filter(|row| self.is_enabled(block, row.0)) {
                let cells = memory.tmem(
                    self.access,
                    AccessKind::Write,
                    block,
                    lane..lane + 1,
                    self.columns_of(band),
                )?;
                if loads {
                    row[..width].copy_from_slice(&cells[..width]);
                    self.prepare(&mut row[..width])?;
                } else {
                    cells[..width].copy_from_slice(&row[..width]);
                }
            }
            Ok(())
        };
        exchange(&mut copy, true)?;
        multiply(&mut copy);
        exchange(&mut copy, false)
    }

    /// Applies `enable-input-d` and `scale-input-d`.
    fn prepare(&self, row: &mut [u32]) -> Result<(), Fault> {
        if !self.accumulates {
            row.fill(0);
        } else if self.input_shift != 0 {
            let format =
                if self.shape.arithmetic.d == Accumulator::F16 { Float::F16 } else { Float::F32 };
            let least_normal = format.decode(1 << format.fields().1);
            for cell in row {
                let bits = u64::from(*cell) & (2 * format.sign_bit() - 1);
                let value = format.decode(bits) / f64::from(1u32 << self.input_shift);
                // No source says whether the chip rounds such a value before it adds.
                if value != 0.0 && value.abs() < least_normal {
                    return Err(Fault::unsupported("a `scale-input-d` that makes D subnormal"));
                }
                *cell = format.encode(value) as u32;
            }
        }
        Ok(())
    }

    /// Follows undefined values into some `rows` of a band. `a` has the lines of the whole band.
    pub fn follow(
        &self,
        memory: &mut Memory,
        block: usize,
        band: &Band,
        rows: Range<u32>,
        [a, b]: [&Lines; 2],
    ) {
        let Some(definedness) = memory.definedness() else { return };
        let first = self.d.lane + band.lane;
        let step = if self.disabled_lanes == [0; 2] { rows.len() } else { 1 };
        for row in rows.step_by(step).filter(|row| self.is_enabled(block, first + row)) {
            let cells = [first + row..first + row + step as u32, self.columns_of(band)];
            let a = a.part(row as usize, step);
            definedness.multiply_into_tmem(self.access, block, cells, [&a, b], self.accumulates);
        }
    }
}
