//! What each semaphore holds, and which DMAs a wait proves to have finished.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tilesim_isa::SiteId;

use super::{Checker, Stamp, element};
use crate::tpu::memory::AllocationId;
use crate::tpu::view::View;
use crate::{Fault, Kind, Party};

/// Unfinished DMAs of one size on one semaphore. No wait can tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Flight(u64);

/// A semaphore whose count is not zero.
struct Signalled {
    count: i64,
    last_signal: Stamp,
    by_dma: bool,
    /// By size in bytes.
    flights: SmallVec<[(i64, Flight); 1]>,
}

#[derive(Default)]
pub(super) struct Unfinished {
    /// Whether a wait on the semaphore has passed, which other DMAs could have satisfied.
    pub outlived_a_wait: bool,
    /// A race with the end of a buffer's scope. It stands only if the DMA is awaited at all.
    pub abandoned: Option<Box<(Fault, Party, Party)>>,
}

#[derive(Default)]
pub(super) struct Semaphores {
    signalled: BTreeMap<(AllocationId, u64), Signalled>,
    pub unfinished: FxHashMap<Flight, Unfinished>,
    flights: u64,
}

fn key(semaphore: &View) -> (AllocationId, u64) {
    (semaphore.allocation, semaphore.dense_bits().map_or(0, |bits| bits.start))
}

impl Checker<'_> {
    fn add_to_count(&mut self, site: SiteId, semaphore: &View, amount: i64) -> &mut Signalled {
        let last_signal = self.now(site);
        let zero = Signalled { count: 0, last_signal, by_dma: false, flights: SmallVec::new() };
        let state = self.semaphores.signalled.entry(key(semaphore)).or_insert(zero);
        (state.count, state.last_signal) = (state.count.saturating_add(amount), last_signal);
        state
    }

    pub fn signal(&mut self, site: SiteId, semaphore: &View, amount: i64) {
        self.add_to_count(site, semaphore, amount).by_dma = false;
    }

    pub(super) fn take_off(&mut self, site: SiteId, semaphore: &View, bytes: i64) -> Flight {
        let new = Flight(self.semaphores.flights);
        let state = self.add_to_count(site, semaphore, bytes);
        state.by_dma = true;
        if let Some(&(_, flight)) = state.flights.iter().find(|flight| flight.0 == bytes) {
            return flight;
        }
        state.flights.push((bytes, new));
        self.semaphores.flights += 1;
        self.semaphores.unfinished.insert(new, Unfinished::default());
        new
    }

    /// A wait has passed. A DMA must have finished if the others could not have made up the amount.
    pub fn wait(&mut self, semaphore: &View, amount: i64) {
        let (Semaphores { signalled, unfinished, .. }, key) =
            (&mut self.semaphores, key(semaphore));
        let Some(state) = signalled.get_mut(&key) else { return };
        state.count = state.count.saturating_sub(amount);
        let mut races = Vec::new();
        state.flights.retain(|(bytes, flight)| {
            if state.count < *bytes {
                races.extend(unfinished.remove(flight).and_then(|flight| flight.abandoned));
            } else if let Some(flight) = unfinished.get_mut(flight) {
                flight.outlived_a_wait = true;
            }
            state.count >= *bytes
        });
        if state.count == 0 {
            signalled.remove(&key);
        }
        for race in races {
            self.error(race.0, race.1, Some(race.2));
        }
    }

    /// The semaphores of one allocation, or all of them, end here.
    pub(super) fn check_semaphores(&mut self, only: Option<AllocationId>) {
        let keys = self.semaphores.signalled.keys().copied();
        let keys: Vec<_> = keys.filter(|key| only.is_none_or(|id| id == key.0)).collect();
        for key @ (id, bit) in keys {
            let Some(state) = self.semaphores.signalled.remove(&key) else { continue };
            self.semaphores.unfinished.retain(|at, _| state.flights.iter().all(|own| own.1 != *at));
            if state.count == 0 || self.program.may_leave_signals {
                continue;
            }
            let record = &self.records[id.0];
            let (unit, action, help) = match state.by_dma {
                true => (
                    " bytes",
                    "starts its last DMA",
                    "give every `start()` a `wait()` of the same size, and skip a prefetch that \
                     no later step awaits",
                ),
                false => ("", "signals it last", "take every signal with `pl.semaphore_wait`"),
            };
            let index = record.index(bit);
            let message = format!(
                "the semaphore {} still holds {}{unit} when {} ends",
                element(&record.name, &index),
                state.count,
                if only.is_some() { "its scope" } else { "the kernel" },
            );
            let fault = Fault::new(Kind::BarrierMisuse, message)
                .in_buffer(&record.name, Some(index))
                .with_note("whatever uses this semaphore next expects it to start at zero")
                .with_help(help);
            self.error(fault, self.party(state.last_signal, action), None);
        }
    }

    /// Adds to a deadlock the signals that nobody has taken, among the kernel's own semaphores.
    pub fn explain_deadlock(&self, fault: Fault, is_own: impl Fn(AllocationId) -> bool) -> Fault {
        const LISTED: usize = 8;
        let signalled = self.semaphores.signalled.iter().filter(|(key, _)| is_own(key.0));
        signalled.take(LISTED).fold(fault, |fault, (&(id, bit), state)| {
            let (record, last) = (&self.records[id.0], self.party(state.last_signal, ""));
            fault.with_note(format!(
                "{} holds {}{}, last signalled at {} by {}",
                element(&record.name, &record.index(bit)),
                state.count,
                if state.by_dma { " bytes" } else { "" },
                last.site,
                last.actor,
            ))
        })
    }
}
