//! Races between a core, the DMAs in flight, and other cores.

use std::cell::LazyCell;
use std::ops::Range;

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Function, Op};

use super::order::{Epoch, Flight};
use super::runs::{Run, for_each_run};
use super::{Checker, Stamp, element};
use crate::clock::Clock;
use crate::tpu::dma::Transfer;
use crate::tpu::view::View;
use crate::{AccessKind, Fault, Kind, Severity};

/// A read or a write of some memory.
#[derive(Clone, PartialEq)]
pub(super) struct Touch {
    stamp: Stamp,
    kind: AccessKind,
    by: Toucher,
}

#[derive(Clone, PartialEq)]
enum Toucher {
    Core(Epoch),
    Dma(Flight),
    Pipeline(Flight),
}

impl Touch {
    fn flight(&self) -> Option<&Flight> {
        match &self.by {
            Toucher::Core(_) => None,
            Toucher::Dma(flight) | Toucher::Pipeline(flight) => Some(flight),
        }
    }

    fn is_known_to(&self, clock: &Clock) -> bool {
        match &self.by {
            Toucher::Core(epoch) => epoch.is_known_to(clock),
            Toucher::Dma(flight) | Toucher::Pipeline(flight) => flight.is_known_to(clock),
        }
    }

    fn action(&self) -> String {
        match self.by {
            Toucher::Core(_) => format!("{}s it", self.kind),
            _ => dma_action(self.kind, matches!(self.by, Toucher::Pipeline(_))),
        }
    }
}

pub(super) type Touches = SmallVec<[Touch; 1]>;

/// Which accesses to an allocation a later one could race with. The others are not remembered.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Watched {
    Nothing,
    /// A core's own buffer, which the body never sees while the pipeline moves it.
    #[default]
    BodyDmas,
    AllDmas,
    /// Other cores write to it, so its own core's loads and stores matter too.
    Everything,
}

/// Whether some DMA of `function` writes to a view of this parameter.
pub(super) fn is_dma_target(function: &Function, parameter: usize) -> bool {
    let mut is_view = vec![false; function.references];
    is_view[parameter] = true;
    function.code.iter().any(|instruction| {
        if let Op::View { result, source, .. } = instruction.op {
            is_view[result.0] = is_view[source.0];
        }
        matches!(&instruction.op, Op::DmaStart(dma) if is_view[dma.target.0])
    })
}

fn dma_action(kind: AccessKind, by_pipeline: bool) -> String {
    let starter = if by_pipeline { "has the pipeline start" } else { "starts" };
    format!("{starter} a DMA that {kind}s it")
}

impl Checker<'_> {
    /// The views are within their bounds, and have no padding. `changes` says for each lane
    /// whether the DMA will alter what its target holds.
    pub fn start_dma(&mut self, transfer: &Transfer, changes: impl FnOnce() -> Vec<bool>) {
        let &Transfer { site, by_pipeline, source, target, amount, .. } = transfer;
        if amount == 0 {
            return;
        }
        self.check_peer_has_started(transfer);
        let changes = LazyCell::new(changes);
        let sides = [(AccessKind::Read, source), (AccessKind::Write, target)];
        for (kind, view) in sides {
            let is_harmless = |old: &Touch, lanes: Range<usize>| match &old.by {
                _ if (kind, old.kind) != (AccessKind::Write, AccessKind::Write) => false,
                // Write-backs of equal bytes may land in any order.
                Toucher::Pipeline(_) => by_pipeline && !changes[lanes].contains(&true),
                Toucher::Dma(flight) => self.queues_behind(transfer, flight),
                Toucher::Core(_) => false,
            };
            if let Some((bit, old)) = self.conflict(kind, view, None, is_harmless) {
                self.report_race(site, &dma_action(kind, by_pipeline), view, bit, &old);
            }
        }
        let watched = sides.map(|side| match self.records[side.1.allocation.0].watched {
            Watched::Nothing => None,
            Watched::BodyDmas if by_pipeline => None,
            _ => Some(side),
        });
        if !by_pipeline || watched.iter().any(Option::is_some) {
            let (stamp, flights) = (self.now(site), self.take_off(transfer));
            for (side, flight) in watched.into_iter().zip(flights) {
                let Some((kind, view)) = side else { continue };
                let by = if by_pipeline { Toucher::Pipeline(flight) } else { Toucher::Dma(flight) };
                self.remember(view, None, Touch { stamp, kind, by });
            }
        }
        self.copy_marks(transfer);
    }

    /// Until a device has entered the kernel, its memory may belong to whatever ran before.
    fn check_peer_has_started(&mut self, &Transfer { site, target, peer, .. }: &Transfer) {
        let (topology, Some(peer)) = (self.topology, peer) else { return };
        let device = topology.device_of(peer);
        let is_heard_from = |core| {
            topology.device_of(core) == device && Epoch { core, tick: 1 }.is_known_to(self.clock())
        };
        if self.program.starts_together || (0..topology.cores()).any(is_heard_from) {
            return;
        }
        let name = &self.records[target.allocation.0].name;
        let message =
            format!("a DMA writes `{name}` on device {device}, which may not have started");
        let fault = Fault::new(Kind::Race, message)
            .in_buffer(name, None)
            .with_note("the devices do not meet before a kernel that has a barrier of its own")
            .with_help("first wait on the barrier semaphore for a signal from that device");
        let severity = if self.options.strict { Severity::Error } else { Severity::Warning };
        self.add(severity, fault, self.party(self.now(site), "starts the DMA"), None);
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
            self.report_race(site, &format!("{kind}s it"), view, bit, &old);
        }
        if self.records[view.allocation.0].watched == Watched::Everything {
            let touch = Touch { stamp: self.now(site), kind, by: Toucher::Core(self.epoch()) };
            self.remember(view, mask, touch);
        }
    }

    /// A buffer's scope ends, perhaps under a DMA.
    pub(super) fn abandon_dmas(&mut self, site: SiteId, view: &View) {
        let Some((bit, old)) = self.conflict(AccessKind::Write, view, None, |_, _| false) else {
            return;
        };
        let (at, other) =
            (self.party(self.now(site), "frees it"), self.party(old.stamp, &old.action()));
        if let Some(Flight(flight)) = old.flight() {
            flight.abandoned.replace(Some(Box::new((self.race(view, bit, &old), at, other))));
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
                && !old.is_known_to(self.clock())
        };
        let mut first: Option<(u64, Touch)> = None;
        for_each_run(view, mask, |run: &Run| {
            touches.for_each(&run.bits, |bits, touches| {
                if first.as_ref().is_none_or(|first| bits.start < first.0)
                    && let Some(old) =
                        touches.iter().find(|old| races(old) && !is_harmless(old, run.lanes(&bits)))
                {
                    first = Some((bits.start, old.clone()));
                }
            });
        });
        first
    }

    fn remember(&mut self, view: &View, mask: Option<&[u32]>, new: Touch) {
        let clock = &self.cores[self.core as usize].clock;
        // What is ordered after the new access is ordered after all that its core knew. Only a
        // write has to outlast a read, since another core's read would race with the write alone.
        let still_matters = |old: &&Touch| {
            (old.kind, new.kind) == (AccessKind::Write, AccessKind::Read)
                || (old.by != new.by && !old.is_known_to(clock))
                    && (old.kind, old.stamp.core, new.kind)
                        != (AccessKind::Write, new.stamp.core, AccessKind::Write)
        };
        let touches = &mut self.records[view.allocation.0].touches;
        for_each_run(view, mask, |run| {
            touches.update(&run.bits, |old| {
                old.iter().filter(still_matters).chain([&new]).cloned().collect()
            });
        });
    }

    fn report_race(&mut self, site: SiteId, action: &str, view: &View, bit: u64, old: &Touch) {
        let other = self.party(old.stamp, &old.action());
        self.error(self.race(view, bit, old), self.party(self.now(site), action), Some(other));
    }

    fn race(&self, view: &View, bit: u64, old: &Touch) -> Fault {
        let record = &self.records[view.allocation.0];
        let index = record.index(bit);
        let (place, kind) = (element(&record.name, &index), old.kind);
        let fault = |message| Fault::new(Kind::Race, message).in_buffer(&record.name, Some(index));
        let outlived_a_wait = old.flight().is_some_and(|flight| {
            flight.0.outlived_a_wait.get() && flight.0.awaited.get().is_none()
        });
        if old.stamp.core != self.core && !outlived_a_wait {
            let (note, help) = match record.watched {
                Watched::Everything => (
                    "a remote DMA lands at any time between its `start()` and the receiver's wait",
                    "have the receiver `wait_recv()` before it uses the buffer, and signal the \
                     sender when it is done with it, before the next copy starts",
                ),
                _ => (
                    "the cores share a parallel grid axis, and nothing orders their steps",
                    "give each index of a parallel axis its own part of the array, or mark the \
                     axis \"arbitrary\" in `dimension_semantics`",
                ),
            };
            let message = format!("two cores use {place}, and one of them writes it");
            return fault(message).with_note(note).with_help(help);
        }
        let fault = fault(format!("{place} is used while a DMA may still {kind} it"));
        match old.by {
            Toucher::Pipeline(_) => fault
                .with_note("the pipeline fetches a step ahead, and writes back a step behind")
                .with_help(
                    "keep neighbouring grid steps from touching the same part of this array, or \
                     drop its entry in `input_output_aliases`",
                ),
            _ if outlived_a_wait => fault
                .with_note(
                    "another DMA on the same semaphore could have satisfied the wait between",
                )
                .with_help(
                    "give each copy a semaphore of its own, or `wait()` for all of them first",
                ),
            _ => fault.with_help("call the copy's `wait()` first"),
        }
    }
}
