//! The order of a run's copies, MMAs, waits and grid steps, and what released what.

use std::collections::VecDeque;

use serde::Serialize;
use smallvec::SmallVec;
use tilesim_isa::{SiteId, Sites};

use crate::Actor;

/// Beyond this many, the oldest are dropped. They take about 250 MB.
const MAX_EVENTS: usize = 1 << 21;

/// Counts a run's events from 0.
pub type EventId = u64;

#[derive(Default)]
pub struct Timeline {
    pub sites: Sites,
    /// How many of the first events are no longer here.
    pub dropped: u64,
    events: VecDeque<Event>,
    fills: VecDeque<Fill>,
}

/// A warp, a core or a subcore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Track {
    /// Absent if there is only one.
    pub device: Option<u32>,
    /// Absent on a TPU.
    pub block: Option<[u32; 3]>,
    pub sparse_core: Option<u32>,
    /// Absent for a scalar subcore.
    pub number: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub track: Track,
    pub kind: EventKind,
    pub site: SiteId,
    pub label: Box<str>,
    /// How many like it came in a row.
    pub count: u32,
    /// What it had to wait for.
    pub causes: SmallVec<[EventId; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Copy,
    Mma,
    /// A load or a store.
    Access,
    Signal,
    /// A wait that has ended.
    Wait,
    /// A wait that had not ended when the run did.
    Stuck,
    /// A barrier of whole warps.
    Barrier,
    Step,
}

/// What one slot of a pipeline's buffer holds at a step.
#[derive(Clone, Debug)]
pub struct Fill {
    pub event: EventId,
    pub track: Track,
    pub buffer: String,
    /// A TPU's grid step, or how many copies a GPU's buffer has had before.
    pub step: String,
    pub slot: u32,
    /// The block's index, or a copy's coordinates.
    pub holds: String,
}

impl EventKind {
    pub fn moves_data(self) -> bool {
        matches!(self, EventKind::Copy | EventKind::Mma | EventKind::Access)
    }
}

impl Track {
    pub fn of(actor: &Actor) -> Option<Track> {
        let (device, actor) = actor.split();
        let device = device.map(|device| device as u32);
        let (block, sparse_core, number) = match *actor {
            Actor::Warp { block, warp } => (Some(block), None, Some(warp)),
            Actor::Core { core, .. } => (None, None, Some(core)),
            Actor::Subcore { core, subcore } => (None, Some(core), subcore),
            _ => return None,
        };
        Some(Track { device, block, sparse_core, number })
    }

    pub fn name(self) -> String {
        match (self.block, self.sparse_core, self.number) {
            (None, None, Some(core)) => format!("core {core}"),
            (Some(_), _, Some(warp)) => format!("warp {warp}"),
            (_, core, subcore) => {
                Actor::Subcore { core: core.unwrap_or_default(), subcore }.to_string()
            }
        }
    }

    /// What it is a part of.
    pub fn group(self) -> String {
        let block = self.block.map(|[x, y, z]| format!("block ({x}, {y}, {z})"));
        match (block, self.device) {
            (Some(block), Some(device)) => format!("{block} on device {device}"),
            (Some(block), None) => block,
            (None, device) => format!("device {}", device.unwrap_or_default()),
        }
    }

    /// What has memories of its own: a block, or a core.
    pub fn owner(self) -> String {
        match (self.block, self.device) {
            (Some(_), _) => self.group(),
            (None, Some(device)) => format!("{} on device {device}", self.name()),
            (None, None) => self.name(),
        }
    }
}

impl Event {
    pub(crate) fn new(track: Track, kind: EventKind, site: SiteId, label: String) -> Event {
        Event { track, kind, site, label: label.into(), count: 1, causes: SmallVec::new() }
    }

    pub(crate) fn after(mut self, causes: impl IntoIterator<Item = EventId>) -> Event {
        self.causes.extend(causes);
        self.causes.dedup();
        self
    }
}

impl Timeline {
    /// The number that the next event gets.
    pub fn end(&self) -> EventId {
        self.dropped + self.events.len() as u64
    }

    pub fn events(&self) -> impl DoubleEndedIterator<Item = (EventId, &Event)> + Clone {
        self.events.iter().enumerate().map(|(at, event)| (self.dropped + at as u64, event))
    }

    pub fn get(&self, id: EventId) -> Option<&Event> {
        self.events.get(usize::try_from(id.checked_sub(self.dropped)?).ok()?)
    }

    pub fn fills(&self) -> impl DoubleEndedIterator<Item = &Fill> + Clone {
        self.fills.iter()
    }

    pub(crate) fn add(&mut self, event: Event) -> EventId {
        let line = |event: &Event| (&self.sites[event.site].file, self.sites[event.site].line);
        let repeats = self.events.back().is_some_and(|last| {
            matches!(event.kind, EventKind::Access | EventKind::Mma)
                && (last.track, &last.label, line(last))
                    == (event.track, &event.label, line(&event))
        });
        match self.events.back_mut().filter(|_| repeats) {
            Some(last) => last.count = last.count.saturating_add(1),
            None => self.events.push_back(event),
        }
        if self.events.len() > MAX_EVENTS {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.end() - 1
    }

    pub(crate) fn add_fill(&mut self, fill: Fill) {
        self.fills.push_back(fill);
        if self.fills.len() > MAX_EVENTS / 4 {
            self.fills.pop_front();
        }
    }
}
