//! What the clusters of a launch share, which is global memory.
//!
//! Clusters that may synchronise take turns, and borrow all this to judge their accesses at once.
//! Those that cannot run side by side and log theirs, and nothing orders those of two of them.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::causality::{Causality, Node};
use super::knowledge::Knowledge;
use super::proof::{Doubt, Doubts};
use super::proof_polls::Logs;
use super::record::{Record, execution_of, side_of};
use super::timelines::Own;
use super::words::Words;
use super::{Conflict, Found, Hazard, Place, Rules, Side};
use crate::check::Epoch;
use crate::check::shadow::{GRANULE, History, Shadow, granules, supersede};
use crate::gpu::machine::{ClusterId, block_id};
use crate::{Actor, Finding};
use tilesim_isa::gpu::Device;

/// A buffer's number goes above these bits of a granule's.
const BUFFER_SHIFT: u32 = 40;

/// A cluster's accesses to global memory since it last published.
#[derive(Default)]
pub struct AccessLog(Vec<(Side, usize, Range<usize>)>);

impl AccessLog {
    #[inline]
    pub(super) fn add(&mut self, side: Side, buffer: usize, bytes: Range<usize>) {
        match self.0.last_mut() {
            Some((last, last_buffer, range))
                if (*last, *last_buffer) == (side, buffer)
                    && (range.start..=range.end).contains(&bytes.start) =>
            {
                range.end = range.end.max(bytes.end);
            }
            _ => self.0.push((side, buffer, bytes)),
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Logged {
    side: Side,
    /// For a new write, whether it left the bytes as they were. For a remembered one, whether
    /// another cluster had written the same from the same line, so that either will do for a reader.
    is_silent: bool,
    /// Whether it has replaced the record of an earlier access.
    is_later: bool,
}

pub struct LaunchRaces {
    /// The place of any one of them.
    devices: Device,
    pub(super) shadow: Shadow<Record>,
    pub(super) words: Words,
    pub(super) causality: Causality,
    pub(super) found: Found,
    pub(super) logs: Logs,
    pub doubts: Doubts,
    logged: Shadow<Logged>,
    /// By cluster, timeline and buffer, the latest access to another device's memory.
    remote: FxHashMap<(u32, u32, usize), (Epoch, Side, usize)>,
    /// By device, what its warps knew when they exited.
    exits: Vec<Knowledge>,
}

impl LaunchRaces {
    pub fn new(rules: &Rules) -> LaunchRaces {
        let (shadow, words, found, logs, doubts, logged, remote) = Default::default();
        let (devices, causality) =
            (rules.program.device, Causality::new(rules.warps_per_cluster()));
        let exits = vec![Knowledge::default(); devices.count];
        LaunchRaces {
            devices,
            shadow,
            words,
            causality,
            found,
            logs,
            doubts,
            logged,
            remote,
            exits,
        }
    }

    pub fn record_bytes(&self) -> usize {
        let remote = self.remote.capacity() * 2 * size_of::<Record>();
        self.shadow.bytes()
            + self.logged.bytes()
            + self.causality.bytes()
            + self.logs.bytes()
            + remote
    }

    /// `is_unchanged` tells whether the cluster's writes leave some bytes of a buffer as they are.
    pub fn publish(&mut self, log: AccessLog, is_unchanged: impl Fn(usize, Range<usize>) -> bool) {
        for (side, buffer, bytes) in log.0 {
            if self.is_remote(side.cluster, buffer) {
                // No cluster of this launch can hear of it.
                let never = Epoch { timeline: 0, time: u32::MAX };
                self.remote.insert((side.cluster, 0, buffer), (never, side, bytes.start));
            }
            let new = Logged {
                side,
                is_silent: side.writes && is_unchanged(buffer, bytes.clone()),
                is_later: false,
            };
            let (first, devices) = ((buffer as u64) << BUFFER_SHIFT, self.devices.count as u32);
            let granules = granules(bytes.start as u64, bytes.len())
                .map(|(granule, mask)| (first + granule, mask));
            self.logged.update(new, granules, |granule, mask, history| {
                let is_sure = advance(history, new, mask, |other, cells| {
                    let offset =
                        (granule - first) as usize * GRANULE + cells.trailing_zeros() as usize;
                    let is_near = other.cluster % devices == side.cluster % devices;
                    let hazard = if is_near { Hazard::OtherCluster } else { Hazard::OtherDevice };
                    let place = Place::Global { buffer, offset };
                    self.found.add(Conflict { hazard, place, at: side, other: Some(other) });
                });
                if !is_sure {
                    self.doubts.add(Doubt::Twin, side.site, side.site);
                }
                true
            });
        }
    }

    #[inline]
    fn is_remote(&self, cluster: u32, buffer: usize) -> bool {
        self.devices.count > 1
            && self.devices.owner(buffer) != cluster as usize % self.devices.count
    }

    #[inline]
    pub(super) fn note_remote(&mut self, record: &Record, buffer: usize, offset: usize) {
        if self.is_remote(record.by.cluster, buffer) {
            let end = execution_of(record);
            self.remote
                .insert((record.by.cluster, end.timeline, buffer), (end, side_of(record), offset));
        }
    }

    /// A device need not wait for every signal that it is sent.
    pub(super) fn excuse_signal(&mut self, cluster: u32, warp: u32, buffer: usize) {
        self.remote.remove(&(cluster, Own::Issued.at(warp, 0).timeline, buffer));
    }

    pub(super) fn note_exit(&mut self, cluster: u32, known: Node, causality: &mut Causality) {
        if self.devices.count > 1 {
            let exit = &mut self.exits[cluster as usize % self.devices.count].node;
            *exit = causality.join(*exit, known);
        }
    }

    /// Finds the accesses to a device's memory that do not happen before its exit.
    pub fn finish(&mut self) {
        let mut remote = Vec::from_iter(self.remote.drain());
        remote.sort_by_key(|access| access.0);
        for ((cluster, _, buffer), (end, at, offset)) in remote {
            if !self.causality.has_executed(&self.exits[self.devices.owner(buffer)], cluster, end) {
                let (hazard, place) = (Hazard::OutlivesOwner, Place::Global { buffer, offset });
                self.found.add(Conflict { hazard, place, at, other: None });
            }
        }
    }

    /// `rules` are those of any device.
    pub fn take_findings(&mut self, rules: &Rules) -> impl Iterator<Item = Finding> {
        let actor = |side: Side| {
            let (ClusterId { device, number }, warps) =
                (rules.cluster(side.cluster), rules.warps_per_block);
            let block = block_id(&rules.program.shape, number, side.warp / warps);
            let mut actor = Actor::Warp { block, warp: side.warp % warps };
            if rules.program.device.count > 1 {
                actor.place_on(device as usize);
            }
            actor
        };
        self.found.new.drain(..).map(move |conflict| conflict.into_finding(rules, actor))
    }
}

/// Passes `conflict` each access of another cluster that `new` conflicts with, and its cells.
/// Returns false if twins leave it open what an access sees or leaves.
fn advance(
    history: &mut History<Logged>,
    new: Logged,
    mask: u16,
    mut conflict: impl FnMut(Side, u16),
) -> bool {
    let is_own = |old: &Logged| old.side.cluster == new.side.cluster;
    let has_twin = new.is_silent
        && history.iter().any(|(old, cells)| {
            cells & mask == mask
                && (!is_own(old) || old.is_silent)
                && (old.side.writes, old.side.site) == (true, new.side.site)
        });
    let others = history.iter().filter(|(old, cells)| cells & mask != 0 && !is_own(old));
    for (old, cells) in others.clone().filter(|_| !has_twin) {
        if new.side.writes || (old.side.writes && !old.is_silent) {
            conflict(old.side, cells & mask);
        }
    }
    let mut earlier = history.iter().filter(|(_, cells)| cells & mask != 0).map(|(old, _)| old);
    let is_later =
        !has_twin && earlier.clone().any(|old| old.is_later || old.side.site != new.side.site);
    let is_sure = match has_twin {
        true => earlier.all(|old| old.side.writes && !old.is_later),
        false => earlier.all(|old| !old.is_silent),
    };
    // With the reads of two clusters kept, any writer finds one that is not its own.
    let mut readers = others.filter(|(old, cells)| !old.side.writes && cells & mask == mask);
    let first = readers.next().map(|(old, _)| old.side.cluster);
    supersede(
        history,
        Logged { is_silent: has_twin, is_later: is_later && new.side.writes, ..new },
        mask,
        |old| {
            new.side.writes
                || (!old.side.writes
                    && (is_own(old) || first.is_some_and(|first| first != old.side.cluster)))
        },
    );
    is_sure
}
