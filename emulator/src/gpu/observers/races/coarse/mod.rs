//! A shortcut for tiles in shared memory: plain accesses that are in order, and treat all their
//! granules alike. Writes must have whole granules.
//!
//! A page lists its records once, each with a bit for every granule that has it, so an access costs
//! the same however it cuts across earlier ones. Anything else moves its granules to the [`Shadow`],
//! which is the reference, until a write makes their history simple again.

use super::Hazard;
use super::judge::Judge;
use super::record::{Author, Manner, Record};
use super::timelines::Own;
use crate::check::shadow::{GRANULE, PAGE, Shadow};
use crate::gpu::machine::Route;

/// A page with more records than this is slower to search than the shadow.
const MAX_RECORDS: usize = 48;
/// All the cells of a granule.
pub const WHOLE: u16 = u16::MAX;

/// An access that treats all its granules alike.
#[derive(Clone, Copy)]
pub struct Even {
    pub cells: u16,
    /// Whether the shadow may be given a granule's cells a few at a time.
    pub is_piecemeal: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    granules: u64,
    cells: u16,
    record: Record,
}

#[derive(Default)]
struct Page {
    /// Oldest first.
    records: Vec<Entry>,
    /// The granules whose history is in the shadow instead.
    detailed: u64,
    /// Whether it has had too many records, and so stays there.
    is_crowded: bool,
}

/// Of one block.
pub struct Coarse {
    pages: Vec<Page>,
    max_records: usize,
}

impl Default for Coarse {
    fn default() -> Self {
        Coarse { pages: Vec::new(), max_records: MAX_RECORDS }
    }
}

/// Whether such a record can be kept here.
#[inline]
pub fn is_plain(by: &Author) -> bool {
    matches!(by.manner, Manner::Weak | Manner::Mma { .. })
        && by.route != Route::TensorMap
        && !(by.is_replicated || by.is_partial || by.has_more_lanes)
}

impl Coarse {
    /// One that leaves everything to the shadow.
    #[cfg(test)]
    pub fn unused() -> Coarse {
        Coarse { pages: Vec::new(), max_records: 0 }
    }

    pub fn bytes(&self) -> usize {
        // Counting them would take longer than an access.
        self.pages.len() * (size_of::<Page>() + 8 * size_of::<Entry>())
    }

    #[inline]
    fn page(&mut self, number: usize) -> &mut Page {
        if self.pages.len() <= number {
            self.pages.resize_with(number + 1, Page::default);
        }
        &mut self.pages[number]
    }

    /// Judges and remembers a plain access to some granules of a page. Returns those that it has left
    /// to the shadow.
    #[inline]
    pub fn update(&mut self, judge: &mut Judge, number: usize, granules: u64, how: Even) -> u64 {
        let max_records = self.max_records;
        let Page { records, detailed, .. } = self.page(number);
        let own = granules & !*detailed;
        judge.start = (number * PAGE * GRANULE) as u64;
        let is_done = own != 0
            && records.len() < max_records
            && match judge.new.writes() {
                true => judge.write_coarsely(records, own, how.is_piecemeal),
                false => judge.read_coarsely(records, own, how.cells),
            };
        if is_done { granules & !own } else { granules }
    }

    /// Moves some granules of a page to the shadow, in which the block's pages start at `first`.
    #[inline]
    pub fn refine(
        &mut self,
        shadow: &mut Shadow<Record>,
        first: u64,
        number: usize,
        granules: u64,
    ) {
        let max_records = self.max_records;
        let Page { records, detailed, is_crowded } = self.page(number);
        *is_crowded |= records.len() >= max_records;
        let granules = if *is_crowded { u64::MAX } else { granules };
        if granules & !*detailed != 0 {
            *detailed |= granules;
            for old in records.iter().filter(|old| old.granules & granules != 0) {
                shadow.append(
                    old.record,
                    (first + number as u64, old.granules & granules, old.cells),
                );
            }
            remove(records, granules);
        }
    }

    /// Takes back those of some granules of a page that have nothing but one plain record.
    pub fn coarsen(
        &mut self,
        shadow: &mut Shadow<Record>,
        first: u64,
        number: usize,
        granules: u64,
    ) {
        let max_records = self.max_records;
        let Page { records, detailed, is_crowded: false } = self.page(number) else { return };
        shadow.take_if(first + number as u64, granules & *detailed, |history, granules| {
            let &[(record, WHOLE)] = history else { return false };
            let is_taken = is_plain(&record.by) && 2 * records.len() < max_records;
            if is_taken {
                *detailed &= !granules;
                records.push(Entry { granules, cells: WHOLE, record });
            }
            is_taken
        });
    }
}

#[inline]
fn remove(records: &mut Vec<Entry>, granules: u64) {
    records.retain_mut(|old| {
        old.granules &= !granules;
        old.granules != 0
    });
}

/// Makes `record` the latest of some granules.
#[inline(always)]
fn add(records: &mut Vec<Entry>, granules: u64, cells: u16, record: Record) {
    match records.last_mut() {
        Some(last) if last.cells == cells && is_same(&last.record, &record) => {
            last.granules |= granules
        }
        _ => records.push(Entry { granules, cells, record }),
    }
}

/// The epochs mostly tell two records apart.
#[inline(always)]
fn is_same(one: &Record, other: &Record) -> bool {
    one.end == other.end && one.by.lanes == other.by.lanes && one == other
}

/// Each of these does what [`Judge::advance`] would, or else changes no record and returns false.
impl Judge<'_> {
    #[inline]
    fn write_coarsely(
        &mut self,
        records: &mut Vec<Entry>,
        granules: u64,
        is_piecemeal: bool,
    ) -> bool {
        let new = &self.new;
        let is_repeated = |Entry { granules: held, record: old, .. }: &Entry| {
            held & granules != 0
                && old.by.site == new.by.site
                && (old.end == new.end || (new.by.is_silent && self.is_twin(old)))
        };
        if records.iter().any(is_repeated) {
            return false;
        }
        let (at_barrier, common) = (self.warp.last_barrier().0, &self.warp.common().clock);
        // The granules that have a record, one that the barrier did not know, and one that the warp
        // does not: in any cell, and in every cell.
        let (mut anywhere, mut everywhere) = ([0; 3], [0; 3]);
        for old in records.iter().filter(|old| old.granules & granules != 0) {
            let (both, end) = (old.granules & granules, old.record.end);
            if !self.accepts(&old.record, both, old.cells) {
                return false;
            }
            let holds = [true, !end.happens_before(at_barrier), !end.happens_before(common)];
            for (at, holds) in holds.into_iter().enumerate() {
                anywhere[at] |= if holds { both } else { 0 };
                everywhere[at] |= if holds && old.cells == WHOLE { both } else { 0 };
            }
        }
        if is_piecemeal && anywhere != everywhere {
            return false;
        }
        if anywhere[0] != 0 {
            remove(records, granules);
        }
        let mut left = granules;
        while left != 0 {
            let first = left & left.wrapping_neg();
            let alike = |part: u64, set: &u64| part & if set & first != 0 { *set } else { !set };
            let (part, lacks) =
                (anywhere.iter().fold(left, alike), |at: usize| anywhere[at] & first == 0);
            let lead = self.lead_after(lacks(0), lacks(1), lacks(2));
            let by = Author { is_silent: false, lead, ..self.new.by };
            add(records, part, WHOLE, Record { by, ..self.new });
            left &= !part;
        }
        true
    }

    #[inline]
    fn read_coarsely(&mut self, records: &mut Vec<Entry>, granules: u64, cells: u16) -> bool {
        // A bit for each entry that the new one stands for, and for each that it is joined with.
        let (mut needless, mut joined, mut of_other_lanes) = (0u64, 0u64, 0);
        // The granules of those, and their cells with the new ones.
        let mut wider = (0, cells);
        for (index, Entry { granules: held, cells: theirs, record: old }) in
            records.iter().enumerate()
        {
            let both = held & granules;
            if both == 0 {
                continue;
            } else if old.writes() {
                if !self.accepts(old, both, cells) {
                    return false;
                }
            } else if old.end.timeline != self.new.end.timeline {
                continue;
            } else if theirs & !cells != 0 && is_same(old, &self.new) {
                if joined != 0 && wider.1 != theirs | cells {
                    return false;
                }
                (joined, wider) = (joined | 1 << index, (wider.0 | both, theirs | cells));
            } else if theirs & cells == 0 {
                continue;
            } else if self.stands_for(old) {
                needless |= 1 << index;
            } else if of_other_lanes & both == 0 {
                of_other_lanes |= both;
            } else {
                return false;
            }
        }
        let mut left = needless | joined;
        while let Some(index) = left.checked_ilog2().map(|index| index as usize) {
            left ^= 1 << index;
            let old = &mut records[index];
            let kept = if joined >> index & 1 != 0 { 0 } else { old.cells & !cells };
            match (old.granules & !granules, kept) {
                (0, 0) => drop(records.remove(index)),
                (0, _) => old.cells = kept,
                (others, 0) => old.granules = others,
                (others, _) => {
                    let part = Entry { granules: old.granules & granules, cells: kept, ..*old };
                    old.granules = others;
                    records.insert(index + 1, part);
                }
            }
        }
        for (granules, cells) in [wider, (granules & !wider.0, cells)] {
            if granules != 0 {
                add(records, granules, cells, self.new);
            }
        }
        true
    }

    /// Whether there is nothing to report between `old` and the new access, at any of some granules.
    #[inline(always)]
    fn accepts(&mut self, old: &Record, granules: u64, cells: u16) -> bool {
        let (clock, warp) = (&self.warp.common().clock, old.by.warp());
        let is_fenced = || match old.by.route {
            Route::ThreadCopy => Own::CopiedFenced.at(warp, old.end.time).happens_before(clock),
            _ => Own::SharedFenced.at(warp, old.by.issued).happens_before(clock),
        };
        let needs_fence =
            old.by.route.is_in_generic_proxy() && !self.new.by.route.is_in_generic_proxy();
        (old.end.happens_before(clock) && (!needs_fence || is_fenced()))
            || self.accepts_by_the_rules(old, granules, cells)
    }

    #[inline(never)]
    fn accepts_by_the_rules(&mut self, old: &Record, granules: u64, cells: u16) -> bool {
        let page = self.start;
        self.start += u64::from(granules.trailing_zeros()) * GRANULE as u64;
        self.is_general = true;
        let is_fine = self.hazard(old, cells).is_none_or(|it| self.is_reported(it.0, old));
        self.question_overwrite(old, cells);
        self.start = page;
        is_fine && self.is_general
    }

    /// A kernel with a warning in its loop goes on to repeat it. A load is first only a suspect.
    fn is_reported(&self, hazard: Hazard, old: &Record) -> bool {
        self.new.writes()
            && (old.writes() || !self.rules.has_lanes || old.by.route != Route::Generic)
            && self.found.has_key(&(hazard, self.new.by.site, Some(old.by.site)))
    }
}

#[cfg(test)]
mod tests;
