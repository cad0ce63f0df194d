//! A warp's plain access to global memory, resolved once for all its lanes.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::ops::Range;

use multiversion::multiversion;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, LANES, Space};

use super::Memory;
use super::accessed::Use;
use crate::gpu::machine::{Issue, Lanes, Pointer, members};

/// Aligned places within the bounds of one buffer.
pub(in crate::gpu) struct Rows {
    pub buffer: usize,
    pub lanes: u32,
    /// Those of one lane.
    pub bytes: usize,
    /// The lanes that start a row.
    firsts: u32,
    /// The low words of the addresses, whose high words are equal.
    addresses: Lanes,
    /// The offset in the buffer at which that word is zero.
    base: i64,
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
        (self.base + i64::from(self.addresses[lane])) as usize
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

/// The lanes whose address is `step` beyond that of the lane before, unless `lanes` have different
/// high words.
#[multiversion(targets("x86_64+avx2"))]
fn followers(low: &Lanes, high: &Lanes, lanes: u32, step: u32) -> Option<u32> {
    let first = high[lanes.trailing_zeros() as usize];
    let follows = |lane: usize| low[lane].wrapping_sub(low[lane - 1]) == step && low[lane] >= step;
    let strays = (0..LANES).fold(0, |all, lane| all | u32::from(high[lane] != first) << lane);
    let followers = (1..LANES).fold(0, |all, lane| all | u32::from(follows(lane)) << lane);
    (strays & lanes == 0).then_some(followers)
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
        let (addresses, misaligned) = (*warp.registers.words(address.base), alignment - 1);
        let high = warp.registers.upper_words(address.base);
        let followers = followers(&addresses, high, lanes, bytes.into())?;
        let followers = if bytes & misaligned == 0 { followers } else { 0 };
        let (firsts, base) =
            (lanes & !(followers & lanes << 1), offset - i64::from(addresses[first]));
        let rows = Rows { buffer, lanes, bytes: bytes.into(), firsts, addresses, base };
        let size = self.global.bytes(buffer).len();
        let is_admitted = bytes.is_power_of_two()
            && !self.is_heap(buffer)
            && rows.iter().all(|row| {
                row.offset as u8 & misaligned == 0
                    && size
                        .checked_sub(row.offset)
                        .is_some_and(|left| left >= rows.part(&row).len())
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

    /// `data` has each lane's `N` bytes. Returns the lanes that change any.
    #[inline]
    pub fn write_rows<const N: usize>(&mut self, to: &Rows, data: &Lanes<[u8; N]>) -> u32 {
        let mut old = [[0; N]; LANES];
        for row in to.iter() {
            let old = old[row.lanes.clone()].as_flattened_mut();
            let keep = |part: Range<usize>, bytes: &[u8]| old[part].copy_from_slice(bytes);
            let new = data[row.lanes].as_flattened();
            self.unpublished.write(self.global, to.buffer, row.offset, new, keep);
            self.global.note_use(Use::Write, to.buffer, row.offset..row.offset + new.len());
        }
        let differs = |lane: usize| u32::from(old[lane] != data[lane]) << lane;
        let changed = (0..LANES).fold(0, |lanes, lane| lanes | differs(lane)) & to.lanes;
        self.own.version += u64::from(changed != 0);
        changed
    }
}
