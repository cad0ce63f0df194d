//! Accesses to shared memory. Each goes to `coarse` first, and what that leaves goes to the shadow.

use smallvec::SmallVec;
use tilesim_isa::gpu::LANES;

use super::coarse::{Even, WHOLE, is_plain};
use super::memory::{Granules, New, Pages, Space};
use super::{Place, Races};
use crate::check::shadow::{GRANULE, PAGE, granules, pages};
use crate::gpu::machine::{Access, Effect, SharedPointer, members};
use crate::gpu::memory::{Chunks, Footprint, Scattered};

const AT_ONCE: Even = Even { cells: WHOLE, is_piecemeal: false };

fn place(at: SharedPointer) -> impl Fn(u64) -> Place {
    move |cell| Place::Shared(SharedPointer { offset: cell as u32, ..at })
}

fn has(chunks: &Chunks, granule: u64) -> bool {
    let (page, bit) = (granule as usize / PAGE, granule as usize % PAGE);
    chunks.iter().any(|part| part.0 == page && part.1 >> bit & 1 != 0)
}

impl Races<'_> {
    #[inline]
    pub(super) fn shared_bytes(
        &mut self,
        access: Access,
        effect: Effect,
        at: SharedPointer,
        count: usize,
    ) {
        let (space, start) = (Space::Shared(at.block), u64::from(at.offset));
        let (new, end) = (self.record(access, effect, start, count), start + count as u64);
        self.note_lifetime(&new.record, at);
        let touched = pages(start / GRANULE as u64..end.div_ceil(GRANULE as u64));
        let touched = Chunks::from_iter(touched.map(|(page, granules)| (page as usize, granules)));
        let even = match granules(start, count).next() {
            Some((_, cells)) if cells.count_ones() as usize == count => {
                Some(Even { cells, ..AT_ONCE })
            }
            _ => (start | end).is_multiple_of(GRANULE as u64).then_some(AT_ONCE),
        };
        self.sift(new, at.block, &touched, even, |races, left| {
            let is_all = left[..] == touched[..];
            let cells = granules(start, count).filter(|it| is_all || has(left, it.0));
            races.check(new, space, Granules(cells), place(at));
        });
        self.note_words(&new.record, new.lanes, space, start..end);
    }

    pub(super) fn shared_scattered(
        &mut self,
        access: Access,
        effect: Effect,
        places: &Scattered,
        lanes: u32,
    ) {
        let Scattered { lowest: at, bytes: count, .. } = *places;
        let mut new = self.record(access.by_lanes(lanes), effect, 0, count);
        if self.rules.has_lanes {
            let Some(map) = self.patterns.map(places) else {
                return members(lanes).for_each(|lane| {
                    let at = SharedPointer { offset: places.offsets[lane], ..at };
                    self.shared_bytes(access.by_lanes(1 << lane), effect, at, count);
                });
            };
            new.record.by.lanes = map;
        }
        self.shared_places(new, effect, places, lanes);
    }

    pub(super) fn shared_rows(
        &mut self,
        access: Access,
        effect: Effect,
        places: &Scattered,
        rows: u32,
    ) {
        let new = self.record(access, effect, 0, places.bytes);
        self.shared_places(new, effect, places, rows);
    }

    #[inline]
    fn shared_places(&mut self, new: New, effect: Effect, places: &Scattered, lanes: u32) {
        let Scattered { lowest: at, bytes: count, .. } = *places;
        let (space, cover) = (Space::Shared(at.block), places.cover(lanes));
        // A write that comes to a granule twice is judged against itself.
        let cells = cover.bytes.filter(|_| cover.is_disjoint || !effect.writes());
        let even = cells.map(|cells| Even { cells, is_piecemeal: count < GRANULE });
        self.sift(new, at.block, &cover.chunks, even, |races, left| {
            let is_all = left[..] == cover.chunks[..];
            // Neighbouring lanes mostly share a granule. Silent writes find their twins one by one.
            let mut merged = SmallVec::<[(u64, u16); 2 * LANES]>::new();
            let cells = u16::MAX >> GRANULE.saturating_sub(count);
            for offset in places.offsets(lanes).map(|offset| offset as usize) {
                let mask = cells << (offset % GRANULE);
                let granules = (offset as u64 / GRANULE as u64..).take(count.div_ceil(GRANULE));
                for granule in granules.filter(|&granule| is_all || has(left, granule)) {
                    match merged.last_mut() {
                        Some(last) if last.0 == granule && effect != Effect::SilentWrite => {
                            last.1 |= mask
                        }
                        _ => merged.push((granule, mask)),
                    }
                }
            }
            races.check(new, space, Granules(merged.iter().copied()), place(at));
        });
        if effect.writes() && !self.words.is_empty() {
            for start in places.offsets(lanes).map(u64::from) {
                self.note_words(&new.record, lanes, space, start..start + count as u64);
            }
        }
    }

    pub(super) fn shared_chunks(
        &mut self,
        access: Access,
        effect: Effect,
        at: SharedPointer,
        footprint: &Footprint,
    ) {
        let (new, space) = (self.record(access, effect, 0, 0), Space::Shared(at.block));
        self.note_lifetime(&new.record, at);
        self.sift(new, at.block, footprint.pages(), Some(AT_ONCE), |races, left| {
            let parts = left.iter().map(|&(page, chunks)| (page as u64, chunks, u16::MAX));
            races.check(new, space, Pages(parts), place(at));
        });
        if effect.writes() && !self.words.is_empty() {
            for start in footprint.chunks().iter().map(|&chunk| u64::from(chunk)) {
                self.note_words(&new.record, new.lanes, space, start..start + GRANULE as u64);
            }
        }
    }

    /// Has `check` judge those of the `touched` granules that need the shadow, if any do.
    #[inline(always)]
    fn sift(
        &mut self,
        new: New,
        block: usize,
        touched: &[(usize, u64)],
        even: Option<Even>,
        check: impl FnOnce(&mut Self, &Chunks),
    ) {
        let is_kept = |even: &Even| even.cells == WHOLE || !new.record.writes();
        let even = even.filter(|even| is_kept(even) && is_plain(&new.record.by));
        let left = match even {
            Some(even) => self.update_coarse(new, block, touched, even),
            None => touched.into(),
        };
        if left.is_empty() {
            return;
        }
        let first = Space::Shared(block).first_granule() / PAGE as u64;
        for &(page, granules) in &left {
            self.coarse[block].refine(&mut self.shadow, first, page, granules);
        }
        check(self, &left);
        for &(page, granules) in left.iter().filter(|_| even.is_some() && new.record.writes()) {
            self.coarse[block].coarsen(&mut self.shadow, first, page, granules);
        }
    }

    /// Returns the granules that are left.
    fn update_coarse(
        &mut self,
        new: New,
        block: usize,
        touched: &[(usize, u64)],
        even: Even,
    ) -> Chunks {
        let mut left = Chunks::new();
        self.with_judge(new, Space::Shared(block), |judge, _, coarse| {
            for &(page, granules) in touched {
                match coarse[block].update(judge, page, granules, even) {
                    0 => {}
                    granules => left.push((page, granules)),
                }
            }
        });
        left
    }
}
