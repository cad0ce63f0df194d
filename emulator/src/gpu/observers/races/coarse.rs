//! A shortcut for tiles in shared memory: plain accesses to whole granules that are in order.
//!
//! A page lists its records once, each with a bit for every granule that has it, so an access costs
//! the same however it cuts across earlier ones. Anything else moves its granules to the [`Shadow`],
//! which is the reference, until a write makes their history simple again.

use super::judge::Judge;
use super::record::{Author, Manner, Record};
use super::timelines::Own;
use crate::check::shadow::{GRANULE, PAGE, Shadow};
use crate::gpu::machine::Route;

/// A page with more records than this is slower to search than the shadow.
const MAX_RECORDS: usize = 48;
/// All the cells of a granule.
const WHOLE: u16 = u16::MAX;

#[derive(Default)]
struct Page {
    /// Oldest first, each with its granules.
    records: Vec<(u64, Record)>,
    /// The granules whose history is in the shadow instead.
    detailed: u64,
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

/// Whether an access to whole granules can be kept here.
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
        self.pages.len() * (size_of::<Page>() + 8 * size_of::<(u64, Record)>())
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
    pub fn update(&mut self, judge: &mut Judge, number: usize, granules: u64) -> u64 {
        let max_records = self.max_records;
        let Page { records, detailed } = self.page(number);
        let own = granules & !*detailed;
        judge.start = (number * PAGE * GRANULE) as u64;
        let is_done = own != 0
            && records.len() < max_records
            && match judge.new.writes() {
                true => judge.write_coarsely(records, own),
                false => judge.read_coarsely(records, own),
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
        let Page { records, detailed } = self.page(number);
        if granules & !*detailed != 0 {
            *detailed |= granules;
            for (held, record) in records.iter().filter(|it| it.0 & granules != 0) {
                shadow.append(*record, first + number as u64, held & granules);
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
        let Page { records, detailed } = self.page(number);
        shadow.take_if(first + number as u64, granules & *detailed, |history, granules| {
            let &[(record, WHOLE)] = history else { return false };
            let is_taken = is_plain(&record.by) && 2 * records.len() < max_records;
            if is_taken {
                *detailed &= !granules;
                records.push((granules, record));
            }
            is_taken
        });
    }
}

#[inline]
fn remove(records: &mut Vec<(u64, Record)>, granules: u64) {
    records.retain_mut(|(held, _)| {
        *held &= !granules;
        *held != 0
    });
}

/// Each of these does what [`Judge::advance`] would, or else changes no record and returns false.
impl Judge<'_> {
    #[inline]
    fn write_coarsely(&mut self, records: &mut Vec<(u64, Record)>, granules: u64) -> bool {
        let new = &self.new;
        let is_repeated = |(held, old): &(u64, Record)| {
            held & granules != 0
                && old.by.site == new.by.site
                && (old.end == new.end || (new.by.is_silent && self.is_twin(old)))
        };
        if records.iter().any(is_repeated) {
            return false;
        }
        let (at_barrier, common) = (self.warp.last_barrier().0, &self.warp.common().clock);
        let (mut used, mut since_barrier, mut unknown) = (0, 0, 0);
        for (held, old) in records.iter().filter(|it| it.0 & granules != 0) {
            if !self.accepts(old, held & granules) {
                return false;
            }
            used |= held;
            since_barrier |= if old.end.happens_before(at_barrier) { 0 } else { *held };
            unknown |= if old.end.happens_before(common) { 0 } else { *held };
        }
        if used != 0 {
            remove(records, granules);
        }
        let mut left = granules;
        while left != 0 {
            let first = left & left.wrapping_neg();
            let alike = |set: u64| if set & first != 0 { set } else { !set };
            let part = left & alike(used) & alike(since_barrier) & alike(unknown);
            let [is_first, by_barrier, by_warp] =
                [used, since_barrier, unknown].map(|set| set & first == 0);
            let lead = self.lead_after(is_first, by_barrier, by_warp);
            let by = Author { is_silent: false, lead, ..self.new.by };
            add(records, part, Record { by, ..self.new });
            left &= !part;
        }
        true
    }

    #[inline]
    fn read_coarsely(&mut self, records: &mut Vec<(u64, Record)>, granules: u64) -> bool {
        // A bit for each record that the new one stands for.
        let (mut needless, mut of_other_lanes) = (0u64, 0);
        for (index, (held, old)) in records.iter().enumerate() {
            let both = held & granules;
            if both == 0 {
                continue;
            } else if old.writes() {
                if !self.accepts(old, both) {
                    return false;
                }
            } else if old.end.timeline != self.new.end.timeline {
                continue;
            } else if self.stands_for(old) {
                needless |= 1 << index;
            } else if of_other_lanes & both == 0 {
                of_other_lanes |= both;
            } else {
                return false;
            }
        }
        while let Some(index) = needless.checked_ilog2() {
            needless ^= 1 << index;
            records[index as usize].0 &= !granules;
            if records[index as usize].0 == 0 {
                records.remove(index as usize);
            }
        }
        add(records, granules, self.new);
        true
    }

    /// Whether nothing is wrong between `old` and the new access, at any of some granules.
    #[inline(always)]
    fn accepts(&mut self, old: &Record, granules: u64) -> bool {
        let (clock, warp) = (&self.warp.common().clock, old.by.warp());
        let is_fenced = || match old.by.route {
            Route::ThreadCopy => Own::CopiedFenced.at(warp, old.end.time).happens_before(clock),
            _ => Own::SharedFenced.at(warp, old.by.issued).happens_before(clock),
        };
        let needs_fence =
            old.by.route.is_in_generic_proxy() && !self.new.by.route.is_in_generic_proxy();
        (old.end.happens_before(clock) && (!needs_fence || is_fenced()))
            || self.accepts_by_the_rules(old, granules)
    }

    #[inline(never)]
    fn accepts_by_the_rules(&mut self, old: &Record, granules: u64) -> bool {
        let page = self.start;
        self.start += u64::from(granules.trailing_zeros()) * GRANULE as u64;
        self.is_general = true;
        let is_fine = self.hazard(old, WHOLE).is_none();
        self.question_overwrite(old, WHOLE);
        self.start = page;
        is_fine && self.is_general
    }
}

/// Makes `new` the latest record of some granules.
#[inline(always)]
fn add(records: &mut Vec<(u64, Record)>, granules: u64, new: Record) {
    match records.last_mut() {
        Some((held, last)) if last.end == new.end && *last == new => *held |= granules,
        _ => records.push((granules, new)),
    }
}
