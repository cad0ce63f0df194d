//! The forms of `tcgen05.mma` that read scales or sparsity metadata from tensor memory.
//!
//! A sparse step picks the elements of B that a row of A has partners for, and is then a dense one.

use tilesim_isa::gpu::tcgen05::{Band, metadata_is_meaningful};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::accumulator;
use crate::gpu::events::Observer;
use crate::gpu::machine::{Field, QUARTER, TensorMma, illegal};
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::gpu::units::operand::{Fetched, decode_lines};
use crate::tensor_core::{Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled};
use crate::{AccessKind, Fault};

pub fn multiply(
    mma: &TensorMma,
    block: usize,
    band: &Band,
    [fetched_a, fetched_b]: [&Fetched; 2],
    metadata: &[u64],
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (shape, quarter, is_sparse) = (&mma.shape, QUARTER as usize, mma.metadata.is_some());
    let (arithmetic, packed) = (shape.arithmetic, shape.is_packed());
    let mut scales = Vec::new();
    for row in (0..band.rows).step_by(quarter) {
        let mut read = |side| read_scales(mma, block, &mma.scale_fields(band, row, side, 0), port);
        scales.push([read(0)?, read(1)?]);
    }
    let (rows_of_a, columns_of_b) = (fetched_a.k_major_bytes(), fetched_b.k_major_bytes());
    let rows_per_step = if is_sparse { 1 } else { quarter };
    let steps = (0..band.rows as usize).step_by(rows_per_step);
    accumulator::update(mma, port, block, band, |cells, _| {
        let (mut a, mut picked_b) = (Operand::default(), Operand::default());
        for (row, lines) in steps.zip(rows_of_a.as_chunks().0.chunks(rows_per_step)) {
            decode_lines(&mut a, Side::A, arithmetic.a, shape.negate[0], packed, lines);
            let mut b = &fetched_b.operand;
            if is_sparse {
                let places = mma.partners(metadata[row]);
                let columns = columns_of_b.chunks(2 * DEPTH_BYTES);
                let lines: Vec<_> = columns.map(|column| places.map(|at| column[at])).collect();
                decode_lines(&mut picked_b, Side::B, arithmetic.b, shape.negate[1], packed, &lines);
                b = &picked_b;
            }
            let d = &mut cells[row * TMEM_STRIDE..];
            match shape.scaling {
                Some(scaling) => {
                    let [of_a, of_b] = &scales[row / quarter];
                    let a = Scaled { operand: &a, scales: &of_a[row % quarter..] };
                    let b = Scaled { operand: b, scales: of_b };
                    multiply_accumulate_scaled(scaling, a, b, d, TMEM_STRIDE);
                }
                None => multiply_accumulate(arithmetic, &a, b, d, TMEM_STRIDE),
            }
        }
    })
}

/// The cell of `field`, from its first byte on. `cells` start at `lane` and `column`.
fn bits_of(field: &Field, cells: &[u32], lane: u32, column: u32) -> u32 {
    let at = (field.lane - lane) as usize * TMEM_STRIDE + (field.column - column) as usize;
    cells[at] >> (8 * field.bytes.start)
}

/// `fields` lie in one quarter, in the order of their columns.
pub fn read_scales(
    mma: &TensorMma,
    block: usize,
    fields: &[Field],
    port: &mut Port<impl Observer>,
) -> Result<Vec<[u8; 4]>, Fault> {
    let (Some(first), Some(last)) = (fields.first(), fields.last()) else { return Ok(Vec::new()) };
    let (lane, column) = (first.lane / QUARTER * QUARTER, first.column);
    let (lanes, columns) = (lane..lane + QUARTER, column..last.column + 1);
    let (cells, _) = port.tmem(mma.access, AccessKind::Read, block, lanes, columns)?;
    Ok(fields.iter().map(|field| bits_of(field, cells, lane, column).to_le_bytes()).collect())
}

/// For each row of a band, four bits per group of four units of B. Empty unless it is sparse.
pub fn read_metadata(
    mma: &TensorMma,
    block: usize,
    band: &Band,
    a: &Fetched,
    port: &mut Port<impl Observer>,
) -> Result<Vec<u64>, Fault> {
    let Some(columns) = mma.metadata_columns() else { return Ok(Vec::new()) };
    let (first, groups, lanes) = (columns.start, 8 * columns.len(), mma.lanes_of(band));
    let (cells, observer) =
        port.tmem(mma.access, AccessKind::Read, block, lanes.clone(), columns)?;
    let is_tf32 = mma.shape.arithmetic.a == Element::Tf32;
    let rows = a.k_major_bytes();
    let read = |lane| {
        let append = |bits: u64, field| {
            (bits << 16) | u64::from(bits_of(&field, cells, lanes.start, first) as u16)
        };
        let bits = mma.metadata_fields(lane).rfold(0, append);
        let kept = rows[(lane - lanes.start) as usize * DEPTH_BYTES..][..DEPTH_BYTES]
            .chunks(DEPTH_BYTES / groups);
        // Zeros have the same products with any partners, and CUTLASS's compressor gives them 0b0000.
        let counted = kept.enumerate().filter(|(_, kept)| kept.iter().any(|&byte| byte != 0));
        let mut pairs = counted.map(|(group, _)| (bits >> (4 * group)) as u8 & 0xf);
        match pairs.find(|&pair| !metadata_is_meaningful(pair, is_tf32)) {
            Some(pair)
                if !mma.metadata_fields(lane).any(|it| observer.knows_undefined(block, it)) =>
            {
                Err(illegal(format!(
                    "row {} has the sparsity metadata {pair:#06b}, whose meaning is undefined",
                    band.first_row + lane - lanes.start
                )))
            }
            _ => Ok(bits),
        }
    };
    lanes.clone().map(read).collect()
}
