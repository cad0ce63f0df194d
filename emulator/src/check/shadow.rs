//! Shadow memory: for each granule of 16 cells, the accesses that a later one could race with.
//!
//! Granules with the same history share one copy of it, and an access works out what becomes of a
//! history once for all the granules that have it. A tile therefore costs little more than a word.

use std::ops::Range;

use fearless_simd::{Level, dispatch, mask32x16, prelude::*, u32x16};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) const GRANULE: usize = 16;
/// The granules of a page, which has a bit for each in a `u64`.
pub(crate) const PAGE: usize = 64;
/// A warp's narrowest stores take a granule through this many histories.
const REMEMBERED: usize = 2 * GRANULE;

/// Accesses, each with a mask of the cells for which it still matters.
pub(crate) type History<R> = SmallVec<[(R, u16); 2]>;

struct Shared<R> {
    history: History<R>,
    users: u32,
}

pub(crate) struct Shadow<R> {
    /// Indices into `histories`, of which the first is empty and is never freed.
    pages: Vec<[u32; PAGE]>,
    page_numbers: FxHashMap<u64, usize>,
    last_page: (u64, usize),
    histories: Vec<Shared<R>>,
    free: Vec<u32>,
    /// What the histories that are too long for their place take besides.
    spilled_bytes: usize,
    /// The latest access, and what it has made of a history under a mask.
    access: Option<R>,
    transitions: Vec<(u32, u16, u32)>,
}

impl<R> Default for Shadow<R> {
    fn default() -> Self {
        Shadow {
            pages: Vec::new(),
            page_numbers: FxHashMap::default(),
            last_page: (u64::MAX, 0),
            histories: vec![Shared { history: History::new(), users: 1 }],
            free: Vec::new(),
            spilled_bytes: 0,
            access: None,
            transitions: Vec::new(),
        }
    }
}

impl<R: Copy + PartialEq> Shadow<R> {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let numbers = self.page_numbers.capacity() * size_of::<(u64, usize)>();
        size_of_val(&self.pages[..])
            + numbers
            + size_of_val(&self.histories[..])
            + self.spilled_bytes
    }

    /// Applies `access` to the masked cells of some granules. `advance` gets a granule, its mask and
    /// its history to change. If it returns true, it is not asked again about the same history, mask
    /// and access.
    #[inline]
    pub fn update(
        &mut self,
        access: R,
        granules: impl IntoIterator<Item = (u64, u16)>,
        mut advance: impl FnMut(u64, u16, &mut History<R>) -> bool,
    ) {
        self.begin(access);
        for (granule, mask) in granules {
            let (page, place) = (self.page(granule / PAGE as u64), granule as usize % PAGE);
            let old = self.pages[page][place];
            let new = self.transition(old, mask, |history| advance(granule, mask, history));
            self.pages[page][place] = new;
            self.histories[new as usize].users += 1;
            self.release(old, 1);
        }
    }

    /// As [`Shadow::update`], for an access to one granule. A history that no other granule has is
    /// changed in place, which spares a word that many threads update the copy of a long one.
    #[inline]
    pub fn update_one(
        &mut self,
        access: R,
        (granule, mask): (u64, u16),
        mut advance: impl FnMut(u64, u16, &mut History<R>) -> bool,
    ) {
        self.begin(access);
        let page = self.page(granule / PAGE as u64);
        let index = self.pages[page][granule as usize % PAGE] as usize;
        match &mut self.histories[index] {
            Shared { history, users: 1 } if history.spilled() => {
                self.spilled_bytes -= spilled_bytes(history);
                advance(granule, mask, history);
                self.spilled_bytes += spilled_bytes(history);
            }
            _ => self.update(access, [(granule, mask)], advance),
        }
    }

    /// As [`Shadow::update`], for many granules at once. Each part has the number of a page, a bit
    /// for each of its granules that is accessed, and the mask of their cells.
    pub fn update_pages(
        &mut self,
        access: R,
        parts: impl IntoIterator<Item = (u64, u64, u16)>,
        mut advance: impl FnMut(u64, u16, &mut History<R>) -> bool,
    ) {
        self.begin(access);
        let level = Level::new();
        for (number, mut left, mask) in parts {
            let page = self.page(number);
            while left != 0 {
                let place = left.trailing_zeros() as usize;
                let (old, granule) = (self.pages[page][place], number * PAGE as u64 + place as u64);
                let mut among = left;
                let new = self.transition(old, mask, |history| {
                    let is_general = advance(granule, mask, history);
                    among = if is_general { left } else { 1 << place };
                    is_general
                });
                let replaced = replace(level, &mut self.pages[page], among, old, new);
                left &= !replaced;
                self.histories[new as usize].users += replaced.count_ones();
                self.release(old, replaced.count_ones());
            }
        }
    }

    /// Adds an access to the end of the histories of one part of [`Shadow::update_pages`], unjudged.
    pub fn append(&mut self, access: R, part: (u64, u64, u16)) {
        self.forget_transitions();
        self.update_pages(access, [part], |_, mask, history| {
            history.push((access, mask));
            true
        });
        self.forget_transitions();
    }

    /// Shows `take` each history among some granules of a page, with those that have it, and clears
    /// them if it agrees.
    pub fn take_if(
        &mut self,
        page: u64,
        mut granules: u64,
        mut take: impl FnMut(&[(R, u16)], u64) -> bool,
    ) {
        let (level, page) = (Level::new(), self.page(page));
        while granules != 0 {
            let mut cleared = self.pages[page];
            let old = cleared[granules.trailing_zeros() as usize];
            let alike = replace(level, &mut cleared, granules, old, 0);
            if take(&self.histories[old as usize].history, alike) {
                self.pages[page] = cleared;
                self.release(old, alike.count_ones());
            }
            granules &= !alike;
        }
    }

    #[inline]
    fn begin(&mut self, access: R) {
        if self.access != Some(access) {
            self.access = Some(access);
            self.forget_transitions();
        }
    }

    #[inline(always)]
    fn transition(
        &mut self,
        old: u32,
        mask: u16,
        advance: impl FnOnce(&mut History<R>) -> bool,
    ) -> u32 {
        match self.transitions.iter().rfind(|known| (known.0, known.1) == (old, mask)) {
            Some(known) => known.2,
            None => self.remember(old, mask, advance),
        }
    }

    #[inline]
    fn page(&mut self, number: u64) -> usize {
        if self.last_page.0 != number {
            let pages = &mut self.pages;
            let add = || {
                pages.push([0; PAGE]);
                pages.len() - 1
            };
            self.last_page = (number, *self.page_numbers.entry(number).or_insert_with(add));
        }
        self.last_page.1
    }

    /// A transition is a user of both its histories, so that neither index gets another meaning.
    #[inline(never)]
    fn remember(
        &mut self,
        old: u32,
        mask: u16,
        advance: impl FnOnce(&mut History<R>) -> bool,
    ) -> u32 {
        // A free place is built in, which spares the allocator.
        let spare = self.free.pop().unwrap_or_else(|| {
            self.histories.push(Shared { history: History::new(), users: 0 });
            self.histories.len() as u32 - 1
        });
        let mut history = std::mem::take(&mut self.histories[spare as usize].history);
        self.spilled_bytes -= spilled_bytes(&history);
        history.clear();
        history.extend(self.histories[old as usize].history.iter().copied());
        // No access has an empty mask, so such a transition only lends its result to equal ones.
        let mask = if advance(&mut history) { mask } else { 0 };
        if self.transitions.len() == REMEMBERED {
            self.forget_transitions();
        }
        // Histories of one access differ in their latest records, if at all.
        let is_equal = |&new: &u32| {
            let other = &self.histories[new as usize].history;
            other.len() == history.len() && other.iter().rev().eq(history.iter().rev())
        };
        let equal = self.transitions.iter().map(|known| known.2).find(is_equal);
        self.free.extend(equal.map(|_| spare));
        self.spilled_bytes += spilled_bytes(&history);
        self.histories[spare as usize].history = history;
        let new = equal.unwrap_or(spare);
        self.histories[old as usize].users += u32::from(old != 0);
        self.histories[new as usize].users += 1;
        self.transitions.push((old, mask, new));
        new
    }

    /// Has the next access judged afresh, although it may be the same as the last.
    pub fn forget_transitions(&mut self) {
        while let Some((old, _, new)) = self.transitions.pop() {
            self.release(old, 1);
            self.release(new, 1);
        }
    }

    #[inline]
    fn release(&mut self, index: u32, count: u32) {
        if index != 0 {
            let users = &mut self.histories[index as usize].users;
            *users -= count;
            if *users == 0 {
                self.free.push(index);
            }
        }
    }
}

fn spilled_bytes<R>(history: &History<R>) -> usize {
    usize::from(history.spilled()) * history.capacity() * size_of::<(R, u16)>()
}

/// Replaces `old` in the places that have a bit in `among`. Returns those in which it did.
fn replace(level: Level, page: &mut [u32; PAGE], among: u64, old: u32, new: u32) -> u64 {
    dispatch!(level, simd => {
        let mut replaced = 0;
        for (part, places) in page.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let values = u32x16::load_array_ref(simd, places);
            let found = values.simd_eq(old).to_bitmask() & (among >> (16 * part));
            let chosen = mask32x16::from_bitmask(simd, found);
            chosen.select(u32x16::splat(simd, new), values).store_array(places);
            replaced |= found << (16 * part);
        }
        replaced
    })
}

/// The pages of a range of granules, each with a bit for every granule of the range.
pub(crate) fn pages(granules: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    let (size, Range { start, end }) = (PAGE as u64, granules);
    (start / size..end.div_ceil(size)).map(move |page| {
        let (from, to) = (start.saturating_sub(page * size), (end - page * size).min(size));
        (page, ((1u128 << to) - (1 << from)) as u64)
    })
}

/// The parts of a range of cells for [`Shadow::update_pages`], in order.
#[inline]
pub(crate) fn parts(cells: Range<u64>) -> impl Iterator<Item = (u64, u64, u16)> {
    let (size, Range { start, end }) = (GRANULE as u64, cells);
    let first = start.next_multiple_of(size).min(end);
    let last = (end - end % size).max(first);
    let edge = |from: u64, to: u64| {
        let (granule, mask) = (from / size, ((1 << (to - from)) - 1) << (from % size));
        (from < to).then_some((granule / PAGE as u64, 1 << (granule % PAGE as u64), mask))
    };
    let whole = pages(first / size..last / size).map(|(page, bits)| (page, bits, u16::MAX));
    edge(start, first).into_iter().chain(whole.filter(|part| part.1 != 0)).chain(edge(last, end))
}

/// The granules of a range of cells.
#[inline]
pub(crate) fn granules(start: u64, count: usize) -> impl Iterator<Item = (u64, u16)> {
    let (size, end) = (GRANULE as u64, start + count as u64);
    (start / size..end.div_ceil(size)).map(move |granule| {
        let (from, to) = (start.saturating_sub(granule * size), (end - granule * size).min(size));
        (granule, ((1u32 << to) - (1 << from)) as u16)
    })
}

/// Takes `mask` out of the accesses that are `superseded`, and adds `access` for it.
pub(crate) fn supersede<R: PartialEq>(
    history: &mut History<R>,
    access: R,
    mut mask: u16,
    superseded: impl Fn(&R) -> bool,
) {
    let own = mask;
    history.retain(|(old, cells)| {
        if *old == access {
            mask |= std::mem::take(cells);
        } else if superseded(old) {
            *cells &= !own;
        }
        *cells != 0
    });
    history.push((access, mask));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(
        shadow: &mut Shadow<u32>,
        value: u32,
        start: u64,
        count: usize,
    ) -> Vec<Vec<(u32, u16)>> {
        let mut seen = Vec::new();
        shadow.update(value, granules(start, count), |_, mask, history| {
            seen.push(history.to_vec());
            supersede(history, value, mask, |_| true);
            true
        });
        seen
    }

    #[test]
    fn neighbours_with_one_history_are_looked_at_once() {
        let mut shadow = Shadow::default();
        assert_eq!(write(&mut shadow, 1, 0, 4096).len(), 1);
        write(&mut shadow, 2, 20, 4);
        assert_eq!(
            write(&mut shadow, 3, 0, 4096),
            [vec![(1, 0xffff)], vec![(1, 0xff0f), (2, 0x00f0)]]
        );
    }

    #[test]
    fn pages_at_once_get_the_histories_of_granules_one_by_one() {
        let mut random = crate::random::Random(7);
        let [mut one_by_one, mut at_once] = [(); 2].map(|()| Shadow::default());
        for value in 0..500 {
            let (start, mask) = (random.next() % 200, random.next() as u16 | 1);
            let range = start..start + random.next() % 100;
            let advance = |_, mask, history: &mut History<u32>| {
                supersede(history, value, mask, |old| old % 3 == value % 3);
                value % 5 != 0
            };
            one_by_one.update(value, range.clone().map(|granule| (granule, mask)), advance);
            at_once.update_pages(
                value,
                pages(range).map(|(page, bits)| (page, bits, mask)),
                advance,
            );
        }
        for granule in 0..300 {
            let [expected, found] = [&mut one_by_one, &mut at_once].map(|shadow| {
                let page = shadow.page(granule as u64 / PAGE as u64);
                let Shared { history, users } =
                    &shadow.histories[shadow.pages[page][granule % PAGE] as usize];
                (history.clone(), *users)
            });
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_history_that_is_changed_in_place_is_one_that_was_copied() {
        let mut random = crate::random::Random(11);
        let [mut copied, mut in_place] = [(); 2].map(|()| Shadow::default());
        for _ in 0..2000 {
            let [value, first, count] = [9, 6, 8].map(|end| random.next() % end);
            let (mask, [mut expected, mut found]) = (random.next() as u16 | 1, [None, None]);
            let advance = |history: &mut History<u64>, last: &mut Option<_>| {
                supersede(history, value, mask, |old| old % 7 == value % 7);
                *last = Some(history.clone());
                false
            };
            let cells = (first..first + count.saturating_sub(4).max(1)).map(|it| (it, mask));
            copied.update(value, cells.clone(), |_, _, it| advance(it, &mut expected));
            let note = |_, _, it: &mut _| advance(it, &mut found);
            match count {
                ..=5 => in_place.update_one(value, (first, mask), note),
                _ => in_place.update(value, cells, note),
            }
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_long_loop_takes_no_more_memory() {
        let mut shadow = Shadow::default();
        for value in 0..10_000 {
            write(&mut shadow, value, u64::from(value % 7) * 5, 300);
        }
        assert!(shadow.histories.len() < 32, "{}", shadow.histories.len());
    }
}
