//! Shadow memory: for each granule of 16 cells, the accesses that a later one could race with.
//!
//! Granules with the same history share one copy of it, and an access works out what becomes of a
//! history once for all the granules that have it. A tile therefore costs little more than a word.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) const GRANULE: usize = 16;
const PAGE: usize = 64;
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
            access: None,
            transitions: Vec::new(),
        }
    }
}

impl<R: Copy + PartialEq> Shadow<R> {
    /// Applies `access` to the masked cells of some granules. `advance` gets a granule, its mask and
    /// its history to change, and is not asked again about the same history, mask and access.
    #[inline]
    pub fn update(
        &mut self,
        access: R,
        granules: impl IntoIterator<Item = (u64, u16)>,
        mut advance: impl FnMut(u64, u16, &mut History<R>),
    ) {
        if self.access != Some(access) {
            self.access = Some(access);
            self.forget_transitions();
        }
        for (granule, mask) in granules {
            let (page, place) = (self.page(granule / PAGE as u64), granule as usize % PAGE);
            let old = self.pages[page][place];
            let new = match self.transitions.iter().rfind(|known| (known.0, known.1) == (old, mask))
            {
                Some(known) => known.2,
                None => {
                    let mut history = self.histories[old as usize].history.clone();
                    advance(granule, mask, &mut history);
                    self.remember(old, mask, history)
                }
            };
            self.pages[page][place] = new;
            self.histories[new as usize].users += 1;
            self.release(old);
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
    fn remember(&mut self, old: u32, mask: u16, history: History<R>) -> u32 {
        if self.transitions.len() == REMEMBERED {
            self.forget_transitions();
        }
        let equal = self
            .transitions
            .iter()
            .map(|known| known.2)
            .find(|&new| self.histories[new as usize].history == history);
        let new = equal.unwrap_or_else(|| {
            let shared = Shared { history, users: 0 };
            let Some(index) = self.free.pop() else {
                self.histories.push(shared);
                return self.histories.len() as u32 - 1;
            };
            self.histories[index as usize] = shared;
            index
        });
        self.histories[old as usize].users += u32::from(old != 0);
        self.histories[new as usize].users += 1;
        self.transitions.push((old, mask, new));
        new
    }

    fn forget_transitions(&mut self) {
        while let Some((old, _, new)) = self.transitions.pop() {
            self.release(old);
            self.release(new);
        }
    }

    #[inline]
    fn release(&mut self, index: u32) {
        if index != 0 {
            let users = &mut self.histories[index as usize].users;
            *users -= 1;
            if *users == 0 {
                self.free.push(index);
            }
        }
    }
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
    fn a_long_loop_takes_no_more_memory() {
        let mut shadow = Shadow::default();
        for value in 0..10_000 {
            write(&mut shadow, value, u64::from(value % 7) * 5, 300);
        }
        assert!(shadow.histories.len() < 32, "{}", shadow.histories.len());
    }
}
