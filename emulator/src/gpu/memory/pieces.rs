//! What the lanes of one `cp.async` read, all at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::array::from_fn;
use std::ops::Range;

use multiversion::multiversion;
use tilesim_isa::gpu::{Address, LANES};

use super::{Memory, Use};
use crate::gpu::machine::{Issue, Lanes, Pointer, members};

/// Aligned pieces of one size, within the bounds of one global buffer.
pub(in crate::gpu) struct Pieces {
    pub buffer: usize,
    /// From the lowest byte to the highest.
    pub span: Range<usize>,
    /// From the start of `span`.
    offsets: Lanes,
    pub lanes: u32,
    pub bytes: usize,
}

impl Pieces {
    #[inline]
    pub fn of_lane(&self, lane: usize) -> usize {
        self.span.start + self.offsets[lane] as usize
    }

    /// Neighbouring lanes with neighbouring pieces: the first of each run, and its bytes.
    #[inline]
    pub fn rows(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let follows = |lane: usize| self.offsets[lane].wrapping_sub(self.offsets[lane - 1]);
        let joined = (1..LANES)
            .fold(0, |all, lane| all | u32::from(follows(lane) == self.bytes as u32) << lane)
            & self.lanes
            & (self.lanes << 1);
        members(self.lanes & !joined).map(move |first| {
            let (start, more) = (self.of_lane(first), (joined >> first >> 1).trailing_ones());
            (first, start..start + (1 + more as usize) * self.bytes)
        })
    }
}

/// The addresses of some lanes, which have the same high word.
pub(super) struct Spread {
    pub lowest: u64,
    /// From `lowest`. An idle lane has the first active one's.
    pub offsets: Lanes,
    pub highest: u32,
    /// The bits that are set in any address.
    pub bits: u32,
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn spread(values: &Lanes<u64>, lanes: u32) -> Option<Spread> {
    let first = values[lanes.trailing_zeros() as usize];
    // Idle lanes stand in for the first, so that the loops below have no branches.
    let values = match lanes {
        u32::MAX => values,
        _ => &from_fn(|at| if lanes >> at & 1 != 0 { values[at] } else { first }),
    };
    let (mut offsets, mut differences) = ([0; LANES], 0);
    for (offset, value) in offsets.iter_mut().zip(values) {
        (*offset, differences) = (*value as u32, differences | (value ^ first));
    }
    let (mut lowest, mut highest, mut bits) = (u32::MAX, 0, 0);
    for &offset in &offsets {
        (lowest, highest, bits) = (lowest.min(offset), highest.max(offset), bits | offset);
    }
    offsets.iter_mut().for_each(|offset| *offset -= lowest);
    let (lowest, highest) = (first >> 32 << 32 | u64::from(lowest), highest - lowest);
    (differences >> 32 == 0).then_some(Spread { lowest, offsets, highest, bits })
}

impl Memory<'_> {
    /// Where `lanes` point, if that is into a global buffer which the cluster has not written.
    #[inline]
    pub fn pieces(
        &self,
        warp: &Issue,
        address: &Address,
        lanes: u32,
        bytes: usize,
    ) -> Option<Pieces> {
        let Spread { lowest, offsets, highest, bits } =
            spread(&warp.registers.wide(address.base), lanes)?;
        let start @ Pointer::Global { buffer, offset } =
            self.confined(warp, address, lowest, 0).ok()?
        else {
            return None;
        };
        let (offset, size) = (usize::try_from(offset).ok()?, highest as usize + bytes);
        ((offset | bits as usize) & (bytes - 1) == 0
            && self.bytes_after(start) >= size as u64
            && !self.is_heap(buffer)
            && !self.unpublished.has_written(buffer))
        .then_some(Pieces { buffer, span: offset..offset + size, offsets, lanes, bytes })
    }

    /// Pieces of `N` bytes.
    #[inline]
    pub fn read_pieces<const N: usize>(&self, from: &Pieces, data: &mut Lanes<[u8; N]>) {
        let bytes = &self.global.bytes(from.buffer)[from.span.clone()];
        for lane in members(from.lanes) {
            data[lane].copy_from_slice(&bytes[from.offsets[lane] as usize..][..N]);
        }
        if self.global.notes_uses() {
            from.rows().for_each(|(_, row)| self.global.note_use(Use::Read, from.buffer, row));
        }
        if from.span.len() <= super::page::CHUNK_BYTES {
            self.global.note(from.buffer, from.span.clone());
        } else {
            from.rows().for_each(|(_, row)| self.global.note(from.buffer, row));
        }
    }
}
