//! Races with DMAs. A core's own accesses are in order, and nothing orders one core after another.

use std::cell::LazyCell;
use std::ops::Range;

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Function, Op};

use super::runs::{Run, for_each_run};
use super::semaphores::Flight;
use super::{Checker, Stamp, element};
use crate::tpu::view::View;
use crate::{AccessKind, Fault, Kind};

/// A DMA's read or write of some memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Touch {
    stamp: Stamp,
    flight: Flight,
    kind: AccessKind,
    by_pipeline: bool,
}

pub(super) type Touches = SmallVec<[Touch; 1]>;

/// Which DMAs on an allocation a later access could race with. The others are not remembered.
#[derive(Clone, Copy, Default)]
pub(super) enum Watched {
    Nothing,
    /// A core's own buffer, which the body never sees while the pipeline moves it.
    #[default]
    BodyDmas,
    AllDmas,
}

/// Whether some DMA of `function` writes to a view of this parameter.
pub(super) fn is_dma_target(function: &Function, parameter: usize) -> bool {
    let mut is_view = vec![false; function.references];
    is_view[parameter] = true;
    function.code.iter().any(|instruction| {
        if let Op::View { result, source, .. } = instruction.op {
            is_view[result.0] = is_view[source.0];
        }
        matches!(instruction.op, Op::DmaStart { target, .. } if is_view[target.0])
    })
}

/// A DMA that is about to start. Its views are within their bounds, and have no padding.
pub(in crate::tpu) struct Transfer<'v> {
    pub site: SiteId,
    pub by_pipeline: bool,
    pub source: &'v View,
    pub target: &'v View,
    pub semaphore: &'v View,
    /// What it adds to the semaphore.
    pub bytes: i64,
}

fn dma_action(kind: AccessKind, by_pipeline: bool) -> String {
    let starter = if by_pipeline { "has the pipeline start" } else { "starts" };
    format!("{starter} a DMA that {kind}s it")
}

impl Checker<'_> {
    /// `changes` says for each lane whether the DMA will alter what its target holds.
    pub fn start_dma(&mut self, transfer: &Transfer, changes: impl FnOnce() -> Vec<bool>) {
        let &Transfer { site, by_pipeline, source, target, semaphore, bytes } = transfer;
        if bytes == 0 {
            return;
        }
        let changes = LazyCell::new(changes);
        let sides = [(AccessKind::Read, source), (AccessKind::Write, target)];
        for (kind, view) in sides {
            // Write-backs of equal bytes may land in any order.
            let is_harmless = |old: &Touch, lanes: Range<usize>| {
                (by_pipeline && old.by_pipeline)
                    && (kind, old.kind) == (AccessKind::Write, AccessKind::Write)
                    && !changes[lanes].contains(&true)
            };
            if let Some((bit, old)) = self.conflict(kind, view, None, is_harmless) {
                self.report_race(site, &dma_action(kind, by_pipeline), view, bit, old);
            }
        }
        let watched = sides.map(|side| match self.records[side.1.allocation.0].watched {
            Watched::Nothing => None,
            Watched::BodyDmas if by_pipeline => None,
            _ => Some(side),
        });
        if !by_pipeline || watched.iter().any(Option::is_some) {
            let (stamp, flight) = (self.now(site), self.take_off(site, semaphore, bytes));
            for (kind, view) in watched.into_iter().flatten() {
                self.remember(view, Touch { stamp, flight, kind, by_pipeline });
            }
        }
        self.copy_marks(transfer);
    }

    /// A load or a store by the core itself.
    pub(super) fn check_race(
        &mut self,
        site: SiteId,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
    ) {
        if let Some((bit, old)) = self.conflict(kind, view, mask, |_, _| false) {
            self.report_race(site, &format!("{kind}s it"), view, bit, old);
        }
    }

    /// A buffer's scope ends, perhaps under a DMA.
    pub(super) fn abandon_dmas(&mut self, site: SiteId, view: &View) {
        let Some((bit, old)) = self.conflict(AccessKind::Write, view, None, |_, _| false) else {
            return;
        };
        let at = self.party(self.now(site), "frees it");
        let other = self.party(old.stamp, &dma_action(old.kind, old.by_pipeline));
        let race = Box::new((self.race(view, bit, old), at, other));
        if let Some(flight) = self.semaphores.unfinished.get_mut(&old.flight) {
            flight.abandoned = Some(race);
        }
    }

    /// The first bit of `view` at which an access of `kind` races, and with what.
    fn conflict(
        &self,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
        is_harmless: impl Fn(&Touch, Range<usize>) -> bool,
    ) -> Option<(u64, Touch)> {
        let touches = &self.records[view.allocation.0].touches;
        if touches.uniform().is_some_and(Touches::is_empty) {
            return None;
        }
        let races = |old: &Touch| {
            (kind == AccessKind::Write || old.kind == AccessKind::Write)
                && (old.stamp.core != self.core
                    || self.semaphores.unfinished.contains_key(&old.flight))
        };
        let mut first: Option<(u64, Touch)> = None;
        for_each_run(view, mask, |run: &Run| {
            touches.for_each(&run.bits, |bits, touches| {
                if first.is_none_or(|first| bits.start < first.0)
                    && let Some(old) =
                        touches.iter().find(|old| races(old) && !is_harmless(old, run.lanes(&bits)))
                {
                    first = Some((bits.start, *old));
                }
            });
        });
        first
    }

    fn remember(&mut self, view: &View, new: Touch) {
        // A later core races with finished DMAs too, so a write is kept until the next.
        let still_matters = |old: &&Touch| {
            old.stamp.core != new.stamp.core
                || (old.kind, new.kind) == (AccessKind::Write, AccessKind::Read)
                || (old.flight != new.flight
                    && self.semaphores.unfinished.contains_key(&old.flight))
        };
        let touches = &mut self.records[view.allocation.0].touches;
        for_each_run(view, None, |run| {
            touches.update(&run.bits, |old| {
                old.iter().filter(still_matters).copied().chain([new]).collect()
            });
        });
    }

    fn report_race(&mut self, site: SiteId, action: &str, view: &View, bit: u64, old: Touch) {
        let other = self.party(old.stamp, &dma_action(old.kind, old.by_pipeline));
        self.error(self.race(view, bit, old), self.party(self.now(site), action), Some(other));
    }

    fn race(&self, view: &View, bit: u64, old: Touch) -> Fault {
        let record = &self.records[view.allocation.0];
        let index = record.index(bit);
        let (place, kind) = (element(&record.name, &index), old.kind);
        let fault = |message| Fault::new(Kind::Race, message).in_buffer(&record.name, Some(index));
        if old.stamp.core != self.core {
            return fault(format!("two cores use {place}, and one of them writes it"))
                .with_note("the cores share a parallel grid axis, and nothing orders their steps")
                .with_help(
                    "give each index of a parallel axis its own part of the array, or mark the \
                     axis \"arbitrary\" in `dimension_semantics`",
                );
        }
        let fault = fault(format!("{place} is used while a DMA may still {kind} it"));
        if old.by_pipeline {
            fault.with_note("the pipeline fetches a step ahead, and writes back a step behind").with_help(
                "keep neighbouring grid steps from touching the same part of this array, or drop \
                 its entry in `input_output_aliases`",
            )
        } else if self.semaphores.unfinished.get(&old.flight).is_some_and(|f| f.outlived_a_wait) {
            fault
                .with_note(
                    "another DMA on the same semaphore could have satisfied the wait between",
                )
                .with_help(
                    "give each copy a semaphore of its own, or `wait()` for all of them first",
                )
        } else {
            fault.with_help("call the copy's `wait()` first")
        }
    }
}
