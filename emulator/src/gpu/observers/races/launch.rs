//! Races between clusters, which share only global memory.
//!
//! Clusters that run side by side log their accesses, and nothing orders those of two of them.
//! Clusters that synchronise take turns, and each access is judged at once against `sync_variables`.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::{Device, Program};

use super::sync_variables::SyncVariables;
use super::{Conflict, Found, Hazard, Place, Races, Side};
use crate::check::shadow::{GRANULE, History, Shadow, granules, supersede};
use crate::check::{self, Epoch};
use crate::gpu::machine::{Access, ClusterId, Effect, Route, block_id, warps_per_block};
use crate::{AccessKind, Actor, Finding};

/// A buffer's number goes above these bits of a granule's.
const BUFFER_SHIFT: u32 = 40;
/// How many clusters' reads of one byte are remembered, or their atomics.
const REMEMBERED_CLUSTERS: usize = 4;
/// The end of an access that no release ever covers.
const NEVER: Epoch = Epoch { timeline: 0, time: u32::MAX };

/// A cluster's accesses to global memory since it last published, and whether each is atomic.
#[derive(Default)]
pub struct AccessLog(Vec<(Side, bool, usize, Range<usize>)>);

impl AccessLog {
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

/// It ends on a timeline of its own cluster.
type Record = check::Record<Author>;

/// Flat, because a launch keeps very many.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Author {
    device: u32,
    cluster: u64,
    warp: u32,
    route: Route,
    site: SiteId,
    /// For a new write, whether it left the bytes as they were. For a remembered one, whether
    /// another cluster had written the same from the same line, so that either will do for a reader.
    is_silent: bool,
}

fn record(cluster: ClusterId, side: Side, is_atomic: bool, is_silent: bool, end: Epoch) -> Record {
    let Side { warp, route, writes, site } = side;
    let by =
        Author { device: cluster.device, cluster: cluster.number, warp, route, site, is_silent };
    Record { by, kind: if writes { AccessKind::Write } else { AccessKind::Read }, is_atomic, end }
}

fn cluster_of(record: &Record) -> ClusterId {
    ClusterId { device: record.by.device, number: record.by.cluster }
}

fn side_of(record: &Record) -> Side {
    let Author { warp, route, site, .. } = record.by;
    Side { warp, route, writes: record.writes(), site }
}

pub struct LaunchRaces {
    pub(super) variables: SyncVariables,
    accesses: Accesses,
}

struct Accesses {
    devices: Device,
    shadow: Shadow<Record>,
    /// By cluster, timeline and buffer, the latest access to another device's memory, and its offset.
    remote: FxHashMap<(ClusterId, u32, usize), (Record, usize)>,
    found: Found,
    /// The clusters of the two sides of each new conflict.
    clusters: Vec<[ClusterId; 2]>,
}

impl Races<'_> {
    pub(super) fn pass_to_launch(
        &mut self,
        access: Access,
        effect: Effect,
        buffer: usize,
        bytes: Range<usize>,
    ) {
        let side = Side::new(access, effect.writes());
        if self.launch.is_none() {
            return self.log.add(side, access.atomic, buffer, bytes);
        }
        if access.atomic && access.route == Route::Generic {
            self.ordered_accesses.note(buffer, bytes.start, effect);
        }
        let is_silent = effect == Effect::SilentWrite;
        let new = record(self.cluster, side, access.atomic, is_silent, self.end_of(side));
        let clock = &self.warps[access.actor as usize].agent.clock;
        let acquired = |variable| self.timelines.acquired(variable, clock);
        if let Some(LaunchRaces { variables, accesses }) = self.launch.as_deref_mut() {
            accesses.admit(new, buffer, bytes, |old| {
                variables.cover(cluster_of(old), old.end, acquired)
            });
        }
    }
}

impl LaunchRaces {
    /// `devices` is the place of any one of them.
    pub fn new(devices: Device) -> LaunchRaces {
        let (shadow, remote, found, clusters) = Default::default();
        let accesses = Accesses { devices, shadow, remote, found, clusters };
        LaunchRaces { variables: SyncVariables::new(devices.count), accesses }
    }

    pub fn record_bytes(&self) -> usize {
        let Accesses { shadow, remote, .. } = &self.accesses;
        shadow.bytes() + remote.capacity() * 2 * size_of::<Record>() + self.variables.bytes
    }

    /// `is_unchanged` tells whether the cluster's writes leave some bytes of a buffer as they are.
    pub fn publish(
        &mut self,
        cluster: ClusterId,
        log: AccessLog,
        is_unchanged: impl Fn(usize, Range<usize>) -> bool,
    ) {
        for (side, atomic, buffer, bytes) in log.0 {
            let is_silent = side.writes && is_unchanged(buffer, bytes.clone());
            let new = record(cluster, side, atomic, is_silent, NEVER);
            self.accesses.admit(new, buffer, bytes, |_| false);
        }
    }

    /// A device need not wait for every signal that it is sent.
    pub(super) fn excuse_signal(&mut self, cluster: ClusterId, timeline: usize, buffer: usize) {
        self.accesses.remote.remove(&(cluster, timeline as u32, buffer));
    }

    /// Finds the accesses to a device's memory that do not happen before its exit.
    pub fn finish(&mut self) {
        let LaunchRaces { variables, accesses } = self;
        let mut remote = Vec::from_iter(accesses.remote.drain());
        remote.sort_by_key(|access| access.0);
        for ((cluster, _, buffer), (record, offset)) in remote {
            if !variables.precede_exit(cluster, record.end, accesses.devices.owner(buffer)) {
                let (hazard, place) = (Hazard::OutlivesOwner, Place::Global { buffer, offset });
                accesses.found.add(Conflict { hazard, place, at: side_of(&record), other: None });
                accesses.clusters.resize(accesses.found.new.len(), [cluster; 2]);
            }
        }
    }

    /// `program` is that of any device.
    pub fn take_findings(&mut self, program: &Program) -> impl Iterator<Item = Finding> {
        let warps = warps_per_block(&program.shape) as u32;
        let actor = move |cluster: ClusterId, side: Side| {
            let block = block_id(&program.shape, cluster.number, side.warp / warps);
            let mut actor = Actor::Warp { block, warp: side.warp % warps };
            if program.device.count > 1 {
                actor.place_on(cluster.device as usize);
            }
            actor
        };
        let Accesses { found, clusters, .. } = &mut self.accesses;
        found.new.drain(..).zip(clusters.drain(..)).map(move |(conflict, [own, other])| {
            let actors =
                [actor(own, conflict.at), actor(other, conflict.other.unwrap_or(conflict.at))];
            conflict.into_finding(program, actors)
        })
    }
}

impl Accesses {
    /// `happens_before` tells whether another cluster's access does so for `new`.
    fn admit(
        &mut self,
        new: Record,
        buffer: usize,
        bytes: Range<usize>,
        happens_before: impl Fn(&Record) -> bool,
    ) {
        let cluster = cluster_of(&new);
        if self.devices.owner(buffer) != cluster.device as usize {
            self.remote.insert((cluster, new.end.timeline, buffer), (new, bytes.start));
        }
        let Accesses { shadow, found, clusters, .. } = self;
        let first = (buffer as u64) << BUFFER_SHIFT;
        let granules = granules(bytes.start as u64, bytes.len())
            .map(|(granule, mask)| (first + granule, mask));
        shadow.update(new, granules, |granule, mask, history| {
            advance(history, new, mask, |old, cells| {
                if happens_before(old) {
                    return;
                }
                let offset = (granule - first) as usize * GRANULE + cells.trailing_zeros() as usize;
                let is_near = old.by.device == cluster.device;
                found.add(Conflict {
                    hazard: if is_near { Hazard::OtherCluster } else { Hazard::OtherDevice },
                    place: Place::Global { buffer, offset },
                    at: side_of(&new),
                    other: Some(side_of(old)),
                });
                clusters.resize(found.new.len(), [cluster, cluster_of(old)]);
            });
        });
    }
}

/// Passes `check` each access of another cluster that must happen before `new`, with its cells.
fn advance(
    history: &mut History<Record>,
    new: Record,
    mask: u16,
    mut check: impl FnMut(&Record, u16),
) {
    let is_own = |old: &Record| cluster_of(old) == cluster_of(&new);
    let has_twin = new.by.is_silent
        && history.iter().any(|(old, cells)| {
            cells & mask == mask
                && (!is_own(old) || old.by.is_silent)
                && (old.writes(), old.by.site) == (true, new.by.site)
        });
    let others = history.iter().filter(|(old, cells)| cells & mask != 0 && !is_own(old));
    for (old, cells) in others.clone().filter(|_| !has_twin) {
        if old.conflicts_with(new.kind, new.is_atomic) && (new.writes() || !old.by.is_silent) {
            check(old, cells & mask);
        }
    }
    // Of accesses that do not conflict, a few from different clusters are enough to keep.
    let is_alike = |old: &Record| (old.kind, old.is_atomic) == (new.kind, new.is_atomic);
    let alike = others.filter(|(old, _)| is_alike(old));
    let surplus = alike.map(|(old, _)| cluster_of(old)).nth(REMEMBERED_CLUSTERS - 1);
    let replaces_all = new.writes() && !new.is_atomic;
    let by = Author { is_silent: has_twin && !new.is_atomic, ..new.by };
    supersede(history, Record { by, ..new }, mask, |old| {
        replaces_all || (is_alike(old) && (is_own(old) || Some(cluster_of(old)) == surplus))
    });
}
