//! A warp's plain access to global memory, resolved once for all its lanes.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::ops::Range;

use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, LANES, Space};

use super::Memory;
use crate::gpu::machine::{Issue, Lanes, Pointer, members};

/// Aligned places within the bounds of one buffer.
pub(in crate::gpu) struct Rows {
    pub buffer: usize,
    pub lanes: u32,
    /// Those of one lane.
    pub bytes: usize,
    /// The lanes that start a row.
    firsts: u32,
    addresses: Lanes<u64>,
    /// The address of the buffer.
    base: u64,
}

/// Neighbouring lanes whose bytes follow each other.
pub(in crate::gpu) struct Row {
    pub lanes: Range<usize>,
    pub offset: usize,
}

impl Rows {
    pub fn count(&self) -> usize {
        self.firsts.count_ones() as usize
    }

    /// In the order of their lanes.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Row> {
        self.split_at(0)
    }

    /// The same, with a new row at each of `lanes` as well.
    #[inline]
    pub fn split_at(&self, lanes: u32) -> impl Iterator<Item = Row> {
        let firsts = self.firsts | (lanes & self.lanes);
        members(firsts).map(move |first| {
            let more = ((self.lanes & !firsts) >> first >> 1).trailing_ones() as usize;
            Row { lanes: first..first + 1 + more, offset: self.offset(first) }
        })
    }

    #[inline]
    pub fn offset(&self, lane: usize) -> usize {
        self.addresses[lane].wrapping_sub(self.base) as usize
    }

    #[inline]
    pub fn pointer(&self, lane: usize) -> Pointer {
        Pointer::Global { buffer: self.buffer, offset: self.offset(lane) as i64 }
    }

    /// Where a row is among the bytes of all 32 lanes.
    #[inline]
    fn part(&self, row: &Row) -> Range<usize> {
        row.lanes.start * self.bytes..row.lanes.end * self.bytes
    }
}

/// The lanes whose address is `step` beyond that of the lane before.
#[inline]
fn followers(addresses: &Lanes<u64>, step: u64) -> u32 {
    let excess = |lane: usize| addresses[lane].wrapping_sub(addresses[lane - 1]) ^ step;
    match (1..LANES).fold(0, |all, lane| all | excess(lane)) {
        0 => !1,
        _ => (1..LANES).fold(0, |lanes, lane| lanes | u32::from(excess(lane) == 0) << lane),
    }
}

/// The lanes whose `size` bytes differ.
#[inline]
fn differing(old: &[u8], new: &[u8], size: usize) -> u32 {
    #[inline(always)]
    fn sized(old: &[u8], new: &[u8], size: usize) -> u32 {
        let (old, new) = (&old[..LANES * size], &new[..LANES * size]);
        let differs = |lane: usize| old[lane * size..][..size] != new[lane * size..][..size];
        (0..LANES).fold(0, |lanes, lane| lanes | u32::from(differs(lane)) << lane)
    }
    match size {
        1 => sized(old, new, 1),
        2 => sized(old, new, 2),
        4 => sized(old, new, 4),
        8 => sized(old, new, 8),
        16 => sized(old, new, 16),
        _ => sized(old, new, size),
    }
}

impl Memory<'_> {
    /// Where some `lanes` of a warp point, if all point into one global buffer.
    #[inline]
    pub fn rows(
        &self,
        warp: &Issue,
        address: &Address,
        lanes: u32,
        Transfer { bytes, alignment, .. }: Transfer,
    ) -> Option<Rows> {
        let first = members(lanes).next().filter(|_| address.space == Space::Generic)?;
        let Pointer::Global { buffer, offset } = self.pointer(warp, address, first).ok()? else {
            return None;
        };
        let (addresses, misaligned) = (warp.registers.wide(address.base), alignment - 1);
        let followers =
            if bytes & misaligned == 0 { followers(&addresses, bytes.into()) } else { 0 };
        let (firsts, base) =
            (lanes & !(followers & lanes << 1), addresses[first].wrapping_sub(offset as u64));
        let rows = Rows { buffer, lanes, bytes: bytes.into(), firsts, addresses, base };
        let size = self.global.bytes(buffer).len();
        let is_admitted = rows.iter().all(|row| {
            row.offset as u8 & misaligned == 0
                && size.checked_sub(row.offset).is_some_and(|left| left >= rows.part(&row).len())
        });
        is_admitted.then_some(rows)
    }

    /// `data` has room for the bytes of 32 lanes, one after the other.
    #[inline]
    pub fn read_rows(&self, from: &Rows, data: &mut [u8]) {
        for row in from.iter() {
            self.peek(from.buffer, row.offset, &mut data[from.part(&row)]);
        }
    }

    /// `old` is as long as `data`, which has the bytes of 32 lanes. Returns the lanes that change any.
    #[inline]
    pub fn write_rows(&mut self, to: &Rows, data: &[u8], old: &mut [u8]) -> u32 {
        for row in to.iter() {
            let (new, old) = (&data[to.part(&row)], &mut old[to.part(&row)]);
            let keep = |part: Range<usize>, bytes: &[u8]| old[part].copy_from_slice(bytes);
            self.unpublished.write(self.global, to.buffer, row.offset, new, keep);
        }
        let changed = differing(old, data, to.bytes) & to.lanes;
        self.own.version += u64::from(changed != 0);
        changed
    }
}
