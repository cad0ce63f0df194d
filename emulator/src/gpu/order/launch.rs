//! Races between clusters, which can meet only in global memory.
//!
//! Clusters that run side by side log their accesses, and nothing orders those of two of them.
//! Clusters that talk take turns, and each access is judged at once, with the help of `channels`.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Device;

use super::channels::Channels;
use super::{Conflict, Found, Hazard, Order, Place, Side, Stamp, Stream};
use crate::gpu::access::{Access, Route};
use crate::shadow::{GRANULE, History, Shadow, granules, supersede};

/// A buffer's number goes above these bits of a granule's.
const BUFFER_SHIFT: u32 = 40;
/// How many clusters' reads of one byte are remembered, or their atomics.
const REMEMBERED_CLUSTERS: usize = 4;
/// The end of an access that no signal ever covers.
const NEVER: Stamp = Stamp { timeline: 0, epoch: u32::MAX };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::gpu) struct ClusterId {
    pub device: u32,
    pub number: u64,
}

/// A conflict, with the cluster of each of its sides.
pub(in crate::gpu) struct Crossing {
    pub conflict: Conflict,
    pub clusters: [ClusterId; 2],
}

/// A cluster's accesses to global memory since it last published, and whether each is atomic.
#[derive(Default)]
pub(in crate::gpu) struct Touches(Vec<(Side, bool, usize, Range<usize>)>);

impl Touches {
    fn add(&mut self, side: Side, atomic: bool, buffer: usize, bytes: Range<usize>) {
        match self.0.last_mut() {
            Some((last, was_atomic, last_buffer, range))
                if (*last, *was_atomic, *last_buffer) == (side, atomic, buffer)
                    && (range.start..=range.end).contains(&bytes.start) =>
            {
                range.end = range.end.max(bytes.end);
            }
            _ => self.0.push((side, atomic, buffer, bytes)),
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Record {
    cluster: ClusterId,
    side: Side,
    atomic: bool,
    /// For a new write, whether it left the bytes as they were. For a remembered one, whether
    /// another cluster had written the same from the same line, so that either will do for a reader.
    silent: bool,
    /// When it is over, on the timelines of its own cluster.
    done: Stamp,
}

pub(in crate::gpu) struct LaunchOrder {
    pub(super) channels: Channels,
    accesses: Accesses,
}

struct Accesses {
    devices: Device,
    shadow: Shadow<Record>,
    /// By cluster, timeline and buffer, the latest access to another device's memory, and its offset.
    visits: FxHashMap<(ClusterId, u32, usize), (Record, usize)>,
    found: Found,
    crossings: Vec<Crossing>,
}

impl Order {
    /// `changed` is `None` for a read.
    pub(super) fn touch(
        &mut self,
        access: Access,
        changed: Option<bool>,
        buffer: usize,
        bytes: Range<usize>,
    ) {
        let (side, atomic) = (Side::new(access, changed.is_some()), access.atomic);
        let now = self.now(access.actor);
        let Some(link) = &mut self.link else {
            return self.touches.add(side, atomic, buffer, bytes);
        };
        if atomic && access.route == Route::Generic {
            self.signalling.note(buffer, bytes.start, changed);
        }
        let done = Stream::of(access.actor, access.route, side.writes)
            .map_or(now, |stream| *self.streams.open(stream));
        let silent = changed == Some(false);
        let new = Record { cluster: link.cluster, side, atomic, silent, done };
        let (clock, streams) = (&self.warps[access.actor as usize].clock, &self.streams);
        let LaunchOrder { channels, accesses } = &mut *link.launch;
        accesses.admit(new, buffer, bytes, |old| {
            channels.covers(old.cluster, old.done, |channel| streams.heard(channel, clock))
        });
    }
}

impl LaunchOrder {
    /// `devices` is the place of any one of them.
    pub fn new(devices: Device) -> LaunchOrder {
        let (shadow, visits, found, crossings) = Default::default();
        let accesses = Accesses { devices, shadow, visits, found, crossings };
        LaunchOrder { channels: Channels::new(devices.count), accesses }
    }

    /// `is_unchanged` tells whether the cluster's writes leave some bytes of a buffer as they are.
    pub fn publish(
        &mut self,
        cluster: ClusterId,
        touches: Touches,
        is_unchanged: impl Fn(usize, Range<usize>) -> bool,
    ) {
        for (side, atomic, buffer, bytes) in touches.0 {
            let silent = side.writes && is_unchanged(buffer, bytes.clone());
            let new = Record { cluster, side, atomic, silent, done: NEVER };
            self.accesses.admit(new, buffer, bytes, |_| false);
        }
    }

    /// A device need not wait for every signal that it is sent.
    pub(super) fn excuse_signal(&mut self, cluster: ClusterId, timeline: usize, buffer: usize) {
        self.accesses.visits.remove(&(cluster, timeline as u32, buffer));
    }

    pub fn take_crossings(&mut self) -> Vec<Crossing> {
        std::mem::take(&mut self.accesses.crossings)
    }

    /// The accesses to a device's memory that it did not wait for before it exited.
    pub fn finish(self) -> Vec<Crossing> {
        let LaunchOrder { channels, accesses } = self;
        let mut visits = Vec::from_iter(accesses.visits);
        visits.sort_by_key(|visit| visit.0);
        let unawaited = visits.into_iter().filter(|&((_, _, buffer), (visit, _))| {
            !channels.precedes_exit(visit.cluster, visit.done, accesses.devices.owner(buffer))
        });
        let mut found = Found::default();
        let crossings = unawaited.filter_map(|((cluster, _, buffer), (visit, offset))| {
            let (hazard, place) = (Hazard::OutlivesOwner, Place::Global { buffer, offset });
            found.add(Conflict { hazard, place, at: visit.side, other: None });
            Some(Crossing { conflict: found.new.pop()?, clusters: [cluster; 2] })
        });
        crossings.collect()
    }
}

impl Accesses {
    /// `is_over` tells whether another cluster's access is ordered before `new`.
    fn admit(
        &mut self,
        new: Record,
        buffer: usize,
        bytes: Range<usize>,
        is_over: impl Fn(&Record) -> bool,
    ) {
        if self.devices.owner(buffer) != new.cluster.device as usize {
            self.visits.insert((new.cluster, new.done.timeline, buffer), (new, bytes.start));
        }
        let Accesses { shadow, found, crossings, .. } = self;
        let first = (buffer as u64) << BUFFER_SHIFT;
        let granules = granules(bytes.start as u64, bytes.len())
            .map(|(granule, mask)| (first + granule, mask));
        shadow.update(new, granules, |granule, mask, history| {
            advance(history, new, mask, |old, cells| {
                if is_over(old) {
                    return;
                }
                let offset = (granule - first) as usize * GRANULE + cells.trailing_zeros() as usize;
                let is_near = old.cluster.device == new.cluster.device;
                found.add(Conflict {
                    hazard: if is_near { Hazard::OtherCluster } else { Hazard::OtherDevice },
                    place: Place::Global { buffer, offset },
                    at: new.side,
                    other: Some(old.side),
                });
                let clusters = [new.cluster, old.cluster];
                crossings.extend(found.new.pop().map(|conflict| Crossing { conflict, clusters }));
            });
        });
    }
}

/// Passes `check` each access of another cluster that must be over before `new`, with its cells.
fn advance(
    history: &mut History<Record>,
    new: Record,
    mask: u16,
    mut check: impl FnMut(&Record, u16),
) {
    let has_twin = new.silent
        && history.iter().any(|(old, cells)| {
            cells & mask == mask
                && (old.cluster != new.cluster || old.silent)
                && (old.side.writes, old.side.site) == (true, new.side.site)
        });
    let others =
        history.iter().filter(|(old, cells)| cells & mask != 0 && old.cluster != new.cluster);
    for (old, cells) in others.clone().filter(|_| !has_twin) {
        let excludes = new.side.writes || (old.side.writes && !old.silent);
        if excludes && !(old.atomic && new.atomic) {
            check(old, cells & mask);
        }
    }
    // Of accesses that do not exclude each other, a few from different clusters are enough to keep.
    let is_alike = |old: &Record| (old.side.writes, old.atomic) == (new.side.writes, new.atomic);
    let alike = others.filter(|(old, _)| is_alike(old));
    let surplus = alike.map(|(old, _)| old.cluster).nth(REMEMBERED_CLUSTERS - 1);
    let replaces_all = new.side.writes && !new.atomic;
    supersede(history, Record { silent: has_twin && !new.atomic, ..new }, mask, |old| {
        replaces_all
            || (is_alike(old) && (old.cluster == new.cluster || Some(old.cluster) == surplus))
    });
}
