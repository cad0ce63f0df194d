//! The forms of `tcgen05.mma` that read scales or sparsity metadata from tensor memory.
//!
//! A sparse step picks the elements of B that a row of A has partners for, and is then a dense one.

use tilesim_isa::gpu::tcgen05::{
    Band, TmemAddress, metadata_halves, metadata_is_meaningful, scale_cell,
};
use tilesim_isa::mma::DEPTH_BYTES;

use super::mma::Issued;
use crate::gpu::illegal;
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::operand::decode_lines;
use crate::gpu::step::Context;
use crate::tensor_core::{Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled};
use crate::{AccessKind, Fault};

/// The lanes that share one copy of the scales.
const QUARTER: u32 = 32;

type Line = [u8; DEPTH_BYTES];

impl Context<'_> {
    pub(super) fn multiply_scaled_or_sparse(
        &mut self,
        issued: &Issued,
        block: usize,
        band: &Band,
    ) -> Result<(), Fault> {
        let shape = &issued.shape;
        let (arithmetic, columns) = (shape.arithmetic, issued.columns as usize);
        let metadata =
            issued.metadata.map(|at| self.read_metadata(issued, block, at)).transpose()?;
        let first_column = issued.columns * u32::from(band.beside_first_half);
        let mut scales = [Vec::new(), Vec::new()];
        for first in issued.scales.iter().flat_map(|_| (0..band.rows).step_by(QUARTER as usize)) {
            let (quarter, row) = ((band.lane + first) / QUARTER, band.first_row + first);
            scales[0].extend(self.read_scales(issued, block, 0, quarter, row..row + QUARTER)?);
            scales[1].extend(self.read_scales(
                issued,
                block,
                1,
                quarter,
                first_column..first_column + issued.columns,
            )?);
        }
        let operands = &self.units.operands;
        let (rows_of_a, fetched_b) = (operands.a.k_major_bytes(), &operands.b[band.b_half]);
        let columns_of_b = fetched_b.k_major_bytes();
        let cells = issued.accumulator(&mut self.memory, block, band)?;
        let (mut a, mut picked_b) = (Operand::default(), Operand::default());
        let rows_per_step = if metadata.is_some() { 1 } else { QUARTER as usize };
        for (step, lines) in rows_of_a.as_chunks().0.chunks(rows_per_step).enumerate() {
            let row = step * rows_per_step;
            decode_lines(&mut a, Side::A, arithmetic.a, shape.negate[0], shape.is_packed(), lines);
            let mut b = &fetched_b.operand;
            if let Some(metadata) = &metadata {
                let unit = arithmetic.b.bytes().min(2);
                let lines: Vec<Line> = columns_of_b
                    .chunks(2 * DEPTH_BYTES)
                    .map(|column| pick(column, metadata[row], unit))
                    .collect();
                decode_lines(
                    &mut picked_b,
                    Side::B,
                    arithmetic.b,
                    shape.negate[1],
                    shape.is_packed(),
                    &lines,
                );
                b = &picked_b;
            }
            let d = &mut cells[row * TMEM_STRIDE..];
            match shape.scaling {
                Some(scaling) => {
                    let a = Scaled { operand: &a, scales: &scales[0][row..] };
                    let b = Scaled {
                        operand: b,
                        scales: &scales[1][row / QUARTER as usize * columns..],
                    };
                    multiply_accumulate_scaled(scaling, a, b, d, TMEM_STRIDE);
                }
                None => multiply_accumulate(arithmetic, &a, b, d, TMEM_STRIDE),
            }
        }
        Ok(())
    }

    /// The scales of some rows of A (side 0) or columns of B (side 1), as one quarter has them.
    fn read_scales(
        &mut self,
        issued: &Issued,
        block: usize,
        side: usize,
        quarter: u32,
        lines: std::ops::Range<u32>,
    ) -> Result<Vec<[u8; 4]>, Fault> {
        let Some(column) = issued.scales.map(|scales| scales[side].column) else {
            return Ok(Vec::new());
        };
        let (first, last) = (scale_cell(lines.start).column, scale_cell(lines.end - 1).column);
        let lanes = QUARTER * quarter..QUARTER * (quarter + 1);
        let cells = self.memory.tmem(
            issued.access,
            AccessKind::Read,
            block,
            lanes,
            column + first..column + last + 1,
        )?;
        let word = |cell: TmemAddress| {
            cells[cell.lane as usize * TMEM_STRIDE + (cell.column - first) as usize]
        };
        Ok(lines
            .map(|line| {
                (word(scale_cell(line)) >> (8 * issued.shape.first_scale[side])).to_le_bytes()
            })
            .collect())
    }

    /// For each of the 128 rows, four bits per group of four units of B.
    fn read_metadata(
        &mut self,
        issued: &Issued,
        block: usize,
        at: TmemAddress,
    ) -> Result<Vec<u64>, Fault> {
        let is_wide = issued.shape.arithmetic.a.bytes() > 1;
        let (first, halves) = (at.column + issued.shape.selector, if is_wide { 2 } else { 4 });
        let cells = self.memory.tmem(
            issued.access,
            AccessKind::Read,
            block,
            0..128,
            first..first + halves / 2,
        )?;
        let of_row = |row: u32| {
            let half = |index: u32| {
                let (cell, shift) = metadata_halves(is_wide, row, index);
                u64::from(
                    (cells[cell.lane as usize * TMEM_STRIDE + cell.column as usize] >> shift)
                        as u16,
                ) << (16 * index)
            };
            let bits: u64 = (0..halves).map(half).sum();
            match (0..4 * halves)
                .map(|group| (bits >> (4 * group)) as u8 & 0xf)
                .find(|&pair| !metadata_is_meaningful(pair))
            {
                Some(pair) => Err(illegal(format!(
                    "row {row} has the sparsity metadata {pair:#06b}, whose meaning is undefined"
                ))),
                None => Ok(bits),
            }
        };
        (0..128).map(of_row).collect()
    }
}

/// Two of every four units of `column`, by their 2-bit indices.
fn pick(column: &[u8], indices: u64, unit: usize) -> Line {
    std::array::from_fn(|byte| {
        let kept = byte / unit;
        column[(4 * (kept / 2) + (indices >> (2 * kept)) as usize % 4) * unit + byte % unit]
    })
}
