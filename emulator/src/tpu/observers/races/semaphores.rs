//! What each semaphore holds, and which signals and DMAs a wait proves to have arrived.
//!
//! A wait acquires a credit only if the count could not have been reached without it.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;
use tilesim_isa::SiteId;

use super::flight::{Flight, FlightState};
use super::matching::{Key, Match, Matches, Sender};
use crate::check::{Agent, Clock, Epoch};
use crate::tpu::events::Transfer;
use crate::tpu::memory::{AllocationId, View};
use crate::tpu::observers::doubt::Doubt;
use crate::tpu::observers::reporter::{Reporter, Stamp, element};
use crate::{Fault, Kind};

/// Beyond this, a sender's oldest signals are merged, which can only hide a race.
const MAX_SIGNALS: usize = 1 << 10;

/// What one signal or DMA adds to a count.
struct Credit {
    amount: i64,
    issued: Epoch,
    /// Its sender's clock, if another core may acquire it.
    clock: Option<Clock>,
    flight: Option<Flight>,
}

impl Credit {
    /// Whether it is known to have, even if no wait has acquired it.
    fn has_arrived(&self, clock: &Clock) -> bool {
        self.flight.is_none() && self.issued.happens_before(clock)
    }
}

/// Credits that arrive in order, and that no wait has acquired yet.
struct Queue {
    sender: Sender,
    credits: VecDeque<Credit>,
    total: i64,
}

/// A semaphore whose count is not zero.
pub(super) struct Signalled {
    count: i64,
    last_signal: Stamp,
    by_dma: bool,
    queues: SmallVec<[Queue; 1]>,
}

#[derive(Default)]
pub(in crate::tpu::observers) struct Semaphores {
    signalled: BTreeMap<Key, Signalled>,
    pub(super) matches: Matches,
}

const SEMAPHORE_BYTES: u64 = 2 * size_of::<(Key, Signalled)>() as u64;

/// With its flight and its clock, in a queue that is half full.
fn credit_bytes(run: &Reporter) -> u64 {
    (2 * size_of::<Credit>() + size_of::<FlightState>()) as u64
        + 4 * u64::from(run.topology.cores())
}

/// A signal or a remote DMA carries its sender's clock.
fn release(agent: &mut Agent) -> Clock {
    let mut released = Clock::default();
    agent.release(&mut released);
    released
}

fn key(semaphore: &View) -> Key {
    (semaphore.allocation, semaphore.dense_bits().map_or(0, |bits| bits.start))
}

/// Whether a remote DMA that starts now lands after the one of this flight.
pub(super) fn queues_behind(transfer: &Transfer, from: u32, flight: &Flight) -> bool {
    let queue = |to| (key(transfer.semaphore), Sender::RemoteDmas { from, to });
    transfer.peer.is_some_and(|to| flight.0.queue == Some(queue(to)))
}

impl Signalled {
    /// Takes a credit without which more than `spare` would be missing, and says how much else
    /// cannot arrive before it.
    fn take_indispensable(&mut self, spare: i64) -> Option<(Credit, Sender, i64)> {
        let depends_on = |queue: &Queue| {
            let Some(Credit { issued, flight: None, .. }) = queue.credits.front() else { return 0 };
            let others = self.queues.iter().filter(|other| other.sender != queue.sender);
            let is_later = |credit: &&Credit| {
                credit.clock.as_ref().is_some_and(|clock| issued.happens_before(clock))
            };
            others.flat_map(|other| &other.credits).filter(is_later).map(|it| it.amount).sum()
        };
        let queues = || self.queues.iter();
        let at = queues()
            .position(|queue| queue.total > spare)
            .or_else(|| queues().position(|queue| queue.total + depends_on(queue) > spare))?;
        let (sender, dependent): (_, i64) = (self.queues[at].sender, depends_on(&self.queues[at]));
        let credit = self.queues[at].credits.pop_front()?;
        self.queues[at].total -= credit.amount;
        let behind = self.queues[at].total.saturating_add(dependent);
        if self.queues[at].credits.is_empty() {
            self.queues.remove(at);
        }
        Some((credit, sender, behind))
    }
}

impl Queue {
    fn push(&mut self, credit: Credit) {
        self.total = self.total.saturating_add(credit.amount);
        self.credits.push_back(credit);
        let limit = if self.credits[0].clock.is_some() { MAX_SIGNALS } else { 1 };
        if matches!(self.sender, Sender::Signals { .. })
            && self.credits.len() > limit
            && let Some(oldest) = self.credits.pop_front()
        {
            self.credits[0].amount = self.credits[0].amount.saturating_add(oldest.amount);
        }
    }
}

impl Semaphores {
    fn add_to_count(
        &mut self,
        site: SiteId,
        semaphore: &View,
        amount: i64,
        run: &mut Reporter,
    ) -> &mut Signalled {
        let last_signal = run.now(site);
        let zero = Signalled { count: 0, last_signal, by_dma: false, queues: SmallVec::new() };
        let state = self.signalled.entry(key(semaphore)).or_insert_with(|| {
            run.budget.charge(SEMAPHORE_BYTES);
            zero
        });
        (state.count, state.last_signal) = (state.count.saturating_add(amount), last_signal);
        state
    }

    /// Returns the flight that stands for the credit's.
    fn credit(
        &mut self,
        site: SiteId,
        semaphore: &View,
        sender: Sender,
        credit: Credit,
        run: &mut Reporter,
    ) -> Option<Flight> {
        if let Some(clock) = &credit.clock {
            self.matches.contest(key(semaphore), (site, sender, credit.amount), clock, run);
        }
        let state = self.add_to_count(site, semaphore, credit.amount, run);
        state.by_dma = credit.flight.is_some();
        let at =
            state.queues.iter().position(|queue| queue.sender == sender).unwrap_or_else(|| {
                state.queues.push(Queue { sender, credits: VecDeque::new(), total: 0 });
                state.queues.len() - 1
            });
        let queue = &mut state.queues[at];
        if queue.credits.is_empty() || !matches!(sender, Sender::LocalDmas(_)) {
            let before = queue.credits.len();
            queue.push(credit);
            if queue.credits.len() == before && run.cores_meet() {
                run.doubt(site, Doubt::MergedSignals);
            }
            run.budget.charge((queue.credits.len() - before) as u64 * credit_bytes(run));
        }
        queue.credits.back()?.flight.clone()
    }

    pub(super) fn signal(
        &mut self,
        site: SiteId,
        semaphore: &View,
        amount: i64,
        agent: &mut Agent,
        run: &mut Reporter,
    ) {
        if amount <= 0 {
            if amount < 0 {
                run.doubt(site, Doubt::NegativeAmount);
            }
            self.add_to_count(site, semaphore, amount, run);
            return self.wait(None, semaphore, 0, agent, run);
        }
        self.matches.close(run);
        let (issued, sender) = (agent.now(), Sender::Signals { from: run.core });
        let clock = (run.topology.cores() > 1).then(|| release(agent));
        self.credit(site, semaphore, sender, Credit { amount, issued, clock, flight: None }, run);
    }

    /// Returns the flights of the DMA's read and of its write.
    pub(super) fn take_off(
        &mut self,
        transfer: &Transfer,
        agent: &mut Agent,
        run: &mut Reporter,
    ) -> [Flight; 2] {
        let &Transfer { site, semaphore, send_semaphore, amount, peer, .. } = transfer;
        let issued = agent.now();
        let (sender, clock) = match peer {
            Some(to) => (Sender::RemoteDmas { from: run.core, to }, Some(release(agent))),
            None => (Sender::LocalDmas(amount), None),
        };
        if peer.is_none() && send_semaphore.is_some() {
            run.doubt(site, Doubt::LocalSend);
        }
        let mut add = |semaphore, sender, clock, flight| {
            let credit = Credit { amount, issued, clock, flight: Some(flight) };
            self.credit(site, semaphore, sender, credit, run).unwrap_or_default()
        };
        let queue = peer.map(|_| (key(semaphore), sender));
        let state = FlightState { queue, ..FlightState::default() };
        let write = add(semaphore, sender, clock, Flight(state.into()));
        let read = send_semaphore.map_or(write.clone(), |sent| {
            let state = FlightState { write: Some(write.clone()), ..FlightState::default() };
            add(sent, peer.map_or(sender, |to| Sender::Sends { to }), None, Flight(state.into()))
        });
        [read, write]
    }

    /// A wait has passed. It has no `site` if it is the pipeline's, whose semaphores are its own.
    pub(super) fn wait(
        &mut self,
        site: Option<SiteId>,
        semaphore: &View,
        amount: i64,
        agent: &mut Agent,
        run: &mut Reporter,
    ) {
        if let Some(site) = site.filter(|_| amount < 0) {
            run.doubt(site, Doubt::NegativeAmount);
        }
        let Some(state) = self.signalled.get_mut(&key(semaphore)) else { return };
        state.count = state.count.saturating_sub(amount);
        let left = state.count;
        if site.is_some() {
            self.matches.renew(key(semaphore), left);
        }
        self.acquire(site, semaphore, left, agent, run);
        if left == 0 {
            self.remove(key(semaphore), run);
        }
    }

    /// The core has seen this count. It is the same in every schedule if each credit happens before
    /// the read or after it.
    pub(super) fn read(
        &mut self,
        site: SiteId,
        semaphore: &View,
        count: i64,
        agent: &mut Agent,
        run: &mut Reporter,
    ) {
        self.matches.close(run);
        let state = self.signalled.get(&key(semaphore));
        let mut newest = state.iter().flat_map(|it| &it.queues).filter_map(|it| it.credits.back());
        if !newest.all(|credit| credit.has_arrived(&agent.clock)) {
            run.doubt(site, Doubt::TimedRead);
        }
        let delayed = state.map_or(0, |state| state.count.saturating_sub(count).max(0));
        let read = Match {
            site,
            epoch: agent.now(),
            sender: None,
            signal: None,
            grain: 1,
            margin: 1,
            doubt: Doubt::TimedRead,
            is_open: false,
        };
        self.matches.add(key(semaphore), read, run);
        self.acquire(None, semaphore, delayed, agent, run);
    }

    /// Acquires the credits that must have arrived if all but `spare` of the count has.
    fn acquire(
        &mut self,
        wait: Option<SiteId>,
        semaphore: &View,
        spare: i64,
        agent: &mut Agent,
        run: &mut Reporter,
    ) {
        let now = agent.now();
        let Some(state) = self.signalled.get_mut(&key(semaphore)) else { return };
        let mut races = Vec::new();
        while let Some((credit, sender, behind)) = state.take_indispensable(spare) {
            if let Some(site) = wait.filter(|_| !credit.has_arrived(&agent.clock)) {
                let signal = credit.flight.is_none().then_some(credit.issued);
                // A DMA may count its bytes as they land.
                let grain = if signal.is_some() { credit.amount } else { 1 };
                let new = Match {
                    site,
                    epoch: now,
                    sender: Some(sender),
                    signal,
                    grain,
                    margin: behind.saturating_add(grain).saturating_sub(spare),
                    doubt: Doubt::PartlyAwaited,
                    is_open: true,
                };
                self.matches.add(key(semaphore), new, run);
            }
            let Credit { clock, flight, .. } = credit;
            run.budget.refund(credit_bytes(run));
            clock.iter().for_each(|clock| agent.acquire(clock));
            if let Some(Flight(flight)) = flight {
                flight.awaited.set(Some(now));
                races.extend(flight.abandoned.take());
            }
        }
        let heads = state.queues.iter().filter_map(|queue| queue.credits.front()?.flight.as_ref());
        heads.for_each(|flight| flight.0.outlived_a_wait.set(true));
        for race in races {
            run.error(race.0, race.1, Some(race.2));
        }
    }

    /// Takes out those of one allocation, or all.
    pub(super) fn remove_all(
        &mut self,
        only: Option<AllocationId>,
        run: &mut Reporter,
    ) -> Vec<(Key, Signalled)> {
        let keys = self.signalled.keys().copied();
        let keys: Vec<_> = keys.filter(|key| only.is_none_or(|id| id == key.0)).collect();
        keys.into_iter().filter_map(|key| Some((key, self.remove(key, run)?))).collect()
    }

    fn remove(&mut self, key: Key, run: &mut Reporter) -> Option<Signalled> {
        let state = self.signalled.remove(&key)?;
        let credits: usize = state.queues.iter().map(|queue| queue.credits.len()).sum();
        run.budget.refund(SEMAPHORE_BYTES + credits as u64 * credit_bytes(run));
        Some(state)
    }

    /// The semaphores of one allocation, or all of them, end here.
    pub(super) fn end(&mut self, only: Option<AllocationId>, agent: &Agent, run: &mut Reporter) {
        for ((id, bit), state) in self.remove_all(only, run) {
            // A DMA that is never awaited gets this one finding, and no races.
            let credits = state.queues.iter().flat_map(|queue| &queue.credits);
            for Flight(flight) in credits.filter_map(|credit| credit.flight.as_ref()) {
                flight.awaited.set(Some(agent.now()));
            }
            if state.count == 0 {
                continue;
            }
            if run.program.may_leave_signals {
                run.doubt(state.last_signal.site, Doubt::LeftSignals);
                continue;
            }
            let array = &run.arrays[id];
            let (unit, action, help) = match state.by_dma {
                true => (
                    " bytes",
                    "starts its last DMA",
                    "give every `start()` a `wait()` of the same size, and skip a prefetch that \
                     no later step awaits",
                ),
                false => ("", "signals it last", "consume every signal with `pl.semaphore_wait`"),
            };
            let index = array.index(bit);
            let message = format!(
                "the semaphore {} still holds {}{unit} when {} ends",
                element(&array.name, &index),
                state.count,
                if only.is_some() { "its scope" } else { "the kernel" },
            );
            let fault = Fault::new(Kind::BarrierMisuse, message)
                .in_buffer(&array.name, Some(index))
                .with_note("whatever uses this semaphore next expects it to start at zero")
                .with_help(help);
            run.error(fault, run.party(state.last_signal, action), None);
        }
    }

    /// Adds to a deadlock the signals that nobody has taken, among the kernel's own semaphores.
    pub fn explain_deadlock(
        &self,
        fault: Fault,
        is_own: impl Fn(AllocationId) -> bool,
        run: &Reporter,
    ) -> Fault {
        const LISTED: usize = 8;
        let signalled = self.signalled.iter().filter(|(key, _)| is_own(key.0));
        signalled.take(LISTED).fold(fault, |fault, (&(id, bit), state)| {
            let (array, last) = (&run.arrays[id], run.party(state.last_signal, ""));
            fault.with_note(format!(
                "{} holds {}{}, last signalled at {} by {}",
                element(&array.name, &array.index(bit)),
                state.count,
                if state.by_dma { " bytes" } else { "" },
                last.site,
                last.actor,
            ))
        })
    }
}
