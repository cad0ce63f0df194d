//! A plain load or store made for all the lanes of a warp at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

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
}

impl Scattered {
    fn offsets(&self, lanes: u32) -> impl Iterator<Item = u32> {
        members(lanes).map(|lane| self.offsets[lane])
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
        let (mut offsets, mut lowest, mut highest, mut bits) = ([0; LANES], u32::MAX, 0, 0);
        for lane in members(lanes) {
            let Region::Shared(shared) = Region::of(address.space, values[lane]) else {
                return None;
            };
            let offset = shared.wrapping_sub((block as u32) << RANK_SHIFT);
            offsets[lane] = offset;
            (lowest, highest, bits) = (lowest.min(offset), highest.max(offset), bits | offset);
        }
        let (bytes, span) = (usize::from(bytes), highest.checked_sub(lowest)? as usize);
        let lowest = SharedPointer { block, offset: lowest, origin: address.origin };
        let is_aligned =
            bytes.is_power_of_two() && (bits as usize).is_multiple_of(bytes.max(alignment.into()));
        (is_aligned
            && shared::check_bounds(self.program, lowest, span + bytes, AccessKind::Read).is_ok())
        .then_some(Scattered { lowest, offsets, lanes, bytes })
    }

    /// Gives `put` each lane and its bytes. Does nothing and returns false if some are undefined.
    #[inline]
    pub fn read_scattered(
        &mut self,
        access: Access,
        from: &Scattered,
        mut put: impl FnMut(usize, &[u8]),
    ) -> bool {
        let Scattered { lowest, lanes, bytes, .. } = *from;
        if let Some(definedness) = &self.own.definedness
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
        members(lanes).for_each(|lane| put(lane, &shared[from.offsets[lane] as usize..][..bytes]));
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
