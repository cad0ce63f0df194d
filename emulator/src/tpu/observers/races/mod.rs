//! Races between a core, the DMAs in flight, and other cores.

mod flight;
mod matching;
mod report;
mod semaphores;

use std::cell::{Cell, LazyCell};
use std::ops::Range;

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Binary, Indexing, Manner, Operand, Parameter};

use self::flight::Flight;
use self::semaphores::Semaphores;
use super::doubt::Doubt;
use super::reporter::{ByAllocation, Reporter, Stamp};
use crate::check::{Agent, Clock, Completion, Epoch, Ranges, Record};
use crate::tpu::events::{Event, Safepoint, Transfer};
use crate::tpu::memory::{Memory, View, for_each_run};
use crate::{AccessKind, Party};

/// Who makes an access, and so when it completes.
#[derive(Clone, PartialEq)]
enum Route {
    Core(Epoch),
    Dma(Flight),
    Pipeline(Flight),
    /// A subcore's atomic update, and a scatter that adds. Each may overlap others of its kind.
    Atomic(Epoch),
    AddingDma(Flight),
}

impl Route {
    fn flight(&self) -> Option<&Flight> {
        match self {
            Route::Core(_) | Route::Atomic(_) => None,
            Route::Dma(flight) | Route::Pipeline(flight) | Route::AddingDma(flight) => Some(flight),
        }
    }

    fn is_atomic(&self) -> bool {
        matches!(self, Route::Atomic(_) | Route::AddingDma(_))
    }
}

impl Completion for Route {
    fn happens_before(&self, clock: &Clock) -> bool {
        match self {
            Route::Core(epoch) | Route::Atomic(epoch) => epoch.happens_before(clock),
            Route::Dma(flight) | Route::Pipeline(flight) | Route::AddingDma(flight) => {
                flight.happens_before(clock)
            }
        }
    }
}

type Access = Record<Stamp, Route>;

/// Which accesses to an allocation a later one could race with. The others are not remembered.
#[derive(Clone, Copy, Default, PartialEq)]
enum Watched {
    Nothing,
    /// A core's own buffer, which the body never sees while the pipeline moves it.
    #[default]
    BodyDmas,
    AllDmas,
    /// Other cores write to it, so its own core's loads and stores matter too.
    Everything,
}

fn watch_operand(device: u32, parameter: usize, operand: Operand, run: &Reporter) -> Watched {
    let window = match &run.program.parameters[parameter] {
        Parameter::Block { window, .. } => Some(window),
        _ => None,
    };
    let can_race = match operand {
        Operand::Input(_) => window.is_none() && run.program.body.may_write(parameter),
        // One pipeline alone never has two DMAs of the same block in flight.
        Operand::Output(output) => {
            run.program.aliases.iter().any(|pair| pair.1 == output)
                || (run.topology.cores_per_device > 1
                    && run.grids[device as usize].has_parallel_axis())
                || window.is_none_or(|window| window.indexing != Indexing::Blocked)
        }
    };
    if can_race { Watched::AllDmas } else { Watched::Nothing }
}

/// For each lane, whether a DMA will alter what its target holds.
fn changes(source: &View, target: &View, memory: &Memory) -> Vec<bool> {
    let [new, old] = [source, target].map(|view| memory.contents(view));
    new.iter().zip(old).map(|(&new, old)| new != old).collect()
}

#[derive(Default)]
struct Shadow {
    history: Ranges<SmallVec<[Access; 1]>>,
    watched: Watched,
}

/// The first bit at which an access races, and the earlier access.
struct Race {
    bit: u64,
    old: Access,
}

pub(super) struct Races {
    /// By core, which is also its timeline. An epoch ends at a signal, or a DMA to a peer.
    agents: Vec<Agent>,
    shadows: ByAllocation<Shadow>,
    pub semaphores: Semaphores,
}

impl Races {
    pub fn new(cores: u32) -> Races {
        let agents = (0..cores).map(Agent::new).collect();
        Races { agents, shadows: ByAllocation::default(), semaphores: Semaphores::default() }
    }

    #[inline(always)]
    pub fn observe(&mut self, event: Event, memory: &Memory, run: &mut Reporter) {
        let core = run.core as usize;
        match event {
            Event::Operand { device, parameter, operand, array, .. } => {
                self.shadows[array.allocation].watched =
                    watch_operand(device, parameter, operand, run);
            }
            Event::Allocated { view, .. } => {
                self.shadows[view.allocation].watched = Watched::BodyDmas
            }
            Event::Exposed(view) => self.shadows[view.allocation].watched = Watched::Everything,
            Event::Released { site, view } => self.release(site, view, run),
            Event::Displaced { site, view } => {
                self.semaphores.matches.close(run);
                if let Some(race) = self.find(AccessKind::Write, view, None, run.core, |_, _| false)
                {
                    let at = run.here(site, "writes another group of its `RefUnion`");
                    self.report(at, view, &race, run);
                }
            }
            // Its store stands for both.
            Event::Loaded { manner: Manner::Atomic(..), .. } => {}
            Event::Loaded { site, view, .. } => {
                self.access(site, (AccessKind::Read, false), view, None, run)
            }
            Event::Stored { site, view, mask, manner, .. } => {
                let how = (AccessKind::Write, matches!(manner, Manner::Atomic(..)));
                self.access(site, how, view, mask.map(|mask| mask.1), run);
            }
            Event::Indexed { site, list } => {
                if let Some(race) = self.find(AccessKind::Read, list, None, run.core, |_, _| false)
                {
                    self.report(
                        run.here(site, &report::dma_action(AccessKind::Read, false)),
                        list,
                        &race,
                        run,
                    );
                }
            }
            Event::DmaStarted(transfer) if transfer.amount != 0 => {
                self.start_dma(transfer, memory, run)
            }
            Event::Signalled { site, semaphore, amount } => {
                self.semaphores.signal(site, semaphore, amount, &mut self.agents[core], run);
            }
            Event::Awaited { site, semaphore, amount } => {
                self.semaphores.wait(site, semaphore, amount, &mut self.agents[core], run)
            }
            Event::CountRead { site, semaphore, count } => {
                self.semaphores.read(site, semaphore, count, &mut self.agents[core], run)
            }
            Event::HandedOver(view) => {
                run.doubt(run.program.call_site, Doubt::HandedOver);
                self.semaphores.remove_all(Some(view.allocation), run);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint, run: &mut Reporter) {
        if let Safepoint::End = point {
            self.semaphores.end(None, &self.agents[run.core as usize], run);
        }
    }

    fn start_dma(&mut self, transfer: &Transfer, memory: &Memory, run: &mut Reporter) {
        let &Transfer { site, source, target, .. } = transfer;
        let by_pipeline = transfer.pipeline.is_some();
        self.semaphores.matches.close(run);
        self.check_peer_has_started(transfer, run);
        let sides = [(AccessKind::Read, source), (AccessKind::Write, target)];
        for (kind, side) in sides {
            if !self.shadows[side.allocation].history.uniform().is_some_and(SmallVec::is_empty) {
                transfer.for_each_region(kind, |view, counterpart| {
                    self.check_dma(transfer, kind, (view, counterpart), memory, run);
                });
            }
        }
        let watched = sides.map(|side| match self.shadows[side.1.allocation].watched {
            Watched::Nothing => None,
            Watched::BodyDmas if by_pipeline => None,
            _ => Some(side),
        });
        if !by_pipeline || watched.iter().any(Option::is_some) {
            let flights =
                self.semaphores.take_off(transfer, &mut self.agents[run.core as usize], run);
            let read = flights[0].clone();
            for (side, flight) in watched.into_iter().zip(flights) {
                let Some((kind, view)) = side else { continue };
                let end = match (by_pipeline, kind, transfer.atomic()) {
                    (true, ..) => Route::Pipeline(flight),
                    (_, AccessKind::Write, Some(_)) => Route::AddingDma(flight),
                    _ => Route::Dma(flight),
                };
                if kind == AccessKind::Write
                    && source.allocation == target.allocation
                    && self.has_record(view, |old| !old.writes() && old.end.flight() == Some(&read))
                {
                    run.doubt(site, Doubt::OverlappingCopy);
                }
                let access = Access { by: run.now(site), kind, end };
                transfer.for_each_region(kind, |view, _| {
                    self.remember(view, None, access.clone(), run)
                });
            }
            if let Some(list) = transfer.rows.and_then(|it| it.list) {
                let (kind, end) = (AccessKind::Read, Route::Dma(read));
                self.remember(list, None, Access { by: run.now(site), kind, end }, run);
            }
        }
    }

    /// For one region of a DMA.
    fn check_dma(
        &self,
        transfer: &Transfer,
        kind: AccessKind,
        (view, counterpart): (&View, Option<&View>),
        memory: &Memory,
        run: &mut Reporter,
    ) {
        let (by_pipeline, doubt) = (transfer.pipeline.is_some(), Cell::new(None));
        let source = counterpart.filter(|_| transfer.rows.is_none_or(|it| it.add.is_none()));
        let changes = LazyCell::new(|| source.map(|source| changes(source, view, memory)));
        // Writes of equal bytes may land in any order.
        let is_equal = |lanes: Range<usize>, cause| {
            let is_equal =
                changes.as_ref().and_then(|it| it.get(lanes)).is_some_and(|it| !it.contains(&true));
            doubt.set(doubt.get().or(is_equal.then_some(cause)));
            is_equal
        };
        let is_harmless =
            |old: &Access, lanes: Range<usize>| match &old.end {
                _ if kind != AccessKind::Write || !old.writes() => false,
                Route::Pipeline(_) => by_pipeline && is_equal(lanes, Doubt::EqualWriteBacks),
                // JAX's own examples have several subcores do the same work.
                Route::Dma(flight) => {
                    semaphores::queues_behind(transfer, run.core, flight)
                        || (run.topology.subcores.is_some()
                            && old.by.core != run.core
                            && is_equal(lanes, Doubt::EqualWrites))
                }
                Route::AddingDma(_) => {
                    doubt.set(doubt.get().or(
                        (transfer.atomic() == Some(Binary::Add)).then_some(Doubt::OrderOfSums),
                    ));
                    transfer.atomic().is_some()
                }
                Route::Core(_) | Route::Atomic(_) => false,
            };
        if let Some(race) = self.find(kind, view, None, run.core, is_harmless) {
            self.report(
                run.here(transfer.site, &report::dma_action(kind, by_pipeline)),
                view,
                &race,
                run,
            );
        }
        doubt.get().into_iter().for_each(|doubt| run.doubt(transfer.site, doubt));
    }

    /// Until a device has entered the kernel, its memory may belong to whatever ran before.
    fn check_peer_has_started(&self, transfer: &Transfer, run: &mut Reporter) {
        let (topology, Some(peer)) = (run.topology, transfer.peer) else { return };
        let (device, clock) = (topology.device_of(peer), &self.agents[run.core as usize].clock);
        let has_started =
            |core| topology.device_of(core) == device && Epoch::first(core).happens_before(clock);
        if !run.program.starts_together && !(0..topology.cores()).any(has_started) {
            report::unstarted_device(transfer, device, run);
        }
    }

    /// A load or a store by the core itself.
    fn access(
        &mut self,
        site: SiteId,
        (kind, is_atomic): (AccessKind, bool),
        view: &View,
        mask: Option<&[u32]>,
        run: &mut Reporter,
    ) {
        let core = run.core;
        let is_foreign = |old: &Access| old.by.core != core || old.end.flight().is_some();
        if self.semaphores.matches.has_open(core) && self.has_record(view, is_foreign) {
            self.semaphores.matches.close(run);
        }
        let is_contested = Cell::new(false);
        let is_harmless = |old: &Access, _| {
            let are_atomic = is_atomic && matches!(old.end, Route::Atomic(_));
            is_contested.set(is_contested.get() || are_atomic);
            are_atomic
        };
        if let Some(race) = self.find(kind, view, mask, run.core, is_harmless) {
            self.report(run.here(site, &format!("{kind}s it")), view, &race, run);
        }
        if is_contested.get() {
            run.doubt(site, Doubt::OrderOfAtomics);
        }
        match self.shadows[view.allocation].watched {
            Watched::Everything => {
                let now = self.agents[core as usize].now();
                let end = if is_atomic { Route::Atomic(now) } else { Route::Core(now) };
                self.remember(view, mask, Access { by: run.now(site), kind, end }, run);
            }
            Watched::AllDmas
                if run.topology.cores_per_device > 1 && run.grid_of(core).has_parallel_axis() =>
            {
                run.doubt(site, Doubt::UnrecordedAccess);
            }
            _ => {}
        }
    }

    fn has_record(&self, view: &View, is_sought: impl Fn(&Access) -> bool) -> bool {
        let (history, mut is_found) = (&self.shadows[view.allocation].history, false);
        if !history.uniform().is_some_and(SmallVec::is_empty) {
            for_each_run(view, None, |span| {
                history.for_each(&span.bits, |_, all| is_found |= all.iter().any(&is_sought));
            });
        }
        is_found
    }

    /// A buffer's scope ends, perhaps under a DMA.
    fn release(&mut self, site: SiteId, view: &View, run: &mut Reporter) {
        self.semaphores.matches.close(run);
        self.semaphores.matches.forget(view.allocation);
        self.semaphores.end(Some(view.allocation), &self.agents[run.core as usize], run);
        if let Some(race) = self.find(AccessKind::Write, view, None, run.core, |_, _| false)
            && let Some(Flight(flight)) = race.old.end.flight()
        {
            let (fault, other) = race.describe(view, self.shadows[view.allocation].watched, run);
            flight.abandoned.replace(Some(Box::new((fault, run.here(site, "frees it"), other))));
        }
        self.shadows[view.allocation].history.clear(&mut run.budget);
    }

    fn find(
        &self,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
        core: u32,
        is_harmless: impl Fn(&Access, Range<usize>) -> bool,
    ) -> Option<Race> {
        let history = &self.shadows[view.allocation].history;
        if history.uniform().is_some_and(SmallVec::is_empty) {
            return None;
        }
        let races = |old: &Access| old.races_with(kind, &self.agents[core as usize].clock);
        let mut first: Option<Race> = None;
        for_each_run(view, mask, |span| {
            history.for_each(&span.bits, |bits, accesses| {
                if first.as_ref().is_none_or(|first| bits.start < first.bit)
                    && let Some(old) = accesses
                        .iter()
                        .find(|old| races(old) && !is_harmless(old, span.lanes(&bits)))
                {
                    first = Some(Race { bit: bits.start, old: old.clone() });
                }
            });
        });
        first
    }

    fn remember(&mut self, view: &View, mask: Option<&[u32]>, new: Access, run: &mut Reporter) {
        let clock = &self.agents[run.core as usize].clock;
        // What happens after the new access happens after all that came before it. Only a write has
        // to outlast a read, since another core's read would race with the write alone.
        // Likewise, a plain access has to outlast an atomic one.
        let replaces_own = new.writes() && !new.end.is_atomic();
        let still_matters = |old: &&Access| {
            (old.writes() && !new.writes())
                || (new.end.is_atomic() && !old.end.is_atomic())
                || (old.end != new.end && !old.end.happens_before(clock))
                    && !(old.writes() && replaces_own && old.by.core == new.by.core)
        };
        let (history, budget) = (&mut self.shadows[view.allocation].history, &mut run.budget);
        for_each_run(view, mask, |span| {
            history.update(&span.bits, budget, |old| {
                old.iter().filter(still_matters).chain([&new]).cloned().collect()
            });
        });
    }

    #[cold]
    fn report(&self, at: Party, view: &View, race: &Race, run: &mut Reporter) {
        let (fault, other) = race.describe(view, self.shadows[view.allocation].watched, run);
        run.error(fault, at, Some(other));
    }
}
