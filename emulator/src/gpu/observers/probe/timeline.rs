//! Puts instructions on the timeline, and keeps what each wait will have to thank.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Probed;
use super::intent::{CANCELS, Intent, Role};
use crate::Fault;
use crate::gpu::events::Barrier;
use crate::gpu::machine::{Flow, Issue, SharedPointer, Wait, Warp};
use crate::gpu::memory::mbarrier;
use crate::probe::{Event, EventId, EventKind, Fill};

/// A wait shows at most so many arrows.
const MAX_CAUSES: usize = 16;

#[derive(Clone, Default)]
struct Groups {
    open: Option<EventId>,
    /// The last operation of each, oldest first.
    committed: VecDeque<Option<EventId>>,
}

pub(super) struct Releases {
    /// By warp and unit.
    groups: Vec<[Groups; 3]>,
    /// By block and address: the signals of the open phase, and those of the last complete one.
    phases: FxHashMap<(usize, u32), [Vec<EventId>; 2]>,
    /// The mbarriers signalled since the last event, and whether that completed their phase.
    signalled: Vec<(SharedPointer, bool)>,
    /// The barrier that the running instruction has come to, and whether it was the last to.
    arrival: Option<(Barrier, bool)>,
    last_arrivals: FxHashMap<Barrier, EventId>,
    /// By block and buffer.
    copies: FxHashMap<(usize, String), u64>,
    /// The latest `try_cancel`, whose response lands between instructions.
    request: EventId,
}

impl Releases {
    pub fn new(warps: usize) -> Releases {
        Releases {
            groups: vec![Default::default(); warps],
            phases: FxHashMap::default(),
            signalled: Vec::new(),
            arrival: None,
            last_arrivals: FxHashMap::default(),
            copies: FxHashMap::default(),
            request: 0,
        }
    }

    fn credit_signals(&mut self, event: EventId) {
        for (at, completes) in self.signalled.drain(..) {
            let [open, complete] = self.phases.entry((at.block, at.offset)).or_default();
            if open.last() != Some(&event) && open.len() < MAX_CAUSES {
                open.push(event);
            }
            if completes {
                *complete = std::mem::take(open);
            }
        }
    }
}

impl Probed<'_> {
    #[cold]
    pub fn note_signal(&mut self, mbarrier: SharedPointer, completes: bool) {
        if self.probe.is_recording() {
            self.releases.signalled.push((mbarrier, completes));
        }
    }

    #[cold]
    pub fn note_arrival(&mut self, barrier: Barrier, is_last: bool) {
        self.releases.arrival = Some((barrier, is_last));
    }

    pub(super) fn intend(&mut self, intent: Option<Intent>) {
        self.releases.credit_signals(self.releases.request);
        self.intent = intent;
    }

    fn add(&self, event: Event) -> EventId {
        self.probe.on_timeline(|timeline| timeline.add(event))
    }

    /// An instruction that has failed is shown too.
    pub(super) fn record(&mut self, issue: &Issue, ended: &Result<Flow, Fault>) {
        let (warp, site) = (issue.actor as usize, issue.site);
        let Some(Intent { kind, label, role }) = self.intent.take() else { return };
        let (track, is_done) = (self.track(warp), matches!(ended, Ok(Flow::Next) | Err(_)));
        let arrival = self.releases.arrival.take();
        if let Some((barrier, is_last)) = arrival.filter(|arrival| arrival.1 || is_done) {
            let verb = if is_last { "is the last to arrive at" } else { "arrives at" };
            let id = self.add(Event::new(track, kind, site, format!("{verb} {label}")));
            self.releases.last_arrivals.insert(barrier, id);
        }
        if !is_done || arrival.is_some() {
            return;
        }
        let (groups, is_request) = (&mut self.releases.groups[warp], label == CANCELS);
        let mut event = Event::new(track, kind, site, label);
        match &role {
            Role::Commits(unit) => {
                let Groups { open, committed } = &mut groups[*unit as usize];
                committed.push_back(open.take());
                committed.drain(..committed.len().saturating_sub(MAX_CAUSES));
                return;
            }
            Role::AwaitsGroups(unit, pending) => {
                let committed = &mut groups[*unit as usize].committed;
                let awaited = committed.len().saturating_sub(*pending as usize);
                event = event.after(committed.drain(..awaited).flatten());
                if event.causes.is_empty() {
                    return;
                }
            }
            Role::Follows(unit) => event = event.after(groups[*unit as usize].open),
            Role::AwaitsPhase(at) => {
                let phases = self.releases.phases.get(&(at.block, at.offset));
                event = event.after(phases.into_iter().flat_map(|phases| &phases[1]).copied());
            }
            Role::Passes(barrier) => {
                event.label = format!("passes {}", event.label).into();
                event = event.after(self.releases.last_arrivals.get(barrier).copied());
            }
            Role::None | Role::Joins(_) | Role::Fills { .. } => {}
        }
        let event = self.add(event);
        self.releases.credit_signals(event);
        match role {
            Role::Joins(unit) => self.releases.groups[warp][unit as usize].open = Some(event),
            Role::Fills { buffer, byte, holds } if ended.is_ok() => {
                let key = (issue.block, buffer.clone());
                let copies = self.releases.copies.entry(key).or_default();
                let (step, slot) = (copies.to_string(), byte / (self.copied as u32).max(1));
                *copies += 1;
                let fill = Fill { event, track, buffer, step, slot, holds };
                self.probe.on_timeline(|timeline| timeline.add_fill(fill));
            }
            _ if is_request => self.releases.request = event,
            _ => {}
        }
    }

    /// For a run that has ended early.
    pub fn record_waiters(&self, warps: &[Warp]) {
        let program = self.program;
        for (number, warp) in warps.iter().enumerate() {
            for path in &warp.paths {
                let what = match path.wait {
                    None => continue,
                    Some(Wait::Mbarrier { mbarrier, .. }) => mbarrier::name(program, mbarrier),
                    Some(Wait::NamedBarrier(id)) => format!("barrier {id}"),
                    Some(Wait::ClusterBarrier) => "the cluster's barrier".to_owned(),
                    Some(Wait::TmemColumns(_) | Wait::Peer(_)) => "tensor memory".to_owned(),
                    Some(Wait::Registers { .. }) => "registers".to_owned(),
                    Some(Wait::Lanes(_) | Wait::Warpgroup | Wait::Scope | Wait::Signal) => {
                        "other threads".to_owned()
                    }
                };
                let site = program.instructions.get(path.pc).map_or(program.site, |next| next.site);
                let label = format!("still waits for {what}");
                self.add(Event::new(self.track(number), EventKind::Stuck, site, label));
            }
        }
    }
}
