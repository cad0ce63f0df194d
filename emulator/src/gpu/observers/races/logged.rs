//! Holds the logged accesses of clusters that cannot synchronise against each other.
//!
//! Only accesses to one granule concern each other, so memory is split into shards for the threads.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;

use super::trust::Dealings;
use super::{Conflict, Found, Hazard, Place, Side};
use crate::check::shadow::{GRANULE, History, Shadow, parts, supersede};
use crate::gpu::memory::Overlay;
use crate::host::for_each_on_threads;

/// A buffer's number goes above these bits of a granule's.
const BUFFER_SHIFT: u32 = 40;
/// Stripes of so many bytes are dealt to the shards in turn.
const STRIPE_BYTES: usize = 32 << 10;
/// It is the same at any number of threads, and so is the memory that they take.
const SHARDS: usize = 128;
/// Fewer accesses are judged in less time than it takes to wake other threads.
const ACCESSES_FOR_THREADS: usize = 512;

/// A cluster's accesses to global memory since it last published.
#[derive(Default)]
pub struct AccessLog {
    /// Each with its buffer.
    pub(super) accesses: Vec<(Side, usize, Range<usize>)>,
    /// With those of its earlier turns.
    pub dealings: Dealings,
}

impl AccessLog {
    #[inline]
    pub(super) fn add(&mut self, side: Side, buffer: usize, bytes: Range<usize>) {
        match self.accesses.last_mut() {
            Some((last, last_buffer, range))
                if (*last, *last_buffer) == (side, buffer)
                    && (range.start..=range.end).contains(&bytes.start) =>
            {
                range.end = range.end.max(bytes.end);
            }
            _ => self.accesses.push((side, buffer, bytes)),
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.accesses[..])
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

/// The part of an access that lies in one stripe. They are ordered as one thread would judge them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Piece {
    pub turn: usize,
    access: u32,
    stripe: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Flaw {
    Race(Conflict),
    /// Twins leave it open what the access at this line sees or leaves.
    Twin(SiteId),
}

#[derive(Default)]
pub(super) struct Shards {
    /// None until the first access.
    all: Vec<Shard>,
    bytes: usize,
}

#[derive(Default)]
struct Shard {
    shadow: Shadow<Logged>,
    waiting: Vec<Piece>,
    /// Only the first of each kind, since a later one would not be reported.
    flaws: Vec<(Piece, Flaw)>,
    found: Found,
    twins: FxHashSet<SiteId>,
}

impl Shards {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns what is wrong with the `logs` of some turns, in order. Their `writes` have been published.
    pub fn publish(
        &mut self,
        logs: &[AccessLog],
        writes: &[Overlay],
        devices: u32,
    ) -> Vec<(Piece, Flaw)> {
        let count: usize = logs.iter().map(|log| log.accesses.len()).sum();
        if count == 0 {
            return Vec::new();
        }
        for (turn, log) in logs.iter().enumerate() {
            for (access, (_, buffer, bytes)) in (0..).zip(&log.accesses) {
                for stripe in bytes.start / STRIPE_BYTES..bytes.end.div_ceil(STRIPE_BYTES) {
                    let shard = (stripe + buffer) % SHARDS;
                    if shard >= self.all.len() {
                        self.all.resize_with(shard + 1, Shard::default);
                    }
                    self.all[shard].waiting.push(Piece { turn, access, stripe: stripe as u32 });
                }
            }
        }
        for_each_on_threads(&mut self.all, count >= ACCESSES_FOR_THREADS, |shard| {
            for piece in std::mem::take(&mut shard.waiting) {
                shard.judge(piece, &logs[piece.turn], &writes[piece.turn], devices);
            }
        });
        self.bytes = self.all.iter().map(|shard| shard.shadow.bytes()).sum();
        let mut flaws = Vec::from_iter(self.all.iter_mut().flat_map(|it| it.flaws.drain(..)));
        flaws.sort_by_key(|flaw| flaw.0);
        flaws
    }
}

impl Shard {
    fn judge(&mut self, piece: Piece, log: &AccessLog, writes: &Overlay, devices: u32) {
        let (side, buffer, ref bytes) = log.accesses[piece.access as usize];
        let is_silent = side.writes && !writes.has_changed(buffer, bytes.clone());
        let new = Logged { side, is_silent, is_later: false };
        let (first, stripe) =
            ((buffer as u64) << BUFFER_SHIFT, piece.stripe as usize * STRIPE_BYTES);
        let [start, end] = [bytes.start.max(stripe), bytes.end.min(stripe + STRIPE_BYTES)]
            .map(|offset| first * GRANULE as u64 + offset as u64);
        self.shadow.update_pages(new, parts(start..end), |granule, mask, history| {
            let is_sure = advance(history, new, mask, |other, cells| {
                let offset = (granule - first) as usize * GRANULE + cells.trailing_zeros() as usize;
                let is_near = other.cluster % devices == side.cluster % devices;
                let hazard = if is_near { Hazard::OtherCluster } else { Hazard::OtherDevice };
                let place = Place::Global { buffer, offset };
                self.found.add(Conflict { hazard, place, at: side, other: Some(other) });
                self.flaws.extend(self.found.new.pop().map(|race| (piece, Flaw::Race(race))));
            });
            if !is_sure && self.twins.insert(side.site) {
                self.flaws.push((piece, Flaw::Twin(side.site)));
            }
            true
        });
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
