//! Which earlier accesses to a granule a new one makes needless.

use smallvec::SmallVec;

use super::judge::Judge;
use super::lanes::LaneMap;
use super::proof::Doubt;
use super::record::{Author, Manner, Record};
use crate::check::shadow::{History, supersede};
use crate::gpu::machine::members;

/// Of other clusters' reads of a byte, or their like atomics, the first and the last so many are kept.
/// An access that races only with one between them is missed.
const KEPT: [usize; 2] = [3, 4];

impl Judge<'_> {
    /// Whether the new access is a silent write of what a twin has written: another lane, warp or
    /// block that runs the same line, as for a scalar. Then it does not matter which comes first.
    pub(super) fn has_twin(&self, history: &History<Record>, mask: u16) -> bool {
        let new = &self.new.by;
        let twins = history.iter().filter(|(old, _)| self.is_twin(old));
        new.is_silent
            && new.manner.strong().is_none()
            && twins.fold(0, |all, (_, cells)| all | cells) & mask == mask
    }

    pub(super) fn is_twin(&self, old: &Record) -> bool {
        let (new, by) = (&self.new.by, &old.by);
        // A later round of one warp's loop is no twin of an earlier one.
        let is_other = (by.cluster, by.warp) != (new.cluster, new.warp) || by.is_replicated;
        old.writes() && by.site == new.site && (is_other || by.issued == new.issued)
    }

    pub(super) fn remember(&mut self, history: &mut History<Record>, mask: u16, has_twin: bool) {
        let mut new = Record { by: Author { is_silent: false, ..self.new.by }, ..self.new };
        if new.writes() && new.by.manner.strong().is_none() && !has_twin {
            new.by.lead = self.lead(history, mask);
            return supersede(history, new, mask, |_| true);
        }
        if has_twin {
            new.by.lead = self.question_twin(history, mask);
        }
        let (mut has_other_lanes, mut crowd) = (false, SmallVec::<[usize; 16]>::new());
        for (index, (old, cells)) in history.iter_mut().enumerate() {
            if *cells & mask == 0 || old.kind != new.kind || !is_alike(old.by.manner, new.by.manner)
            {
                continue;
            }
            let is_own = old.by.cluster == new.by.cluster;
            let is_needless = if has_twin && self.is_twin(old) && (!is_own || old.by.is_replicated)
            {
                (new.by.is_replicated, new.by.is_partial) = (true, true);
                true
            } else if !is_own
                || old.end.timeline != new.end.timeline
                || (has_twin && old.by.warp != new.by.warp)
            {
                false
            } else if self.stands_for(old) {
                true
            } else if has_twin
                && *cells & mask == mask
                && let Some(both) = self.merged(old, new.by.lanes, mask)
            {
                new.by.lanes = both;
                true
            } else {
                // With the first of other lanes kept, no lane can take the bytes for its own.
                new.by.has_more_lanes |= has_other_lanes;
                std::mem::replace(&mut has_other_lanes, true)
            };
            if is_needless {
                *cells &= !mask;
                new.by.is_partial |= old.by.is_partial;
                new.by.has_more_lanes |=
                    old.by.has_more_lanes && !old.end.happens_before(&self.warp.common().clock);
            } else if !is_own {
                crowd.push(index);
            }
        }
        if crowd.len() > KEPT[0] + KEPT[1] {
            new.by.is_partial = true;
            if forget(history, &crowd[KEPT[0]..crowd.len() - KEPT[1]], mask, &new) {
                self.doubts.add(Doubt::Forgotten, new.by.site, new.by.site);
            }
        }
        supersede(history, new, mask, |_| false);
    }

    /// Whether all that is ordered after the new access is so after `old`, on the same timeline.
    #[inline]
    pub(super) fn stands_for(&self, old: &Record) -> bool {
        old.by.lanes == LaneMap::Warp
            || old.by.lanes == self.new.by.lanes
            || old.end.happens_before(&self.warp.common().clock)
    }

    /// The lanes of both, if those are the same for all the cells of `mask`.
    fn merged(&mut self, old: &Record, new: LaneMap, mask: u16) -> Option<LaneMap> {
        self.is_general = false;
        let [old, new] = [old.by.lanes, new].map(|map| self.patterns.lanes(map, self.start));
        let mut lanes = members(mask.into()).map(|cell| old[cell] | new[cell]);
        let first = lanes.next()?;
        lanes.all(|other| other == first).then_some(LaneMap::Each(first))
    }
}

fn is_alike(old: Manner, new: Manner) -> bool {
    let is_special = |manner| matches!(manner, Manner::Strong(_) | Manner::NonCoherent);
    old == new || !(is_special(old) || is_special(new))
}

/// A strong write may be ordered only by a read that has observed it, so it goes with that read.
/// Returns whether one has gone that `new` cannot stand for.
fn forget(history: &mut History<Record>, indices: &[usize], mask: u16, new: &Record) -> bool {
    for &index in indices {
        history[index].1 &= !mask;
    }
    let last = indices.iter().rfind(|&&index| history[index].0.by.manner.observes());
    let mut has_lost_one = false;
    for (old, cells) in &mut history[..last.copied().unwrap_or(0)] {
        if *cells & mask != 0 && old.writes() && old.by.manner.strong().is_some() {
            *cells &= !mask;
            has_lost_one |= old.by.manner != new.by.manner;
        }
    }
    has_lost_one
}
