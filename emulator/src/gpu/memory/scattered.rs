//! A plain load or store made for all the lanes of a warp at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::borrow::Cow;
use std::cell::OnceCell;

use tilesim_isa::gpu::address::{RANK_SHIFT, Region};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, Space, Window};

use super::cover::Cover;
use super::pieces::{Spread, spread};
use super::{Memory, shared};
use crate::AccessKind;
use crate::gpu::machine::{Lanes, SharedPointer, members};

/// Aligned places within the bounds of one buffer of one block.
pub(in crate::gpu) struct Scattered {
    pub lowest: SharedPointer,
    pub offsets: Lanes,
    pub lanes: u32,
    pub bytes: usize,
    /// From the lowest byte to the highest.
    pub span: usize,
    cover: OnceCell<Cover>,
}

impl Scattered {
    #[inline]
    pub fn new(
        lowest: SharedPointer,
        offsets: Lanes,
        lanes: u32,
        bytes: usize,
        span: usize,
    ) -> Self {
        Scattered { lowest, offsets, lanes, bytes, span, cover: OnceCell::new() }
    }

    pub fn offsets(&self, lanes: u32) -> impl Iterator<Item = u32> {
        members(lanes).map(|lane| self.offsets[lane])
    }

    #[inline]
    pub fn cover(&self, lanes: u32) -> Cow<'_, Cover> {
        match lanes == self.lanes {
            true => Cow::Borrowed(self.cover.get_or_init(|| Cover::of(self, lanes))),
            false => Cow::Owned(Cover::of(self, lanes)),
        }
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

#[cfg(test)]
impl Scattered {
    /// A layout such as kernels have, within the first `size` bytes of block 0. Lane 0 takes part.
    pub fn random(random: &mut crate::random::Random, bytes: Option<u32>, size: u32) -> Scattered {
        let mut pick = |choices: &[u32]| choices[random.next() as usize % choices.len()];
        let bytes = bytes.unwrap_or_else(|| pick(&[1, 2, 4, 4, 8, 16, 16, 16]));
        let (start, flip, stride) = (pick(&[0, 16, 512, 1024]), pick(&[0, 0, 5]), pick(&[1, 1, 2]));
        let (shift, pitch) = (pick(&[0, 0, 0, 0, 1, 5]), pick(&[4 * bytes * stride, 128]));
        let lanes = pick(&[u32::MAX, u32::MAX, 0xffff, 0x5555_5555]);
        let offsets: Lanes = std::array::from_fn(|lane| {
            let place = (if lanes >> lane & 1 != 0 { lane as u32 } else { 0 } ^ flip) >> shift;
            (start + place / 4 * pitch + place % 4 * stride * bytes) % size
        });
        let [lowest, highest] = [offsets.iter().min(), offsets.iter().max()].map(|it| *it.unwrap());
        let at = SharedPointer { block: 0, offset: lowest, origin: None };
        Scattered::new(at, offsets, lanes, bytes as usize, (highest - lowest + bytes) as usize)
    }
}

impl Memory<'_> {
    /// What the cluster sees of some bytes within the bounds of a global buffer.
    #[inline]
    pub fn peek(&self, buffer: usize, offset: usize, bytes: &mut [u8]) {
        self.unpublished.read(self.global, buffer, offset, bytes);
    }

    /// Where `lanes` point with their `values` of `address`, if all point into the memory of `block`.
    #[inline]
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
        let Spread { lowest, offsets, highest, bits } = spread(values, lanes)?;
        let lowest = (lowest as u32).wrapping_sub((block as u32) << RANK_SHIFT);
        let offsets = offsets.map(|offset| offset.wrapping_add(lowest));
        let bytes = usize::from(bytes);
        let lowest = SharedPointer { block, offset: lowest, origin: address.origin };
        let places = Scattered::new(lowest, offsets, lanes, bytes, highest as usize + bytes);
        let is_aligned =
            bytes.is_power_of_two() && (bits as usize).is_multiple_of(bytes.max(alignment.into()));
        (is_aligned
            && shared::check_bounds(self.program, lowest, places.span, AccessKind::Read).is_ok())
        .then_some(places)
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

    /// Places of `N` bytes.
    #[inline]
    pub fn read_places<const N: usize>(&self, from: &Scattered, data: &mut Lanes<[u8; N]>) {
        let shared = self.own.shared[from.lowest.block].bytes().as_chunks().0;
        members(from.lanes).for_each(|lane| data[lane] = shared[from.offsets[lane] as usize / N]);
    }

    /// `data` has each lane's `N` bytes. Returns the lanes whose bytes differ from the old ones, and
    /// those whose bytes a later lane has replaced with others.
    #[inline]
    pub fn write_scattered<const N: usize>(
        &mut self,
        to: &Scattered,
        data: &Lanes<[u8; N]>,
    ) -> (u32, u32) {
        let (shared, cover) = (&mut self.own.shared[to.lowest.block], to.cover(to.lanes));
        let place = |lane: usize| to.offsets[lane] as usize / N;
        let differing = |shared: &[u8]| {
            let differs = |lane: usize| u32::from(shared.as_chunks().0[place(lane)] != data[lane]);
            members(to.lanes).fold(0, |lanes, lane| lanes | differs(lane) << lane)
        };
        let changed = differing(shared.bytes());
        if changed == 0 {
            return (0, 0);
        }
        self.own.version += 1;
        let pages = cover.chunks.iter().map(|part| part.0);
        let places = shared.pages_mut(pages, self.own.version).as_chunks_mut().0;
        members(to.lanes).for_each(|lane| places[place(lane)] = data[lane]);
        (changed, if cover.is_disjoint { 0 } else { differing(shared.bytes()) })
    }
}
