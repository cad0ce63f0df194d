//! Holds a new access against the earlier ones to a granule: the rules of chapter 8.

use tilesim_isa::gpu::semantics::Scope;

use super::causality::Causality;
use super::knowledge::Knowledge;
use super::lanes::{ALL, LaneMap, Patterns};
use super::memory::Space;
use super::proof::{Doubt, Doubts};
use super::proof_words::Role;
use super::record::{Manner, Record, Strong, execution_of};
use super::tensor_memory::Handover;
use super::timelines::{Own, Timeline, Timelines};
use super::warp::{Earlier, Threads};
use super::{Found, Hazard, Rules};
use crate::check::shadow::History;
use crate::check::{Epoch, Waiver};
use crate::gpu::machine::{Route, members};

/// An earlier access that the new one is at odds with.
pub struct Objection {
    pub hazard: Hazard,
    pub old: Record,
    /// The first cell at which it is, in its memory.
    pub cell: u64,
    /// The lanes of the new access and of the old one, at that cell and at all.
    pub first_lanes: [u32; 2],
    pub lanes: [u32; 2],
}

/// What is known when an access is made.
pub struct Judge<'a> {
    pub new: Record,
    /// The lanes that make it.
    pub lanes: u32,
    pub space: Space,
    pub warp: &'a Threads,
    pub rules: &'a Rules<'a>,
    pub timelines: &'a Timelines,
    pub patterns: &'a Patterns,
    pub causality: &'a mut Causality,
    /// What the acquires of this tensor map knew, if the access is a copy's read of one.
    pub map_acquires: &'a [(Epoch, Knowledge)],
    pub handover: Handover<'a>,
    pub doubts: &'a mut Doubts,
    pub found: &'a Found,
    pub objections: &'a mut Vec<Objection>,
    /// The first cell of the granule, and whether its verdict holds for any with the same history.
    pub start: u64,
    pub is_general: bool,
    /// Whether a record that stands for more lanes than it names has been judged lane by lane.
    pub is_unsure: bool,
    /// The lanes of the new access and of an old one among which the two are not ordered.
    pub culprits: [u32; 2],
}

impl Judge<'_> {
    /// As [`Shadow::update`](crate::check::shadow::Shadow::update) asks.
    pub fn advance(&mut self, start: u64, mask: u16, history: &mut History<Record>) -> bool {
        (self.start, self.is_general) = (start, true);
        let has_twin = self.has_twin(history, mask);
        let may_chain = matches!(self.new.by.manner, Manner::Shift | Manner::Refill);
        for (index, (old, cells)) in history.iter().enumerate().filter(|_| !has_twin) {
            let cells = if may_chain { cells & !self.chained(history, index) } else { *cells };
            if cells & mask == 0 || !(old.writes() || self.new.writes()) {
                continue;
            }
            if self.commutes_with(old) {
                continue;
            }
            self.culprits = [ALL; 2];
            if let Some((hazard, cells)) = self.hazard(old, cells & mask) {
                let culprits = self.culprits;
                let cells = cells & !self.excused(history, index, cells);
                let cells = cells & !self.excused_by_allocation(history, hazard, cells);
                self.culprits = culprits;
                self.object(hazard, old, cells);
            }
            self.question(history, index, cells & mask);
            self.question_overwrite(old, cells & mask);
            if old.by.manner == Manner::Mbarrier
                && self.new.writes()
                && self.new.by.manner != Manner::Mbarrier
            {
                self.is_general = false;
                [0x00ff, 0xff00].into_iter().for_each(|half| {
                    self.object(Hazard::OverwrittenMbarrier, old, cells & mask & half)
                });
            }
        }
        self.remember(history, mask, has_twin);
        self.is_general
    }

    /// Whether both are one lane's like integer atomic, with nothing to object to or to doubt.
    #[inline]
    fn commutes_with(&mut self, old: &Record) -> bool {
        let new = &self.new.by;
        let Manner::Strong(Strong { operation, scope, role, .. }) = new.manner else {
            return false;
        };
        let commutes = role.commutes()
            && old.by.manner == new.manner
            && matches!(old.by.lanes, LaneMap::Run { .. })
            && (scope == Scope::System
                || scope == Scope::Device && self.rules.program.device.count == 1
                || scope >= self.distance(old));
        if commutes && operation.observes() {
            self.causality.lucky.get_or_insert(new.site);
        }
        commutes
    }

    #[cold]
    fn object(&mut self, hazard: Hazard, old: &Record, cells: u16) {
        let Some(first) = members(cells.into()).next() else { return };
        let by_cell = [(self.new.by.lanes, self.culprits[0]), (old.by.lanes, self.culprits[1])]
            .map(|(map, culprits)| self.patterns.lanes(map, self.start).map(|it| it & culprits));
        let lanes =
            by_cell.map(|lanes| members(cells.into()).fold(0, |all, cell| all | lanes[cell]));
        // Whether a load matters is decided lane by lane.
        self.is_general &= !self.rules.has_lanes;
        let is_same = |it: &&mut Objection| {
            (it.hazard, it.old.by.site, it.old.by.warp) == (hazard, old.by.site, old.by.warp)
                && hazard != Hazard::OverwrittenMbarrier
        };
        match self.objections.iter_mut().find(is_same) {
            Some(same) => same.lanes = [0, 1].map(|side| same.lanes[side] | lanes[side]),
            None => {
                let (cell, first_lanes) =
                    (self.start + first as u64, by_cell.map(|lanes| lanes[first]));
                self.objections.push(Objection { hazard, old: *old, cell, first_lanes, lanes });
            }
        }
    }

    /// The cells for which something else in the history stands in for the write at `index`.
    #[cold]
    pub(super) fn excused(&mut self, history: &History<Record>, index: usize, at_risk: u16) -> u16 {
        let (old, mut excused, mut by_luck) = (&history[index].0, 0, 0);
        if !old.writes() {
            return 0;
        }
        for (at, (other, cells)) in history.iter().enumerate() {
            let cells = cells & at_risk;
            if cells == 0 || at == index {
                continue;
            }
            if old.by.manner.strong().is_some() {
                // A strong write precedes all that follows a read which has observed it (8.9.6).
                if at > index
                    && other.by.manner.observes()
                    && self.new.by.route.is_in_generic_proxy()
                {
                    let role = other.by.manner.strong().map(|it| it.role);
                    let is_checked = matches!(role, Some(Role::Used | Role::Seen | Role::Taken));
                    *(if is_checked { &mut excused } else { &mut by_luck }) |=
                        cells & !self.unordered(other, other.end, cells);
                }
            } else if !self.new.writes() && other.writes() && other.by.site == old.by.site {
                // A reader may be ordered after any one of some twins.
                excused |= cells & !self.hazard(other, cells).map_or(0, |hazard| hazard.1);
            }
        }
        if by_luck & !excused != 0 {
            self.doubts.add(Doubt::UnorderedWrites, self.new.by.site, old.by.site);
        }
        excused | by_luck
    }

    /// The cells that have held nothing but the address of tensor memory, if those need no fence.
    fn excused_by_allocation(
        &self,
        history: &History<Record>,
        hazard: Hazard,
        at_risk: u16,
    ) -> u16 {
        let allocations = history.iter().filter(|(old, _)| old.by.manner == Manner::Allocation);
        let cells = allocations.fold(0, |all, (_, cells)| all | cells) & at_risk;
        let is_excused = cells != 0
            && (hazard, self.new.writes()) == (Hazard::ProxyFence, true)
            && self.rules.waivers.excuse(Waiver::ProxyFenceAfterAllocation);
        if is_excused { cells } else { 0 }
    }

    /// What is wrong between two accesses of which one writes, and at which cells.
    #[inline]
    pub(super) fn hazard(&mut self, old: &Record, cells: u16) -> Option<(Hazard, u16)> {
        if let Space::Tensor(_) = self.space {
            return self.tmem_hazard(old).map(|hazard| (hazard, cells));
        }
        let (earlier, later) = (&old.by, self.new.by);
        if earlier.is_replicated && !self.new.writes() && earlier.cluster != later.cluster {
            return None;
        }
        let mut cause = None;
        if let (Manner::Strong(first), Manner::Strong(second)) = (earlier.manner, later.manner) {
            cause = self.flaw(old, first, second);
            // A copy that is meant to follow the other access needs the proxy fence all the same.
            if cause.is_none()
                && !(later.is_ordered_copy() && self.unordered(old, old.end, cells) == 0)
            {
                return None;
            }
        }
        let unordered = self.unordered(old, old.end, cells);
        if unordered != 0 && !self.is_finished_read(old) {
            return Some((cause.unwrap_or_else(|| self.cause(old)), unordered));
        }
        if earlier.manner == Manner::NonCoherent || later.manner == Manner::NonCoherent {
            return Some((Hazard::NonCoherent, cells));
        }
        if later.route == Route::TensorMap && earlier.route.is_in_generic_proxy() {
            return (!self.has_acquired_map(old)).then_some((Hazard::MapFence, cells));
        }
        if earlier.route.is_in_generic_proxy() && !later.route.is_in_generic_proxy() {
            let unfenced = self.unfenced(old, cells);
            return (unfenced != 0).then_some((Hazard::ProxyFence, unfenced));
        }
        None
    }

    /// Why two strong accesses must be ordered all the same. None if they are morally strong (8.7).
    fn flaw(&self, old: &Record, first: Strong, second: Strong) -> Option<Hazard> {
        let (earlier, later) = (&old.by, &self.new.by);
        let distance = self.distance(old);
        if first.scope.min(second.scope) < distance {
            return Some(Hazard::NarrowScope);
        }
        if first.element != second.element && first.element.min(second.element) != 0 {
            return Some(Hazard::MixedSize);
        }
        let is_lockstep = first.operation.is_lockstep() && second.operation.is_lockstep();
        let is_one_warp = distance == Scope::Block && earlier.warp == later.warp;
        (is_lockstep && is_one_warp && !(later.is_silent && old.writes()))
            .then_some(Hazard::Lockstep)
    }

    #[inline]
    fn distance(&self, old: &Record) -> Scope {
        self.rules.distance([old.by, self.new.by].map(|by| (by.cluster, by.warp())))
    }

    #[inline]
    pub(super) fn earlier(&self, old: &Record, epoch: Epoch) -> Earlier {
        Earlier {
            cluster: old.by.cluster,
            epoch,
            is_shared: matches!(self.space, Space::Shared(_)),
        }
    }

    /// The cells at which `old`'s lanes are not known to have reached `epoch`.
    #[inline]
    pub(super) fn unordered(&mut self, old: &Record, epoch: Epoch, cells: u16) -> u16 {
        let known = self.warp.lanes_before(self.lanes, self.earlier(old, epoch), 0, self.causality);
        if known == ALL || (known != 0 && old.by.lanes == LaneMap::Warp) {
            return 0;
        }
        if old.by.has_more_lanes {
            self.is_unsure = true;
        }
        let is_own = (old.by.cluster, old.by.warp) == (self.new.by.cluster, self.new.by.warp);
        if is_own && self.warp.knows_own(self.lanes, epoch) {
            // Lanes that replicate one store may replicate the next, or read it back.
            let is_each_alone = old.writes() || matches!(old.by.lanes, LaneMap::Run { .. });
            if old.by.lanes == LaneMap::Warp || (old.by.lanes == self.new.by.lanes && is_each_alone)
            {
                return 0;
            }
        }
        if known == 0 && !self.warp.is_divided() {
            if !is_own {
                return cells;
            }
            // No lane knows more of its warp's units than the others.
            if old.by.lanes == LaneMap::Warp && !self.warp.is_by_lane(epoch) {
                self.culprits = [self.lanes, ALL];
                return cells;
            }
        }
        self.unordered_by_lane(old, epoch, cells)
    }

    fn unordered_by_lane(&mut self, old: &Record, epoch: Epoch, cells: u16) -> u16 {
        // Where lanes are not told apart, every granule has the same ones.
        self.is_general &= !self.rules.has_lanes && old.by.lanes == LaneMap::Warp;
        let [olds, news] =
            [old.by.lanes, self.new.by.lanes].map(|map| self.patterns.lanes(map, self.start));
        let (mut unordered, mut last, mut culprits) = (0, (0, 0, false), [0; 2]);
        for cell in members(cells.into()) {
            let (earlier, later) = (olds[cell], news[cell] & self.lanes);
            if (earlier, later) != (last.0, last.1) {
                // A reader may follow any one of the lanes that have written a place.
                let is_any_enough =
                    (old.writes() && !self.new.writes()) || old.by.lanes == LaneMap::Warp;
                let wanted = if old.by.lanes == LaneMap::Warp { 0 } else { earlier };
                let mut is_ordered = true;
                for lane in members(later) {
                    let of = self.earlier(old, epoch);
                    let missing =
                        earlier & !self.warp.lanes_before(1 << lane, of, wanted, self.causality);
                    if if is_any_enough { missing == earlier } else { missing != 0 } {
                        (is_ordered, culprits) =
                            (false, [culprits[0] | 1 << lane, culprits[1] | missing]);
                    }
                }
                last = (earlier, later, is_ordered);
            }
            unordered |= u16::from(!last.2) << cell;
        }
        self.culprits = if unordered == 0 { [ALL; 2] } else { culprits };
        unordered
    }

    /// An asynchronous read that has been awaited leaves nothing to be made visible.
    fn is_finished_read(&mut self, old: &Record) -> bool {
        !old.writes() && !old.by.is_immediate() && self.has_executed(old.by.cluster, old.end)
    }

    /// Whether all the lanes know so.
    pub(super) fn has_executed(&mut self, cluster: u32, epoch: Epoch) -> bool {
        let mut known = self.warp.known_to_all(self.lanes);
        (cluster == self.new.by.cluster && known.clone().any(|it| it.has_executed(epoch)))
            || known.any(|it| self.causality.has_executed(it, cluster, epoch))
    }

    /// Why an access that is not ordered before the new one is not.
    #[cold]
    fn cause(&mut self, old: &Record) -> Hazard {
        let (earlier, later) = (&old.by, self.new.by);
        let distance = self.distance(old);
        if distance == Scope::Block && earlier.warp == later.warp && earlier.is_immediate() {
            return Hazard::Lanes;
        }
        let of = self.earlier(old, old.end);
        let is_known_to =
            |lane: usize| self.warp.lanes_before(1 << lane, of, 0, self.causality) != 0;
        if self.rules.has_lanes && members(ALL).any(is_known_to) {
            return Hazard::OtherLane;
        }
        if self.has_executed(earlier.cluster, execution_of(old)) {
            return Hazard::Unreleased;
        }
        match distance {
            Scope::System => Hazard::OtherDevice,
            Scope::Device => Hazard::OtherCluster,
            _ if self.is_older_wgmma(old) => Hazard::OlderWgmma,
            _ => Hazard::Unordered,
        }
    }

    fn is_older_wgmma(&mut self, old: &Record) -> bool {
        let committed = self.timelines.get(Timeline::WgmmaCommitted { warp: old.by.warp() });
        old.by.route == Route::Wgmma
            && committed.is_some_and(|it| {
                self.has_executed(old.by.cluster, Epoch { time: old.end.next().time, ..it })
            })
            && self.rules.waivers.excuse(Waiver::OlderWgmma)
    }

    /// The cells at which no proxy fence lies between `old` and the new, asynchronous access.
    fn unfenced(&mut self, old: &Record, cells: u16) -> u16 {
        let (warp, waivers) = (old.by.warp(), &self.rules.waivers);
        let is_shared = matches!(self.space, Space::Shared(_));
        let (shared, global) = match old.by.route {
            Route::ThreadCopy => (Own::CopiedFenced.at(warp, old.end.time), None),
            _ => {
                let global = Own::GlobalFenced.at(warp, old.by.issued);
                (Own::SharedFenced.at(warp, old.by.issued), Some(global).filter(|_| !is_shared))
            }
        };
        let unfenced = self.unordered(old, global.unwrap_or(shared), cells);
        let is_excused = unfenced == 0
            || match (old.writes(), is_shared) {
                (false, true) => waivers.excuse(Waiver::ProxyFenceAfterRead),
                (false, false) => waivers.excuse(Waiver::ProxyFenceAfterGlobalRead),
                (true, true) => {
                    (old.by.route == Route::ThreadCopy
                        && waivers.excuse(Waiver::ProxyFenceAfterCpAsync))
                        || (self.new.writes() && waivers.excuse(Waiver::ProxyFenceBeforeOverwrite))
                }
                (true, false) => {
                    self.unordered(old, shared, unfenced) == 0
                        && waivers.excuse(Waiver::SharedFenceForGlobal)
                }
            };
        if is_excused { 0 } else { unfenced }
    }

    /// Whether `old`, a write to a tensor map, has been released, and then acquired in this block.
    fn has_acquired_map(&mut self, old: &Record) -> bool {
        let (cluster, released) =
            (old.by.cluster, Own::MapReleased.at(old.by.warp(), old.by.issued));
        self.map_acquires.iter().any(|(acquired, known)| {
            let lanes = |it: &Knowledge| it.lanes_before(released);
            self.warp.has_executed(*acquired, self.causality)
                && ((cluster == self.new.by.cluster && lanes(known) != 0)
                    || self.causality.ask(known.node, cluster, lanes, |it| it != 0) != 0)
        })
    }
}
