//! Whether accesses that are no race, and yet are not ordered, leave the same bytes in any order.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp};
use tilesim_isa::gpu::memory::MemoryOp;

use super::judge::Judge;
use super::lanes::{ALL, LaneMap};
use super::proof::Doubt;
use super::record::{Operation, Record};
use super::timelines::Own;
use crate::check::shadow::History;
use crate::gpu::machine::{Route, members};

/// What the order of a strong access among those to its word can decide.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A load or an atomic whose result is used, and a load whose result is not.
    Used,
    Ignored,
    /// From here on, nobody uses a result.
    Replaces,
    FloatSum,
    Bulk,
    /// Each of these commutes exactly with its like.
    Add,
    And,
    Or,
    Xor,
    MinSigned,
    MaxSigned,
    MinUnsigned,
    MaxUnsigned,
    /// The tries of a poll: one that has no effect, and the last, which may change the word or not.
    Failed,
    Seen,
    Taken,
}

impl Role {
    pub fn of(op: &MemoryOp, is_used: bool) -> Role {
        match *op {
            _ if is_used => Role::Used,
            MemoryOp::Load { .. } => Role::Ignored,
            MemoryOp::Atomic { update: AluOp::Float(FloatOp::Add | FloatOp::Sub, _), .. } => {
                Role::FloatSum
            }
            MemoryOp::Atomic { update: AluOp::Int(op, _), .. } => match op {
                IntOp::Add => Role::Add,
                IntOp::And => Role::And,
                IntOp::Or => Role::Or,
                IntOp::Xor => Role::Xor,
                IntOp::MinSigned => Role::MinSigned,
                IntOp::MaxSigned => Role::MaxSigned,
                IntOp::MinUnsigned => Role::MinUnsigned,
                IntOp::MaxUnsigned => Role::MaxUnsigned,
                _ => Role::Replaces,
            },
            _ => Role::Replaces,
        }
    }

    pub fn commutes(self) -> bool {
        use Role::*;
        matches!(self, Add | And | Or | Xor | MinSigned | MaxSigned | MinUnsigned | MaxUnsigned)
    }
}

/// What a twin of a weak write must know, to be ordered after all that the write has replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lead(u8);

impl Lead {
    pub const NOTHING: Lead = Lead(0);
    // In between: the arrival of the writer's warp at a barrier, so many of its epochs earlier.
    /// What all the lanes of the writer's warp knew.
    const WARP: Lead = Lead(254);
    pub const UNKNOWN: Lead = Lead(255);
}

impl Judge<'_> {
    /// For an earlier access that conflicts with the new one, and is no race with it.
    #[inline]
    pub(super) fn question(&mut self, history: &History<Record>, index: usize, cells: u16) {
        let (old, new) = (&history[index].0, self.new);
        let (Some(first), Some(second)) = (old.by.manner.strong(), new.by.manner.strong()) else {
            if old.by.is_partial {
                self.doubts.add(Doubt::Forgotten, new.by.site, old.by.site);
            }
            return;
        };
        // A try that changes nothing still releases, to whoever happens to read the word next.
        if matches!(first.role, Role::Failed | Role::Seen)
            && old.writes()
            && self.rules.has_releasing_poll
            && second.operation.observes()
            && self.unordered(old, old.end, cells) != 0
        {
            self.causality.lucky.get_or_insert(new.by.site);
        }
        // A poll is held against the values that its word has had, in `proof_polls`.
        let is_polled = old.by.route == Route::Generic;
        let (doubt, is_of_old) = match (first.role, second.role) {
            (Role::Failed | Role::Ignored, _) => return,
            (_, Role::Failed | Role::Seen) if is_polled => return,
            (Role::Seen, _) if !new.writes() => return,
            (role, Role::Taken) if is_polled && old.writes() && role != Role::Seen => return,
            (role, other) if other == Role::Ignored || (role == other && role.commutes()) => {
                if second.operation.observes() {
                    self.causality.lucky.get_or_insert(new.by.site);
                }
                return;
            }
            (Role::Seen, _) => (Doubt::SeveralValues, true),
            (_, Role::Failed | Role::Seen | Role::Taken) => (Doubt::SeveralValues, false),
            (_, Role::Used) if second.operation == Operation::Atom => (Doubt::UsedResult, false),
            (Role::Used | Role::Taken, _) if old.writes() => (Doubt::UsedResult, true),
            (_, Role::Used) => (Doubt::UnorderedRead, false),
            (Role::Used | Role::Taken, _) => (Doubt::UnorderedRead, true),
            (Role::FloatSum, Role::FloatSum) => (Doubt::FloatSum, false),
            (Role::Bulk, Role::Bulk) => (Doubt::BulkReduction, false),
            _ => (Doubt::UnorderedWrites, false),
        };
        let [at, other] =
            if is_of_old { [old.by.site, new.by.site] } else { [new.by.site, old.by.site] };
        if self.doubts.has(doubt, at) {
            return;
        }
        let unordered = self.unordered(old, old.end, cells);
        if unordered != 0 && unordered & !self.excused(history, index, unordered) != 0 {
            self.doubts.add(doubt, at, other);
        } else if old.by.is_partial {
            self.doubts.add(Doubt::Forgotten, new.by.site, old.by.site);
        }
    }

    /// It is no race for lanes to replicate one store after another, but a slow one may then undo the
    /// second with the first.
    #[inline]
    pub(super) fn question_overwrite(&mut self, old: &Record, cells: u16) {
        if !(old.writes() && self.new.writes())
            || matches!(old.by.lanes, LaneMap::Warp | LaneMap::Run { .. })
        {
            return;
        }
        let earlier = self.earlier(old, old.end);
        let known = self.warp.lanes_before(self.lanes, earlier, ALL, self.causality);
        if known == ALL {
            return;
        }
        self.is_general = false;
        let writers = self.patterns.lanes(old.by.lanes, self.start);
        if members(cells.into())
            .any(|cell| !writers[cell].is_power_of_two() && writers[cell] & !known != 0)
        {
            self.doubts.add(Doubt::Twin, old.by.site, old.by.site);
        }
    }

    /// For a weak write that replaces the history of the cells of `mask`.
    #[inline]
    pub(super) fn lead(&self, history: &History<Record>, mask: u16) -> Lead {
        let replaced = history.iter().filter(|(_, cells)| cells & mask != 0).map(|(old, _)| old);
        let (at_barrier, common) = (self.warp.last_barrier().0, &self.warp.common().clock);
        // Lanes that replicate a store come to one granule several times.
        let mut only = replaced.clone();
        if let (Some(old), None) = (only.next(), only.next())
            && (old.by.cluster, old.end, old.by.site, old.kind)
                == (self.new.by.cluster, self.new.end, self.new.by.site, self.new.kind)
            && history.iter().any(|(other, cells)| other == old && cells & mask == mask)
        {
            return old.by.lead;
        }
        let (mut is_first, mut by_barrier, mut by_warp) = (true, true, true);
        for old in replaced {
            let is_own = old.by.cluster == self.new.by.cluster;
            is_first = false;
            by_barrier &= is_own && old.end.happens_before(at_barrier);
            by_warp &= is_own && old.end.happens_before(common);
        }
        self.lead_after(is_first, by_barrier, by_warp)
    }

    /// For one that replaces nothing, or only what its warp's last barrier or all its lanes knew of.
    #[inline]
    pub(super) fn lead_after(&self, is_first: bool, by_barrier: bool, by_warp: bool) -> Lead {
        match u8::try_from(self.new.by.issued - self.warp.last_barrier().1) {
            _ if is_first => Lead::NOTHING,
            Ok(epochs @ 1..254) if by_barrier => Lead(epochs),
            _ if by_warp => Lead::WARP,
            _ => Lead::UNKNOWN,
        }
    }

    /// For a write that has a twin, and so is not judged. Returns its own lead.
    pub(super) fn question_twin(&mut self, history: &History<Record>, mask: u16) -> Lead {
        let (new, mut sure, mut lead) = (self.new.by, 0, self.lead(history, mask));
        for (old, cells) in history.iter().filter(|(_, cells)| cells & mask != 0) {
            let by = old.by;
            if by.manner.strong().is_some() && old.writes() {
                sure = 0;
                break;
            }
            if !self.is_twin(old) {
                continue;
            }
            let is_own = (by.cluster, by.warp, by.issued) == (new.cluster, new.warp, new.issued);
            let arrival = Own::Issued.at(by.warp(), by.issued.saturating_sub(by.lead.0.into()));
            let is_sure = match by.lead {
                Lead::NOTHING => true,
                _ if is_own && by.lanes == LaneMap::Warp && by.is_immediate() => true,
                Lead::UNKNOWN => false,
                _ if is_own => true,
                Lead::WARP => false,
                _ => by.cluster == new.cluster && arrival.happens_before(&self.warp.common().clock),
            };
            // A twin that is ordered after this one is so after all before it.
            let is_after =
                !is_sure && !by.is_partial && self.unordered(old, old.end, cells & mask) == 0;
            sure |= if is_sure || is_after { *cells } else { 0 };
            if cells & mask == mask && (is_own || by.lead == Lead::NOTHING) {
                lead = by.lead;
            }
        }
        if mask & !sure != 0 {
            self.doubts.add(Doubt::Twin, new.site, new.site);
        }
        lead
    }
}
