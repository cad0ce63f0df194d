//! A plain load or store made for all the lanes of a warp at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::array::from_fn;

use tilesim_isa::gpu::address::{RANK_SHIFT, Region};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, LANES};

use super::{Memory, Pointer, SharedPointer, shared};
use crate::gpu::access::Access;
use crate::gpu::members;
use crate::gpu::probed::Space;
use crate::gpu::registers::Lanes;
use crate::{AccessKind, Fault};

/// The most that a warp moves with one load or store.
pub(in crate::gpu) const WARP_BYTES: usize = LANES * Transfer::MAX_BYTES;

/// Aligned places within the bounds of one buffer of one block.
pub(in crate::gpu) struct Scattered {
    lowest: SharedPointer,
    offsets: Lanes,
    lanes: u32,
    bytes: usize,
    /// From the lowest byte to the highest.
    span: usize,
}

impl Scattered {
    fn offsets(&self, lanes: u32) -> impl Iterator<Item = u32> {
        members(lanes).map(|lane| self.offsets[lane])
    }

    /// Each lane's first `N` bytes, zero-extended.
    #[inline]
    fn gather<const N: usize>(&self, shared: &[u8]) -> Lanes {
        self.offsets.map(|offset| {
            let mut word = [0; 4];
            word[..N].copy_from_slice(&shared[offset as usize..][..N]);
            u32::from_le_bytes(word)
        })
    }
}

impl Memory<'_> {
    /// Writes neighbouring lanes of `size` bytes each to global memory, within its bounds.
    pub fn write_lanes(
        &mut self,
        access: Access,
        to: Pointer,
        bytes: &[u8],
        size: usize,
    ) -> Result<(), Fault> {
        let Pointer::Global { buffer, offset } = to else { return self.write(access, to, bytes) };
        let (mut old, mut start) = ([0; WARP_BYTES], 0);
        self.unpublished.read(self.global, buffer, offset as usize, &mut old[..bytes.len()]);
        // The checker excuses a lane that changes nothing, so those are written apart.
        let changes = |at: usize| bytes[at..][..size].iter().zip(&old[at..]).any(|(a, b)| a != b);
        while start < bytes.len() {
            let (first, mut later) = (changes(start), (start + size..bytes.len()).step_by(size));
            let end = later.find(|&at| changes(at) != first).unwrap_or(bytes.len());
            let to = Pointer::Global { buffer, offset: offset + start as i64 };
            self.write(access, to, &bytes[start..end])?;
            start = end;
        }
        Ok(())
    }

    /// Where `lanes` point with their `values` of `address`, if all point into the memory of `block`.
    pub fn scattered(
        &self,
        block: usize,
        address: &Address,
        values: &Lanes<u64>,
        lanes: u32,
        Transfer { bytes, alignment, .. }: Transfer,
    ) -> Option<Scattered> {
        let first = values[lanes.trailing_zeros() as usize];
        let Region::Shared(_) = Region::of(address.space, first) else { return None };
        // Idle lanes stand in for the first, so that these loops have no branches.
        let values: Lanes<u64> =
            from_fn(|at| if lanes >> at & 1 != 0 { values[at] } else { first });
        let is_one_window = values.iter().fold(0, |all, value| all | (value ^ first)) >> 32 == 0;
        let offsets = values.map(|value| (value as u32).wrapping_sub((block as u32) << RANK_SHIFT));
        let (mut lowest, mut highest, mut bits) = (u32::MAX, 0, 0);
        for offset in offsets {
            (lowest, highest, bits) = (lowest.min(offset), highest.max(offset), bits | offset);
        }
        let (bytes, span) = (usize::from(bytes), (highest - lowest) as usize + usize::from(bytes));
        let lowest = SharedPointer { block, offset: lowest, origin: address.origin };
        let is_aligned =
            bytes.is_power_of_two() && (bits as usize).is_multiple_of(bytes.max(alignment.into()));
        (is_one_window
            && is_aligned
            && shared::check_bounds(self.program, lowest, span, AccessKind::Read).is_ok())
        .then_some(Scattered { lowest, offsets, lanes, bytes, span })
    }

    /// Gives `put` the number of each register that is loaded, and its words. Does nothing and
    /// returns false if some bytes are undefined.
    #[inline]
    pub fn read_scattered(
        &mut self,
        access: Access,
        from: &Scattered,
        mut put: impl FnMut(usize, &Lanes),
    ) -> bool {
        let Scattered { lowest, lanes, bytes, span, .. } = *from;
        if let Some(definedness) = &self.own.definedness
            && !definedness.is_beyond_doubt(lowest, span)
            && !from
                .offsets(lanes)
                .all(|offset| definedness.has_defined(SharedPointer { offset, ..lowest }, bytes))
        {
            return false;
        }
        if let Some(order) = &mut self.own.order {
            order.shared_scattered(access, None, lowest, from.offsets(lanes), bytes);
        }
        let shared = self.own.shared[lowest.block].bytes();
        for index in 0..bytes.div_ceil(4) {
            let words = match bytes {
                1 => from.gather::<1>(shared),
                2 => from.gather::<2>(shared),
                _ => from.gather::<4>(&shared[4 * index..]),
            };
            put(index, &words);
        }
        true
    }

    /// `data` gives a lane's bytes, which must be defined.
    #[inline]
    pub fn write_scattered(
        &mut self,
        access: Access,
        to: &Scattered,
        data: impl Fn(usize) -> [u8; Transfer::MAX_BYTES],
    ) {
        let (&Scattered { lowest, lanes, bytes, .. }, own) = (to, &mut *self.own);
        let mut changed = 0;
        for lane in members(lanes) {
            let range = to.offsets[lane] as usize..to.offsets[lane] as usize + bytes;
            let shared = &mut own.shared[lowest.block];
            changed |=
                u32::from(shared.write(range.clone(), &data(lane)[..bytes], own.version + 1))
                    << lane;
            if let Some(definedness) = &mut own.definedness {
                definedness.define(access, Pointer::Shared(lowest), range);
            }
        }
        own.version += u64::from(changed != 0);
        if let Some(probed) = &mut own.probed {
            for start in to.offsets(lanes).map(|offset| offset as usize) {
                probed.writers.note(lowest.block, Space::Shared, start..start + bytes, access.site);
            }
        }
        for (lanes, changed) in [(changed, true), (lanes & !changed, false)] {
            if let Some(order) = own.order.as_mut().filter(|_| lanes != 0) {
                order.shared_scattered(access, Some(changed), lowest, to.offsets(lanes), bytes);
            }
        }
    }
}
