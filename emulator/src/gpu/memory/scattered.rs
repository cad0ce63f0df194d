//! A plain load or store made for all the lanes of a warp at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::array::from_fn;

use tilesim_isa::gpu::address::{RANK_SHIFT, Region};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, LANES, Space, Window};

use super::{Memory, shared};
use crate::AccessKind;
use crate::gpu::machine::{Lanes, SharedPointer, members};

/// The most that a warp moves with one load or store.
pub(in crate::gpu) const WARP_BYTES: usize = LANES * Transfer::MAX_BYTES;

/// Aligned places within the bounds of one buffer of one block.
pub(in crate::gpu) struct Scattered {
    pub lowest: SharedPointer,
    pub offsets: Lanes,
    pub lanes: u32,
    pub bytes: usize,
    /// From the lowest byte to the highest.
    pub span: usize,
}

impl Scattered {
    pub fn offsets(&self, lanes: u32) -> impl Iterator<Item = u32> {
        members(lanes).map(|lane| self.offsets[lane])
    }

    /// Surely true if two lanes have one place.
    fn may_overlap(&self) -> bool {
        let (mut taken, mut twice) = ([0u64; 64], 0);
        for place in self.offsets(self.lanes).map(|offset| offset >> self.bytes.trailing_zeros()) {
            let (word, bit) = (&mut taken[place as usize / 64 % 64], 1 << (place % 64));
            twice |= *word & bit;
            *word |= bit;
        }
        twice != 0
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
    /// What the cluster sees of some bytes within the bounds of a global buffer.
    pub fn peek(&self, buffer: usize, offset: usize, bytes: &mut [u8]) {
        self.unpublished.read(self.global, buffer, offset, bytes);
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
        let is_shared =
            first >> 32 == 0 || matches!(Region::of(Space::Generic, first), Region::Shared(_));
        if !is_shared || !address.window.contains(Window::OWN_SHARED) {
            return None;
        }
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

    /// Gives `put` the number of each register that is loaded, and its words.
    #[inline]
    pub fn read_scattered(&self, from: &Scattered, mut put: impl FnMut(usize, &Lanes)) {
        let shared = self.own.shared[from.lowest.block].bytes();
        for index in 0..from.bytes.div_ceil(4) {
            let words = match from.bytes {
                1 => from.gather::<1>(shared),
                2 => from.gather::<2>(shared),
                _ => from.gather::<4>(&shared[4 * index..]),
            };
            put(index, &words);
        }
    }

    /// `data` gives a lane's bytes. Returns the lanes whose bytes differ from the old ones, and those
    /// whose bytes a later lane has replaced with others.
    #[inline]
    pub fn write_scattered(
        &mut self,
        to: &Scattered,
        data: impl Fn(usize) -> [u8; Transfer::MAX_BYTES],
    ) -> (u32, u32) {
        let (shared, version) = (&mut self.own.shared[to.lowest.block], self.own.version + 1);
        let range = |lane: usize| to.offsets[lane] as usize..to.offsets[lane] as usize + to.bytes;
        let differing = |shared: &[u8]| {
            let differs = |&lane: &usize| shared[range(lane)] != data(lane)[..to.bytes];
            members(to.lanes).filter(differs).fold(0, |lanes, lane| lanes | 1 << lane)
        };
        let before = to.may_overlap().then(|| differing(shared.bytes()));
        let mut changed = 0;
        for lane in members(to.lanes) {
            changed |=
                u32::from(shared.write(range(lane), &data(lane)[..to.bytes], version)) << lane;
        }
        self.own.version += u64::from(changed != 0);
        before.map_or((changed, 0), |changed| (changed, differing(shared.bytes())))
    }
}
