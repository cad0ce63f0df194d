//! Moves elements between the bytes of an allocation and the lanes of a tile.

use multiversion::multiversion;
use tilesim_isa::number::low_mask;

use super::view::{Pieces, View};
use crate::Fault;

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn gather(bytes: &[u8], view: &View, lanes: &mut [u32]) {
    #[inline(always)]
    fn widen<const N: usize>(row: &[u8], lanes: &mut [u32], read: impl Fn([u8; N]) -> u32) {
        for (lane, &bytes) in lanes.iter_mut().zip(row.as_chunks().0) {
            *lane = read(bytes);
        }
    }
    let rows = lanes.chunks_exact_mut(view.columns().max(1));
    if view.has_plain_rows() {
        for (lanes, row) in rows.zip(view.row_bytes()) {
            match view.element_bits {
                8 => widen(&bytes[row], lanes, |[byte]| byte.into()),
                16 => widen(&bytes[row], lanes, |pair| u16::from_le_bytes(pair).into()),
                _ => widen(&bytes[row], lanes, u32::from_le_bytes),
            }
        }
        return;
    }
    let fields = Fields::of(view);
    // This is how kernels part interleaved rows, such as the keys and values of a cache.
    if (fields.piece_bits, fields.column_stride, fields.pieces.count) == (16, 16, 2) {
        for (lanes, start) in rows.zip(view.rows()) {
            let [low, high] = [start, start + fields.pieces.stride]
                .map(|bit| bytes[bit as usize / 8..][..2 * lanes.len()].as_chunks::<2>().0);
            for ((lane, low), high) in lanes.iter_mut().zip(low).zip(high) {
                *lane = u32::from_le_bytes([low[0], low[1], high[0], high[1]]);
            }
        }
        return;
    }
    for (lanes, start) in rows.zip(view.rows()) {
        for (column, lane) in lanes.iter_mut().enumerate() {
            *lane = 0;
            fields.for_each(start, column, |byte, shift, lane_shift| {
                *lane |= u32::from((bytes[byte] >> shift) & fields.mask) << lane_shift;
            });
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn scatter(bytes: &mut [u8], view: &View, lanes: &[u32], mask: Option<&[u32]>) {
    #[inline(always)]
    fn narrow<const N: usize>(row: &mut [u8], lanes: &[u32], write: impl Fn(u32) -> [u8; N]) {
        for (bytes, &lane) in row.as_chunks_mut().0.iter_mut().zip(lanes) {
            *bytes = write(lane);
        }
    }
    let columns = view.columns().max(1);
    let rows = lanes.chunks_exact(columns);
    if view.has_plain_rows() {
        let width = view.element_bits as usize / 8;
        for (row, (lanes, start)) in rows.zip(view.rows()).enumerate() {
            let mut column = 0;
            while column < columns {
                // A lane that the mask disables may lie outside the allocation.
                let (count, is_enabled) = mask.map_or((columns, true), |mask| {
                    let rest = &mask[row * columns..][column..columns];
                    (rest.iter().take_while(|&&lane| lane == rest[0]).count(), rest[0] != 0)
                });
                if is_enabled {
                    let first = (start >> 3).wrapping_add((column * width) as i64) as usize;
                    let (run, lanes) = (&mut bytes[first..][..count * width], &lanes[column..]);
                    match width {
                        1 => narrow(run, lanes, |lane| [lane as u8]),
                        2 => narrow(run, lanes, |lane| (lane as u16).to_le_bytes()),
                        _ => narrow(run, lanes, u32::to_le_bytes),
                    }
                }
                column += count;
            }
        }
        return;
    }
    let fields = Fields::of(view);
    for (row, (lanes, start)) in rows.zip(view.rows()).enumerate() {
        for (column, lane) in lanes.iter().enumerate() {
            if mask.is_none_or(|mask| mask[row * columns + column] != 0) {
                fields.for_each(start, column, |byte, shift, lane_shift| {
                    bytes[byte] &= !(fields.mask << shift);
                    bytes[byte] |= ((lane >> lane_shift) as u8 & fields.mask) << shift;
                });
            }
        }
    }
}

/// Between views of one shape and element width.
pub(super) fn copy(from: &[u8], source: &View, to: &mut [u8], target: &View) -> Result<(), Fault> {
    if !source.has_plain_rows() || !target.has_plain_rows() || source.columns() != target.columns()
    {
        let mut lanes = lanes_for(source, 0)?;
        gather(from, source, &mut lanes);
        scatter(to, target, &lanes, None);
    } else if let (Some(read), Some(written)) = (source.dense_bits(), target.dense_bits())
        && !read.is_empty()
    {
        let [read, written] =
            [read, written].map(|bits| (bits.start / 8) as usize..(bits.end / 8) as usize);
        to[written].copy_from_slice(&from[read]);
    } else {
        for (read, written) in source.row_bytes().zip(target.row_bytes()) {
            to[written].copy_from_slice(&from[read]);
        }
    }
    Ok(())
}

/// A lane for each element of a DMA, which may be as large as an array.
pub(in crate::tpu) fn lanes_for(view: &View, fill: u32) -> Result<Vec<u32>, Fault> {
    crate::host::require_room(4 * view.elements(), "a DMA's working copy")?;
    Ok(vec![fill; view.elements() as usize])
}

/// Any element as fields of at most a byte each.
struct Fields {
    pieces: Pieces,
    piece_bits: u32,
    column_stride: i64,
    mask: u8,
}

impl Fields {
    fn of(view: &View) -> Fields {
        let pieces = view.pieces.unwrap_or(Pieces { count: 1, stride: 0 });
        let piece_bits = view.element_bits / pieces.count;
        let mask = low_mask(piece_bits) as u8;
        Fields { pieces, piece_bits, column_stride: view.column_stride(), mask }
    }

    /// Gives each field's byte, its shift in that byte, and its shift in the lane.
    #[inline]
    fn for_each(&self, row_start: i64, column: usize, mut visit: impl FnMut(usize, u32, u32)) {
        let element = row_start.wrapping_add(self.column_stride.wrapping_mul(column as i64));
        for piece in 0..self.pieces.count {
            let bit = (element + i64::from(piece) * self.pieces.stride) as usize;
            for byte in 0..self.piece_bits.div_ceil(8) {
                visit(bit / 8 + byte as usize, bit as u32 % 8, piece * self.piece_bits + 8 * byte);
            }
        }
    }
}
