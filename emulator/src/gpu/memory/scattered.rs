//! A plain load or store made for all the lanes of a warp at once.
//!
//! Only the common case goes here. Whatever might be a fault is left to the lane-by-lane path.

use std::borrow::Cow;
use std::cell::OnceCell;

use smallvec::SmallVec;
use tilesim_isa::gpu::address::{RANK_SHIFT, Region};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, LANES, Space, Window};

use super::pieces::{Spread, spread};
use super::{Footprint, Memory, shared};
use crate::AccessKind;
use crate::check::shadow::PAGE;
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
    cover: OnceCell<Cover>,
}

/// The numbers of some pages, each once, with a bit for some of its chunks.
pub(in crate::gpu) type Chunks = SmallVec<[(usize, u64); 8]>;

/// The chunks that some lanes touch.
#[derive(Clone)]
pub(in crate::gpu) struct Cover {
    pub chunks: Chunks,
    /// True only if no two of the lanes have one place.
    pub is_disjoint: bool,
    /// The same, and they have all the bytes of those chunks.
    pub is_tiled: bool,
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
            true => Cow::Borrowed(self.cover.get_or_init(|| self.trace(lanes))),
            false => Cow::Owned(self.trace(lanes)),
        }
    }

    fn trace(&self, lanes: u32) -> Cover {
        let (mut chunks, width) = (Chunks::new(), (1 << self.bytes.div_ceil(Footprint::CHUNK)) - 1);
        let mut add = |(page, bits): (usize, u64)| match chunks.iter_mut().find(|it| it.0 == page) {
            Some(known) => known.1 |= bits,
            None => chunks.push((page, bits)),
        };
        let chunk = |offset: u32| offset as usize / Footprint::CHUNK;
        let mut open = (chunk(self.offsets[lanes.trailing_zeros() as usize]) / PAGE, 0);
        for chunk in self.offsets(lanes).map(chunk) {
            if chunk / PAGE != open.0 {
                add(std::mem::replace(&mut open, (chunk / PAGE, 0)));
            }
            open.1 |= width << (chunk % PAGE);
        }
        add(open);
        let count: u32 = chunks.iter().map(|part| part.1.count_ones()).sum();
        let is_full = count as usize * Footprint::CHUNK == lanes.count_ones() as usize * self.bytes;
        let is_disjoint =
            if self.bytes >= Footprint::CHUNK { is_full } else { !self.may_overlap(lanes) };
        Cover { chunks, is_disjoint, is_tiled: is_full && is_disjoint }
    }

    /// Surely true if two lanes have one place.
    fn may_overlap(&self, lanes: u32) -> bool {
        let (mut taken, mut twice) = ([0u64; 64], 0);
        for place in self.offsets(lanes).map(|offset| offset >> self.bytes.trailing_zeros()) {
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
