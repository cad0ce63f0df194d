//! The chunks of shared memory that the lanes of one access touch.

use std::cell::RefCell;

use smallvec::SmallVec;

use super::{Footprint, Scattered};
use crate::check::shadow::PAGE;
use crate::gpu::machine::{Lanes, members};

const CHUNK: usize = Footprint::CHUNK;
/// A thread remembers `1 << KNOWN_BITS` layouts.
const KNOWN_BITS: u32 = 8;

/// The numbers of some pages, each once, with a bit for some of its chunks.
pub(in crate::gpu) type Chunks = SmallVec<[(usize, u64); 8]>;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::gpu) struct Cover {
    pub chunks: Chunks,
    /// A bit for each byte that is touched, if those are known to be the same in every chunk.
    pub bytes: Option<u16>,
    /// True only if no two of the lanes have one place.
    pub is_disjoint: bool,
}

/// Places, from the start of the lowest one's page.
#[derive(PartialEq)]
struct Layout {
    offsets: Lanes,
    lanes: u32,
    bytes: usize,
}

impl Cover {
    /// A kernel has few layouts and uses each often, so each thread remembers their covers.
    pub(super) fn of(places: &Scattered, lanes: u32) -> Cover {
        thread_local! {
            static KNOWN: RefCell<Vec<Option<(Layout, Cover)>>> =
                RefCell::new((0..1 << KNOWN_BITS).map(|_| None).collect());
        }
        let first = places.lowest.offset as usize / (PAGE * CHUNK);
        let mut layout = Layout { offsets: places.offsets, lanes, bytes: places.bytes };
        layout.offsets.iter_mut().for_each(|offset| *offset -= (first * PAGE * CHUNK) as u32);
        let mix = |hash: u32, lane: usize| (hash ^ layout.offsets[lane]).wrapping_mul(0x9e37_79b1);
        let hash = [0, 1, 12, 31].into_iter().fold(lanes, mix) >> (u32::BITS - KNOWN_BITS);
        KNOWN.with_borrow_mut(|known| {
            let (_, cover) = match &mut known[hash as usize] {
                Some(known) if known.0 == layout => known,
                other => {
                    let cover = layout.trace();
                    other.insert((layout, cover))
                }
            };
            let mut chunks = Chunks::new();
            cover.chunks.iter().for_each(|&(page, bits)| chunks.push((first + page, bits)));
            Cover { chunks, ..*cover }
        })
    }
}

impl Layout {
    #[inline(never)]
    fn trace(&self) -> Cover {
        let (mut chunks, mut bytes) = (Chunks::new(), 0);
        // Places that are far apart may share a bit here, and then count as one.
        let (mut taken, mut distinct) = ([0u64; 64], 0);
        for offset in members(self.lanes).map(|lane| self.offsets[lane] as usize) {
            let (page, chunk) = (offset / CHUNK / PAGE, offset / CHUNK % PAGE);
            let bits = ((1 << self.bytes.div_ceil(CHUNK)) - 1) << chunk;
            match chunks.iter_mut().rfind(|known| known.0 == page) {
                Some(known) => known.1 |= bits,
                None => chunks.push((page, bits)),
            }
            bytes |= u16::MAX >> CHUNK.saturating_sub(self.bytes) << (offset % CHUNK);
            let place = offset >> self.bytes.trailing_zeros();
            let (word, bit) = (&mut taken[place / 64 % 64], 1 << (place % 64));
            (distinct, *word) = (distinct + u32::from(*word & bit == 0), *word | bit);
        }
        let count: u32 = chunks.iter().map(|part| part.1.count_ones()).sum();
        let is_alike = count * bytes.count_ones() == distinct * self.bytes as u32;
        let is_disjoint = distinct == self.lanes.count_ones();
        Cover { chunks, bytes: is_alike.then_some(bytes), is_disjoint }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::random::Random;

    #[test]
    fn a_cover_has_the_bytes_of_its_lanes() {
        let mut random = Random(5);
        for _ in 0..5000 {
            let places = Scattered::random(&mut random, None, 1 << 12);
            let lanes = places.lanes & (random.next() as u32 | random.next() as u32 | 1);
            let mut touched = BTreeMap::<usize, u16>::new();
            for start in places.offsets(lanes).map(|offset| offset as usize) {
                (start..start + places.bytes).for_each(|byte| {
                    *touched.entry(byte / CHUNK).or_default() |= 1 << (byte % CHUNK)
                });
            }
            let (cover, masks) = (places.cover(lanes), Vec::from_iter(touched.values().copied()));
            let mut chunks = Vec::from_iter(cover.chunks.iter().flat_map(|&(page, bits)| {
                (0..PAGE).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| page * PAGE + bit)
            }));
            chunks.sort_unstable();
            assert_eq!(chunks, Vec::from_iter(touched.into_keys()));
            assert_eq!(cover.bytes, masks.iter().all(|&it| it == masks[0]).then_some(masks[0]));
            let count: u32 = masks.iter().map(|mask| mask.count_ones()).sum();
            assert_eq!(cover.is_disjoint, count == lanes.count_ones() * places.bytes as u32);
        }
    }
}
