//! Checks that what a wait has acquired in this run has arrived in every schedule.
//!
//! A wait judges by the credits issued so far. One that is issued later, and does not happen after
//! the wait, could have come first, and so eats into the wait's margin. Waits in a row count as
//! one, since a match is *open* until its core does something that could rely on it.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tilesim_isa::SiteId;

use crate::check::{Clock, Epoch};
use crate::tpu::memory::AllocationId;
use crate::tpu::observers::doubt::Doubt;
use crate::tpu::observers::reporter::Reporter;

/// An allocation, and a semaphore's first bit.
pub(super) type Key = (AllocationId, u64);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sender {
    /// All local DMAs of this amount. They have one credit among them.
    LocalDmas(i64),
    Signals {
        from: u32,
    },
    RemoteDmas {
        from: u32,
        to: u32,
    },
    /// The reads of the core's own remote DMAs.
    Sends {
        to: u32,
    },
}

/// A wait and a credit that it has acquired, or a `semaphore_read`.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub site: SiteId,
    pub epoch: Epoch,
    /// Absent for a read, which any credit would change.
    pub sender: Option<Sender>,
    /// When the credit was issued, if it is a signal, which arrives at once.
    pub signal: Option<Epoch>,
    /// The smallest part of the credit that can be missing.
    pub grain: i64,
    /// Other credits that add up to this could stand in for it.
    pub margin: i64,
    /// What to say if no margin is left.
    pub doubt: Doubt,
    pub is_open: bool,
}

#[derive(Default)]
pub(super) struct Matches {
    /// At most one open and one closed match for each sender.
    all: FxHashMap<Key, SmallVec<[Match; 2]>>,
    /// The cores and semaphores that have open matches.
    open: Vec<(u32, Key)>,
}

/// The later of two matches is the easier to overtake, so with the smaller margin it stands for both.
fn merge(matches: &mut SmallVec<[Match; 2]>, mut new: Match) {
    match matches.iter_mut().find(|old| (old.sender, old.is_open) == (new.sender, new.is_open)) {
        Some(old) => {
            if old.margin < new.margin {
                (new.margin, new.doubt) = (old.margin, old.doubt);
            }
            *old = Match { grain: old.grain.min(new.grain), ..new };
        }
        None => matches.push(new),
    }
}

impl Matches {
    pub fn add(&mut self, key: Key, new: Match, run: &Reporter) {
        // A core's own credits never overtake its waits.
        if new.margin > 0 && !run.cores_meet() {
            return;
        }
        let matches = self.all.entry(key).or_default();
        if new.is_open && !matches.iter().any(|old| old.is_open) {
            self.open.push((run.core, key));
        }
        merge(matches, new);
    }

    /// The semaphore's core has passed another wait, with `spare` of the issued credits to spare.
    pub fn renew(&mut self, key: Key, spare: i64) {
        for open in self.all.get_mut(&key).into_iter().flatten().filter(|it| it.is_open) {
            open.margin = open.margin.max(open.grain.saturating_sub(spare));
        }
    }

    #[inline]
    pub fn has_open(&self, core: u32) -> bool {
        self.open.iter().any(|open| open.0 == core)
    }

    /// The running core relies on what it has acquired.
    pub fn close(&mut self, run: &mut Reporter) {
        let core = run.core;
        for (_, key) in self.open.extract_if(.., |open| open.0 == core) {
            let Some(matches) = self.all.get_mut(&key) else { continue };
            while let Some(at) = matches.iter().position(|it| it.is_open) {
                let closed = Match { is_open: false, ..matches.remove(at) };
                if closed.margin <= 0 {
                    run.doubt(closed.site, closed.doubt);
                } else {
                    merge(matches, closed);
                }
            }
        }
    }

    /// A credit is issued at `site`, by a core that has this clock.
    pub fn contest(
        &mut self,
        key: Key,
        (site, sender, amount): (SiteId, Sender, i64),
        clock: &Clock,
        run: &mut Reporter,
    ) {
        for old in self.all.get_mut(&key).into_iter().flatten() {
            let is_behind = old.sender == Some(sender)
                || old.signal.is_some_and(|signal| signal.happens_before(clock));
            if old.margin <= 0 || is_behind || old.epoch.happens_before(clock) {
                continue;
            }
            old.margin -= amount;
            if old.sender.is_some() {
                old.doubt = Doubt::Overtaken(site);
            }
            if old.margin <= 0 && !old.is_open {
                run.doubt(old.site, old.doubt);
            }
        }
    }

    /// The allocation's number may be used again.
    pub fn forget(&mut self, id: AllocationId) {
        self.all.retain(|key, _| key.0 != id);
    }
}
