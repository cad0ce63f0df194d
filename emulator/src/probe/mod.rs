//! Looks inside a run: stops it, copies its memories, and records its order.
//!
//! A probed run gives the bytes and findings of any other, but stays on the calling thread.

mod snapshot;
mod timeline;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::ByteSet;
use tilesim_isa::{Site, Sites};

pub use self::snapshot::{Barrier, Buffer, Element, Snapshot};
pub(crate) use self::snapshot::{Stretches, is_called};
pub use self::timeline::{Event, EventId, EventKind, Fill, Timeline, Track};
use crate::{Actor, Finding, Stop};

#[derive(Default)]
pub struct Probe {
    pub watches: Vec<Watch>,
    /// Says whether the run goes on.
    pub on_hit: Option<Box<dyn Fn(Hit) -> bool + Send + Sync>>,
    /// Whether a NaN or an infinity that is made from finite inputs is a finding.
    pub stops_at_nan: bool,
    history: Option<Mutex<History>>,
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Probe").field("watches", &self.watches).finish_non_exhaustive()
    }
}

/// What is absent from a watch admits every actor.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Watch {
    pub trigger: Trigger,
    pub block: Option<[u32; 3]>,
    pub warp: Option<u32>,
    pub step: Option<Vec<u64>>,
}

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    /// Before an actor runs this line, coming from another.
    Line { file: String, line: u32 },
    /// After a write to the element or, without an index, to any.
    Write { buffer: String, index: Option<Vec<u64>> },
}

pub struct Hit {
    /// The place of the watch in [`Probe::watches`].
    pub watch: usize,
    pub actor: Actor,
    pub site: Site,
    pub memory: Snapshot,
}

/// What a run leaves behind for people to look at.
#[derive(Default)]
pub struct History {
    pub timeline: Timeline,
    /// At the most telling [`Moment`] that came.
    pub memory: Option<(Moment, Arc<Snapshot>)>,
    /// For each of a GPU's global buffers, the bytes that the run has left without a value.
    pub unwritten: Vec<ByteSet>,
    /// By its line numbers, each finding with the first event after it.
    marks: FxHashMap<[u32; 2], Vec<(Finding, EventId)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// The end of the first cluster, or of a TPU's run.
    End,
    /// Just after the first finding that did not stop the run.
    Finding,
    Failure,
}

impl History {
    /// The first event after `finding` was made.
    pub fn moment_of(&self, finding: &Finding) -> EventId {
        self.mark_of(finding).unwrap_or(self.timeline.end())
    }

    fn mark_of(&self, finding: &Finding) -> Option<EventId> {
        let marks = self.marks.get(&finding.line_numbers())?;
        marks.iter().find(|mark| mark.0.is_repeated_by(finding)).map(|mark| mark.1)
    }
}

impl Watch {
    fn admits(&self, actor: &Actor) -> bool {
        let (block, warp, step) = match actor.split().1 {
            Actor::Warp { block, warp } => (Some(*block), Some(*warp), None),
            Actor::Core { grid_step, .. } => (None, None, Some(grid_step)),
            Actor::Subcore { .. } => (None, None, None),
            _ => return false,
        };
        (self.block.is_none() || self.block == block)
            && (self.warp.is_none() || self.warp == warp)
            && (self.step.is_none() || self.step.as_ref() == step)
    }
}

impl Probe {
    /// One that keeps a [`History`].
    pub fn recording() -> Probe {
        Probe { history: Some(Mutex::default()), ..Probe::default() }
    }

    pub fn has_work(&self) -> bool {
        self.stops_at_nan || self.is_recording() || !self.watches.is_empty()
    }

    pub fn take_history(&self) -> History {
        self.history().map(|mut history| std::mem::take(&mut *history)).unwrap_or_default()
    }

    fn history(&self) -> Option<MutexGuard<'_, History>> {
        Some(self.history.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.history.is_some()
    }

    pub(crate) fn begin(&self, sites: &Sites) {
        self.on_timeline(|timeline| timeline.sites.clone_from(sites));
    }

    /// Does nothing, and gives the default, unless it is recording.
    pub(crate) fn on_timeline<T: Default>(&self, change: impl FnOnce(&mut Timeline) -> T) -> T {
        self.history().map(|mut history| change(&mut history.timeline)).unwrap_or_default()
    }

    pub(crate) fn note_unwritten(&self, unwritten: &[ByteSet]) {
        self.history().iter_mut().for_each(|history| history.unwritten = unwritten.to_vec());
    }

    pub(crate) fn note_finding(&self, finding: &Finding) {
        if let Some(mut history) = self.history()
            && history.mark_of(finding).is_none()
        {
            let now = history.timeline.end();
            history.marks.entry(finding.line_numbers()).or_default().push((finding.clone(), now));
        }
    }

    /// Keeps the memory, if no earlier moment was as telling. A finding is noticed by itself.
    pub(crate) fn offer_memory(&self, moment: Option<Moment>, take: impl FnOnce() -> Snapshot) {
        let Some(mut history) = self.history() else { return };
        let moment = moment.max((!history.marks.is_empty()).then_some(Moment::Finding));
        if moment > history.memory.as_ref().map(|kept| kept.0) {
            history.memory = moment.map(|moment| (moment, Arc::new(take())));
        }
    }

    /// The watches of the line `to`, unless `from` is on it too.
    pub(crate) fn watches_entered(&self, from: &Site, to: &Site) -> Vec<usize> {
        let is_entered = |watch: &usize| {
            matches!(&self.watches[*watch].trigger, Trigger::Line { file, line }
                if to.is_at(file, *line) && !from.is_at(file, *line))
        };
        (0..self.watches.len()).filter(is_entered).collect()
    }

    /// The watches of writes to a buffer, each with its element.
    pub(crate) fn watches_of(&self, label: &str) -> impl Iterator<Item = (usize, Option<&[u64]>)> {
        self.watches.iter().enumerate().filter_map(move |(number, watch)| match &watch.trigger {
            Trigger::Write { buffer, index } if is_called(label, buffer) => {
                Some((number, index.as_deref()))
            }
            _ => None,
        })
    }

    pub(crate) fn hit(
        &self,
        watch: usize,
        actor: Actor,
        site: &Site,
        memory: impl FnOnce() -> Snapshot,
    ) -> Result<(), Stop> {
        match &self.on_hit {
            Some(on_hit) if self.watches[watch].admits(&actor) => {
                let hit = Hit { watch, actor, site: site.clone(), memory: memory() };
                if on_hit(hit) { Ok(()) } else { Err(Stop::Interrupted) }
            }
            _ => Ok(()),
        }
    }
}
