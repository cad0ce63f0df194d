//! The forms of `tcgen05.mma` that read scales or sparsity metadata from tensor memory.
//!
//! A sparse step picks the elements of B that a row of A has partners for, and is then a dense one.

use std::ops::Range;

use tilesim_isa::gpu::tcgen05::{
    Band, TMEM_LANES, TmemAddress, metadata_halves, metadata_is_meaningful, scale_cell,
};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::mma::Issued;
use crate::gpu::definedness::Lines;
use crate::gpu::illegal;
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::operand::decode_lines;
use crate::gpu::step::Context;
use crate::tensor_core::{Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled};
use crate::{AccessKind, Fault};

/// The lanes that share one copy of the scales.
const QUARTER: u32 = 32;

type Line = [u8; DEPTH_BYTES];

/// Something of tensor memory for each row of A or column of B.
#[derive(Default)]
struct PerLine<T> {
    values: Vec<T>,
    undefined: Lines,
}

impl Context<'_> {
    pub(super) fn multiply_scaled_or_sparse(
        &mut self,
        issued: &Issued,
        block: usize,
        band: &Band,
    ) -> Result<(), Fault> {
        let shape = &issued.shape;
        let (arithmetic, is_sparse) = (shape.arithmetic, issued.metadata.is_some());
        let metadata = self.read_metadata(issued, block)?;
        let first_column = issued.columns * u32::from(band.beside_first_half);
        let mut scales = Vec::new();
        for first in (0..band.rows).step_by(QUARTER as usize) {
            let (quarter, row) = ((band.lane + first) / QUARTER, band.first_row + first);
            let columns = first_column..first_column + issued.columns;
            scales.push([
                self.read_scales(issued, block, 0, quarter, row..row + QUARTER)?,
                self.read_scales(issued, block, 1, quarter, columns)?,
            ]);
        }
        let (fetched_a, fetched_b) = (&self.units.operands.a, &self.units.operands.b[band.b_half]);
        let (rows_of_a, columns_of_b) = (fetched_a.k_major_bytes(), fetched_b.k_major_bytes());
        let (quarter, unit) = (QUARTER as usize, arithmetic.b.bytes().min(2));
        let rows_per_step = if is_sparse { 1 } else { quarter };
        let steps = (0..band.rows as usize).step_by(rows_per_step);
        issued.update(&mut self.memory, block, band, |cells| {
            let (mut a, mut picked_b) = (Operand::default(), Operand::default());
            for (row, lines) in steps.clone().zip(rows_of_a.as_chunks().0.chunks(rows_per_step)) {
                decode_lines(
                    &mut a,
                    Side::A,
                    arithmetic.a,
                    shape.negate[0],
                    shape.is_packed(),
                    lines,
                );
                let mut b = &fetched_b.operand;
                if is_sparse {
                    let places = partners(metadata.values[row], unit);
                    let columns = columns_of_b.chunks(2 * DEPTH_BYTES);
                    let lines: Vec<Line> =
                        columns.map(|column| places.map(|at| column[at])).collect();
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
                        let [of_a, of_b] = &scales[row / quarter];
                        let a = Scaled { operand: &a, scales: &of_a.values[row % quarter..] };
                        let b = Scaled { operand: b, scales: &of_b.values };
                        multiply_accumulate_scaled(scaling, a, b, d, TMEM_STRIDE);
                    }
                    None => multiply_accumulate(arithmetic, &a, b, d, TMEM_STRIDE),
                }
            }
        })?;
        let mut a = fetched_a.undefined.clone();
        a.include(0, &metadata.undefined);
        for (index, [of_a, _]) in scales.iter().enumerate() {
            a.include(index * quarter, &of_a.undefined);
        }
        for row in steps {
            let mut b = if is_sparse {
                fetched_b.undefined.picked(&partners(metadata.values[row], unit))
            } else {
                fetched_b.undefined.clone()
            };
            b.include(0, &scales[row / quarter][1].undefined);
            let rows = row as u32..(row + rows_per_step) as u32;
            issued.follow(&mut self.memory, block, band, rows, [&a, &b]);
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
        lines: Range<u32>,
    ) -> Result<PerLine<[u8; 4]>, Fault> {
        let (Some(addresses), Some(scaling)) = (issued.scales, issued.shape.scaling) else {
            return Ok(PerLine::default());
        };
        let (lane, column) = (QUARTER * quarter, addresses[side].column);
        let (first, last) = (scale_cell(lines.start).column, scale_cell(lines.end - 1).column);
        let columns = column + first..column + last + 1;
        let cells = self.memory.tmem(
            issued.access,
            AccessKind::Read,
            block,
            lane..lane + QUARTER,
            columns,
        )?;
        let (byte, places) = (issued.shape.first_scale[side] as usize, lines.map(scale_cell));
        let word =
            |at: TmemAddress| cells[at.lane as usize * TMEM_STRIDE + (at.column - first) as usize];
        let values = places.clone().map(|at| (word(at) >> (8 * byte)).to_le_bytes()).collect();
        let undefined = self.memory.definedness().map(|definedness| {
            let field = |at: TmemAddress| {
                [(lane + at.lane, column + at.column, byte..byte + scaling.scale_count())]
            };
            definedness.tmem_fields(issued.access, block, places.map(field))
        });
        Ok(PerLine { values, undefined: undefined.unwrap_or_default() })
    }

    /// For each of the 128 rows, four bits per group of four units of B.
    fn read_metadata(&mut self, issued: &Issued, block: usize) -> Result<PerLine<u64>, Fault> {
        let Some(at) = issued.metadata else { return Ok(PerLine::default()) };
        let (element, access) = (issued.shape.arithmetic.a, issued.access);
        let is_wide = element.bytes() > 1;
        let (first, count) = (at.column + issued.shape.selector, if is_wide { 2 } else { 4 });
        let halves = |row| (0..count).map(move |half| metadata_halves(is_wide, row, half));
        let cells = self.memory.tmem(
            access,
            AccessKind::Read,
            block,
            0..TMEM_LANES,
            first..first + count / 2,
        )?;
        let append = |bits: u64, (at, shift): (TmemAddress, u32)| {
            let word = cells[at.lane as usize * TMEM_STRIDE + at.column as usize];
            (bits << 16) | u64::from((word >> shift) as u16)
        };
        let values: Vec<_> = (0..TMEM_LANES).map(|row| halves(row).rfold(0, append)).collect();
        let undefined = self.memory.definedness().map(|definedness| {
            let field = |(at, shift): (TmemAddress, u32)| {
                (at.lane, first + at.column, shift as usize / 8..shift as usize / 8 + 2)
            };
            definedness.tmem_fields(
                access,
                block,
                (0..TMEM_LANES).map(|row| halves(row).map(field)),
            )
        });
        let undefined = undefined.unwrap_or_default();
        // Unwritten metadata is reported where its row of the result is used.
        for (row, bits) in values.iter().enumerate().filter(|row| undefined.has_defined(row.0)) {
            let mut pairs = (0..4 * count).map(|group| (bits >> (4 * group)) as u8 & 0xf);
            if let Some(pair) =
                pairs.find(|&pair| !metadata_is_meaningful(pair, element == Element::Tf32))
            {
                return Err(illegal(format!(
                    "row {row} has the sparsity metadata {pair:#06b}, whose meaning is undefined"
                )));
            }
        }
        Ok(PerLine { values, undefined })
    }
}

/// For each byte of a row of A, the byte of a column of B that it meets: two of every four units,
/// by their 2-bit indices.
fn partners(indices: u64, unit: usize) -> [usize; DEPTH_BYTES] {
    std::array::from_fn(|byte| {
        let kept = byte / unit;
        (4 * (kept / 2) + (indices >> (2 * kept)) as usize % 4) * unit + byte % unit
    })
}
