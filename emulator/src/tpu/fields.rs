//! Moves elements between the bytes of an allocation and the lanes of a tile.

use multiversion::multiversion;
use tilesim_isa::number::low_mask;

use super::view::{Pieces, View};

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
    if view.has_plain_rows() && mask.is_none() {
        for (lanes, row) in rows.zip(view.row_bytes()) {
            match view.element_bits {
                8 => narrow(&mut bytes[row], lanes, |lane| [lane as u8]),
                16 => narrow(&mut bytes[row], lanes, |lane| (lane as u16).to_le_bytes()),
                _ => narrow(&mut bytes[row], lanes, u32::to_le_bytes),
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
