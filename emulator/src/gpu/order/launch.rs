//! Races between clusters, which can meet only in global memory.
//!
//! Clocks stay within a cluster, so that a large grid costs no more per block. Across clusters, an
//! access counts as ordered before another if its cluster has released anything since, and the
//! other's cluster had acquired anything before. Without atomics that is never so.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Conflict, Found, Hazard, Place, Side};
use crate::gpu::access::Access;
use crate::shadow::{GRANULE, Shadow, granules, supersede};

/// A buffer's number goes above these bits of a granule's.
const BUFFER_SHIFT: u32 = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Touch {
    side: Side,
    atomic: bool,
    /// How often its cluster had released by then, and whether it had acquired.
    releases: u64,
    has_acquired: bool,
}

/// A cluster's accesses to global memory since it last published.
#[derive(Default)]
pub(in crate::gpu) struct Touches {
    log: Vec<(Touch, usize, Range<usize>)>,
    releases: u64,
    has_acquired: bool,
}

impl Touches {
    pub(super) fn add(&mut self, access: Access, writes: bool, buffer: usize, bytes: Range<usize>) {
        let touch = Touch {
            side: Side::new(access, writes),
            atomic: access.atomic,
            releases: self.releases,
            has_acquired: self.has_acquired,
        };
        match self.log.last_mut() {
            Some((last, last_buffer, range))
                if (*last, *last_buffer) == (touch, buffer)
                    && (range.start..=range.end).contains(&bytes.start) =>
            {
                range.end = range.end.max(bytes.end);
            }
            _ => self.log.push((touch, buffer, bytes)),
        }
    }

    pub(super) fn acquire(&mut self) {
        self.has_acquired = true;
    }

    pub(super) fn release(&mut self) {
        self.releases += 1;
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.log[..])
    }

    pub fn take(&mut self) -> Touches {
        Touches { log: std::mem::take(&mut self.log), ..*self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Record {
    cluster: u64,
    touch: Touch,
    /// Whether it is a write that left the bytes as they were.
    silent: bool,
}

#[derive(Default)]
pub(in crate::gpu) struct LaunchOrder {
    shadow: Shadow<Record>,
    /// How often each cluster has released, if ever.
    releases: FxHashMap<u64, u64>,
    found: Found,
}

impl LaunchOrder {
    /// Returns new conflicts, each with the cluster of its other side. `is_unchanged` tells whether
    /// the cluster's writes leave some bytes of a buffer as they are.
    pub fn publish(
        &mut self,
        cluster: u64,
        touches: Touches,
        is_unchanged: impl Fn(usize, Range<usize>) -> bool,
    ) -> Vec<(Conflict, u64)> {
        let LaunchOrder { shadow, releases, found } = self;
        let mut conflicts = Vec::new();
        for (touch, buffer, bytes) in touches.log {
            let silent = touch.side.writes && is_unchanged(buffer, bytes.clone());
            let (new, first) = (Record { cluster, touch, silent }, (buffer as u64) << BUFFER_SHIFT);
            let granules = granules(bytes.start as u64, bytes.len())
                .map(|(granule, mask)| (first + granule, mask));
            shadow.update(new, granules, |granule, mask, history| {
                let is_twin = |old: &Record| {
                    silent && old.touch.side.writes && old.touch.side.site == touch.side.site
                };
                let has_twin = history.iter().any(|(old, cells)| {
                    cells & mask == mask && old.cluster != cluster && is_twin(old)
                });
                for (old, cells) in history
                    .iter()
                    .filter(|(old, cells)| cells & mask != 0 && old.cluster != cluster && !has_twin)
                {
                    let is_ordered = touch.has_acquired
                        && releases
                            .get(&old.cluster)
                            .is_some_and(|&count| count > old.touch.releases);
                    if (old.touch.side.writes || touch.side.writes)
                        && !(old.touch.atomic && touch.atomic)
                        && !is_ordered
                    {
                        let offset = (granule - first) as usize * GRANULE
                            + (cells & mask).trailing_zeros() as usize;
                        let place = Place::Global { buffer, offset };
                        found.add(Conflict {
                            hazard: Hazard::OtherCluster,
                            place,
                            at: touch.side,
                            other: Some(old.touch.side),
                        });
                        conflicts.extend(found.new.pop().map(|conflict| (conflict, old.cluster)));
                    }
                }
                // Of accesses that do not exclude each other, one from another cluster is enough to keep.
                let is_alike = |old: &Record| {
                    (old.touch.side.writes, old.touch.atomic) == (touch.side.writes, touch.atomic)
                };
                let kept = history
                    .iter()
                    .find(|(old, cells)| {
                        cells & mask != 0 && old.cluster != cluster && is_alike(old)
                    })
                    .map(|entry| entry.0);
                let replaces_all = touch.side.writes && !touch.atomic;
                supersede(history, Record { silent: false, ..new }, mask, |old| {
                    replaces_all || (is_alike(old) && Some(*old) != kept)
                });
            });
        }
        if touches.releases > 0 {
            releases.insert(cluster, touches.releases);
        }
        conflicts
    }
}
