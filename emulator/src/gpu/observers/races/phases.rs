//! What an mbarrier orders, and whether its phases are the same under every schedule.
//!
//! A wait names its phase only by parity. It is safe if it is ordered after the completion of the
//! phase before, and before the completion of the phase after. Likewise, bytes that are expected or
//! delivered must not be able to fall into another phase.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::mbarrier::MbarrierOp;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};

use super::knowledge::Knowledge;
use super::mbarriers::Life;
use super::proof::Doubt;
use super::timelines::{Own, Timeline};
use super::words::Channel;
use super::{Hazard, Place, Races, Side};
use crate::check::{Epoch, Waiver};
use crate::gpu::machine::{Access, Route, SharedPointer};

pub struct Phases {
    pub life: Life,
    /// All that was released up to now, and up to the end of the latest phase. The second of each
    /// pair is what the threads of other blocks have released, which takes the cluster's scope.
    released: [Knowledge; 2],
    completed: [Knowledge; 2],
    /// What the open phase has had so far, and the two phases before it, latest first.
    signals: [Vec<Signal>; 3],
    /// Those who have waited for the latest phase.
    waiters: Vec<Signal>,
    /// The bytes that the open phase expects, and those that it has had.
    expected: i64,
    delivered: i64,
    /// Its `expect_tx`s that no arrival is ordered after yet.
    loose: Vec<Expectation>,
    /// The same lane by lane, for the verdict, with the arrivals that must not be the last.
    early: Vec<Signal>,
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub issued: Epoch,
    pub lanes: u32,
    /// It has been made once this has been executed.
    pub epoch: Epoch,
    /// The same, but a commit counts as made with the last MMA that it waits for.
    pub settled: Epoch,
    pub side: Side,
    pub arrives: bool,
}

/// An `expect_tx` without an arrival holds its phase open only if it comes in time.
struct Expectation {
    signal: Signal,
    /// The bytes that are expected without it, less those that can be delivered before it.
    outstanding: i64,
}

fn timeline(at: SharedPointer) -> Timeline {
    Timeline::Phases { block: at.block as u8, offset: at.offset }
}

/// Keeps one entry per timeline, and the latest last.
fn note(list: &mut Vec<Signal>, mut new: Signal) {
    list.retain(|old| {
        let is_same = old.epoch.timeline == new.epoch.timeline;
        new.arrives |= is_same && old.arrives;
        new.lanes |= if is_same { old.lanes } else { 0 };
        !is_same
    });
    list.push(new);
}

impl Phases {
    pub fn new(life: Life) -> Phases {
        let (released, completed, signals, waiters, loose, early) = Default::default();
        Phases {
            life,
            released,
            completed,
            signals,
            waiters,
            expected: 0,
            delivered: 0,
            loose,
            early,
        }
    }

    /// Who has signalled the open phase.
    pub fn signallers(&self) -> impl Iterator<Item = &Signal> {
        self.signals[0].iter()
    }

    /// The latest uses. The order of the phases puts earlier ones before them.
    pub fn uses(&self) -> impl Iterator<Item = &Signal> {
        self.waiters.iter().chain(self.signals.iter().flatten())
    }
}

impl Races<'_> {
    /// An asynchronous unit's signals release at the cluster's scope.
    fn semantics_of(&self, access: Access) -> Semantics {
        match (access.route, &self.rules.program.instructions[self.current.pc].op) {
            (Route::Generic, Op::Mbarrier(mbarrier)) => mbarrier.semantics,
            _ => Semantics::new(Ordering::Release, Scope::Cluster),
        }
    }

    /// A use of an mbarrier that is made now, and at once.
    pub(super) fn use_by(&mut self, access: Access, writes: bool) -> Signal {
        let (now, lanes, side) =
            (self.now(access.actor), self.lanes_of(access, 0), self.side(access, writes));
        if self.rules.has_lanes && access.route == Route::Generic {
            self.warps[access.actor as usize].threads.note_access(lanes, true);
        }
        Signal { issued: now, lanes, epoch: now, settled: now, side, arrives: false }
    }

    /// Doubts unless `later` is ordered after the whole phase so far `back` from the open one.
    fn question_phase(&mut self, phases: &Phases, later: &Signal, at: SharedPointer, back: usize) {
        let open = self.timelines.open(timeline(at));
        if !self.all_know(later, Epoch { time: open.time.saturating_sub(back as u32), ..open }) {
            self.question_order(later, phases.signals[back].iter());
        }
    }

    /// An arrival or a count of bytes, by the warp itself or by the unit on `access`'s route.
    pub(super) fn signal_mbarrier(
        &mut self,
        access: Access,
        at: SharedPointer,
        arrives: bool,
        bytes: i64,
        completes: bool,
    ) {
        self.has_released = true;
        let Some(mut phases) = self.use_mbarrier(access, at) else { return };
        let (warp, side, now) = (access.actor, self.side(access, true), self.now(access.actor));
        self.note_remote_signal(now, side, at);
        let (epoch, settled) = match access.route {
            Route::TensorCore { lane } => {
                self.hand_over(warp);
                let timeline = Timeline::TensorCore { warp, lane };
                (self.timelines.close(timeline), self.timelines.last_busy(timeline))
            }
            Route::Counted { .. } | Route::Posted { .. } | Route::ThreadCopy => {
                let open = self.timelines.open(timeline(at));
                (open, open)
            }
            _ => (now, now),
        };
        let signal = Signal { epoch, settled, arrives, ..self.use_by(access, true) };
        self.question_phase(&phases, &signal, at, 1);
        // The lanes of one instruction that name one mbarrier release together.
        if self.current.signalled.replace((at, access.threads)) != Some((at, access.threads))
            || !matches!(access.route, Route::Generic | Route::ThreadCopy)
        {
            self.release_into(&mut phases, access, at, epoch);
        }
        self.count_bytes(&mut phases, signal, bytes, at);
        if arrives {
            phases.early.retain(|early| !self.is_surely_after(&signal, early));
        }
        if self.must_be_early(access, arrives, bytes) {
            note(&mut phases.early, Signal { epoch: now, ..signal });
        }
        note(&mut phases.signals[0], signal);
        if completes {
            self.complete_phase(&mut phases, side, at);
        }
        self.mbarriers.insert((at.block, at.offset), phases);
    }

    /// Whether a signal is at fault if it comes after its phase's other arrivals.
    fn must_be_early(&self, access: Access, arrives: bool, bytes: i64) -> bool {
        match (access.route, &self.rules.program.instructions[self.current.pc].op) {
            (Route::Generic, Op::Mbarrier(mbarrier)) if arrives => {
                matches!(mbarrier.op, MbarrierOp::Arrive { may_complete: false, .. })
            }
            (route, _) => !arrives && (bytes > 0 || route == Route::ThreadCopy),
        }
    }

    fn release_into(
        &mut self,
        phases: &mut Phases,
        access: Access,
        at: SharedPointer,
        signal: Epoch,
    ) {
        let (warp, lanes) = (access.actor, self.lanes_of(access, 0));
        let Semantics { ordering, scope } = self.semantics_of(access);
        let is_far = access.route == Route::Generic && self.rules.block_of(warp) != at.block;
        let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
        let (into, needed) = (
            &mut phases.released[usize::from(is_far)],
            if is_far { Scope::Cluster } else { Scope::Block },
        );
        let reaches = scope >= needed || self.rules.waivers.excuse(Waiver::MbarrierScope);
        if ordering.releases() && reaches {
            state.threads.release(lanes, into, causality);
        } else {
            state.threads.release_relaxed(into, causality);
        }
        if !ordering.releases() && reaches {
            state.fences.release(warp, lanes, needed, into, causality);
        }
        match access.route {
            Route::Generic => {}
            Route::ThreadCopy => state
                .threads
                .copies
                .tie(lanes, |time, lanes| into.include(Own::Copied.at(warp, time), lanes)),
            _ => into.clock.include(signal),
        }
    }

    /// Follows whether the bytes that are expected, or delivered, belong to the open phase for sure.
    fn count_bytes(&mut self, phases: &mut Phases, signal: Signal, bytes: i64, at: SharedPointer) {
        let (warp, expects) =
            (signal.side.warp, bytes > 0 || (bytes == 0 && signal.side.route == Route::ThreadCopy));
        if !signal.arrives
            && (expects || bytes < 0)
            && let Some(other) = self.unordered_signal(phases, warp, at, 1)
        {
            self.find(Hazard::StrayBytes, Place::Mbarrier(at), signal.side, Some(other));
        }
        phases.loose.retain_mut(|loose| {
            let is_after = self.has_executed(warp, loose.signal.issued);
            if signal.arrives || (bytes < 0 && !is_after) {
                loose.outstanding += bytes;
            }
            !(signal.arrives && is_after)
        });
        if expects && !signal.arrives {
            let new = Expectation { signal, outstanding: phases.expected - phases.delivered };
            // Of one warp's, the first and the latest are enough.
            let is_own =
                |old: &&mut Expectation| old.signal.issued.timeline == signal.issued.timeline;
            match phases.loose.iter_mut().filter(is_own).nth(1) {
                Some(latest) => *latest = new,
                None => phases.loose.push(new),
            }
        }
        *(if bytes > 0 { &mut phases.expected } else { &mut phases.delivered }) += bytes.abs();
    }

    fn complete_phase(&mut self, phases: &mut Phases, side: Side, at: SharedPointer) {
        for waiter in phases.waiters.drain(..) {
            let is_before = |known: &Knowledge| known.has_executed(waiter.epoch);
            let [near, far] = &phases.released;
            if !is_before(near)
                && !is_before(far)
                && ![near, far]
                    .into_iter()
                    .any(|known| self.causality.has_executed(known, self.cluster, waiter.epoch))
            {
                self.find(Hazard::SkippedPhase, Place::Mbarrier(at), side, Some(waiter.side));
            } else if !self.has_surely_waited(&phases.released, &waiter) {
                self.doubts.add(Doubt::Phase, waiter.side.site, side.site);
            }
        }
        for early in phases.early.drain(..) {
            self.doubts.add(Doubt::Phase, early.side.site, side.site);
        }
        for loose in phases.loose.drain(..).filter(|loose| loose.outstanding <= 0) {
            let arrival = phases.signals[0].iter().rfind(|signal| signal.arrives);
            self.find(
                Hazard::LateExpectation,
                Place::Mbarrier(at),
                loose.signal.side,
                arrival.map(|it| it.side),
            );
        }
        phases.released[0].clock.include(self.timelines.close(timeline(at)));
        for (completed, released) in phases.completed.iter_mut().zip(&phases.released) {
            completed.clear();
            completed.join(released, &mut self.causality);
        }
        phases.signals.rotate_right(1);
        phases.signals[0].clear();
        (phases.expected, phases.delivered) = (0, 0);
    }

    /// A signal of the phase so far `back` from the open one that a warp is not ordered after.
    fn unordered_signal(
        &mut self,
        phases: &Phases,
        warp: u32,
        at: SharedPointer,
        back: usize,
    ) -> Option<Side> {
        let open = self.timelines.open(timeline(at));
        if self.has_executed(warp, Epoch { time: open.time.saturating_sub(back as u32), ..open }) {
            return None;
        }
        phases.signals[back]
            .iter()
            .rfind(|signal| !self.has_executed(warp, signal.epoch))
            .map(|it| it.side)
    }

    /// A wait that finds the latest phase, or else must block for the open one.
    pub(super) fn await_mbarrier(&mut self, access: Access, at: SharedPointer, passes: bool) {
        let Some(mut phases) = self.use_mbarrier(access, at) else { return };
        let (warp, side, lanes) =
            (access.actor, self.side(access, false), self.lanes_of(access, 0));
        let wait = self.use_by(access, false);
        if passes {
            self.question_phase(&phases, &wait, at, 2);
        }
        if let Some(signaller) = self.unordered_signal(&phases, warp, at, 1 + usize::from(passes)) {
            self.find(Hazard::SkippedPhase, Place::Mbarrier(at), signaller, Some(side));
        }
        if passes {
            let Semantics { ordering, scope } = self.semantics_of(access);
            let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
            let parts = phases.completed.iter().zip([Scope::Block, Scope::Cluster]);
            for (completed, needed) in parts.filter(|part| !part.0.is_only_node()) {
                let reaches = scope >= needed || self.rules.waivers.excuse(Waiver::MbarrierScope);
                if ordering.acquires() && reaches {
                    state.threads.acquire(lanes, completed, causality);
                    continue;
                }
                state.threads.learn(lanes, |known| known.join_relaxed(completed, causality));
                if self.rules.has_acquire_fence && reaches {
                    state.fences.observe(Channel::Released, needed, lanes, |it| {
                        it.join(completed, causality)
                    });
                }
            }
            note(&mut phases.waiters, wait);
        }
        self.mbarriers.insert((at.block, at.offset), phases);
    }
}
