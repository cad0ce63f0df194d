//! Puts grid steps, DMAs, waits and tile operations on the timeline.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Compute, Matmul, Op, Place};

use super::Probed;
use crate::probe::{Event, EventId, EventKind, Fill, Track};
use crate::tpu::events::{Frame, Staged, Transfer};
use crate::tpu::memory::{AllocationId, Memory, View};

/// A semaphore remembers only so many of the signals that no wait has taken.
const MAX_SIGNALS: usize = 1 << 10;

/// For each semaphore, oldest first: an event, its line, and what is left of its signal.
pub(super) type Signals = FxHashMap<(AllocationId, i64), VecDeque<(EventId, SiteId, i64)>>;

fn key(semaphore: &View) -> (AllocationId, i64) {
    (semaphore.allocation, semaphore.rows().next().unwrap_or_default())
}

impl Probed<'_> {
    pub(super) fn record_dma(&mut self, transfer: &Transfer, memory: &Memory) {
        let &Transfer { site, source, target, semaphore, send_semaphore, amount, .. } = transfer;
        let [from, to] =
            [source, target].map(|view| format!("{}{}", memory.name(view), view.region()));
        let label =
            match (transfer.pipeline.is_some(), self.buffers.contains_key(&target.allocation)) {
                (true, true) => format!("fetches {from}"),
                (true, false) => format!("writes back {to}"),
                (false, _) => format!("copies {from} to {to}"),
            };
        let event = self.add(Event::new(self.track(self.core), EventKind::Copy, site, label));
        for semaphore in send_semaphore.into_iter().chain([semaphore]) {
            self.credit(semaphore, (event, site, amount));
        }
    }

    pub(super) fn record_instruction(&mut self, frame: Frame, memory: &Memory) {
        let name = |place: &Place| memory.name(&frame.references[place.reference.0]);
        let (kind, label) = match &frame.instruction.op {
            Op::Load { place, .. } => (EventKind::Access, format!("reads {}", name(place))),
            Op::Store { place, .. } => (EventKind::Access, format!("writes {}", name(place))),
            Op::Compute { function: Compute::Matmul(Matmul { m, k, n, .. }), .. } => {
                (EventKind::Mma, format!("multiplies {m} x {k} by {k} x {n}"))
            }
            _ => return,
        };
        self.add(Event::new(self.track(self.core), kind, self.site, label));
    }

    pub(super) fn track(&self, core: u32) -> Track {
        Track::of(&self.topology.actor(core, Vec::new())).expect("a core has a track")
    }

    fn add(&self, event: Event) -> EventId {
        self.probe.on_timeline(|timeline| timeline.add(event))
    }

    fn credit(&mut self, semaphore: &View, signal: (EventId, SiteId, i64)) {
        let signals = self.signals.entry(key(semaphore)).or_default();
        signals.push_back(signal);
        signals.drain(..signals.len().saturating_sub(MAX_SIGNALS));
    }

    fn semaphore_name(&self, semaphore: &View) -> String {
        let tracked = self.buffers.get(&semaphore.allocation);
        format!("{}{}", tracked.map_or("a semaphore", |it| &it.buffer.name), semaphore.region())
    }

    pub(super) fn record_signal(&mut self, site: SiteId, semaphore: &View, amount: i64) {
        let label = format!("signals {}", self.semaphore_name(semaphore));
        let event = self.add(Event::new(self.track(self.core), EventKind::Signal, site, label));
        self.credit(semaphore, (event, site, amount));
    }

    /// A wait of the pipeline's takes the line of the copy that it waits for.
    pub(super) fn record_wait(&mut self, semaphore: &View, mut amount: i64) {
        let label = format!("has waited for {}", self.semaphore_name(semaphore));
        let mut event = Event::new(self.track(self.core), EventKind::Wait, self.site, label);
        let signals = self.signals.entry(key(semaphore)).or_default();
        while let Some((cause, site, left)) = signals.front_mut().filter(|_| amount > 0) {
            event.causes.push(*cause);
            if self.site == SiteId::UNKNOWN {
                event.site = *site;
            }
            let taken = amount.min((*left).max(0));
            (amount, *left) = (amount - taken, *left - taken);
            if *left <= 0 {
                signals.pop_front();
            }
        }
        self.add(event);
    }

    pub(super) fn record_stuck(&mut self, core: u32, site: SiteId, semaphore: &View) {
        let label = format!("still waits for {}", self.semaphore_name(semaphore));
        self.add(Event::new(self.track(core), EventKind::Stuck, site, label));
    }

    pub(super) fn record_step(&mut self, step: &[u64], windows: &[Staged]) {
        let (track, step) = (self.track(self.core), format!("{step:?}"));
        let event =
            self.add(Event::new(track, EventKind::Step, self.call_site, format!("step {step}")));
        for &Staged { ref buffers, active, block } in windows {
            let buffer = self.buffers[&buffers[active]].buffer.name.clone();
            let (step, slot, holds) = (step.clone(), active as u32, format!("{block:?}"));
            let fill = Fill { event, track, buffer, step, slot, holds };
            self.probe.on_timeline(|timeline| timeline.add_fill(fill));
        }
    }
}
