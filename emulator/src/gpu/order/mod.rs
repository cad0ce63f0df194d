//! The ordering checker: races, missing fences and skipped phases. `docs/ordering.md` has its rules.
//!
//! It follows FastTrack (Flanagan and Freund, 2009), with asynchronous units as actors of their own.
//! Whatever completes in order is one *timeline*: a warp, a lane's bulk groups, an mbarrier's phases.
//! An access is stamped with the epoch that its timeline has open, and a wait ends that epoch for
//! the waiter. Fences are timelines too, so they travel along barriers like everything else.
//!
//! The lanes of a warp are one actor, so races among them are missed. Order between clusters is
//! judged in `launch`, with what `channels` knows of their semaphores.

mod accumulators;
mod channels;
mod conflict;
mod exits;
mod launch;
mod memory;
mod phases;
mod report;
mod synchronization;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;

pub(super) use self::conflict::{Conflict, Hazard, Place, Side};
pub(super) use self::launch::{ClusterId, Crossing, LaunchOrder, Touches};
pub(super) use self::synchronization::Barrier;
use super::access::Route;
use crate::clock::Clock;
use crate::shadow::Shadow;

/// The timelines that every warp has. Each counts in the epochs of [`Own::Generic`].
#[derive(Clone, Copy)]
enum Own {
    Generic,
    /// How far its writes have been followed by a proxy fence for shared memory.
    SharedFenced,
    GlobalFenced,
    /// How far its `tcgen05` operations have been followed by `fence::before_thread_sync`.
    HandedOver,
}

const OWN_TIMELINES: usize = 4;
/// A warp further ahead of its warpgroup than this passes on more than it should, which hides races.
const REMEMBERED_GROUPS: usize = 8;

fn own(warp: u32, which: Own) -> usize {
    warp as usize * OWN_TIMELINES + which as usize
}

/// A timeline that is made when it is first used.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stream {
    Phases {
        block: u8,
        offset: u32,
    },
    /// A lane's bulk groups, as far as their reads are concerned, or their writes.
    Bulk {
        warp: u32,
        lane: u8,
        writes: bool,
    },
    /// Its epochs end at each group, and at each mbarrier that the copies are tied to.
    ThreadCopies {
        warp: u32,
    },
    Wgmma {
        warp: u32,
    },
    /// The `wgmma` groups that have been committed, whether or not they are over.
    WgmmaCommitted {
        warp: u32,
    },
    TensorCore {
        warp: u32,
        lane: u8,
    },
    TmemLoads {
        warp: u32,
    },
    TmemStores {
        warp: u32,
    },
    /// The releases into a word of global memory, by any cluster.
    Channel(channels::Channel),
}

impl Stream {
    fn of(warp: u32, route: Route, writes: bool) -> Option<Stream> {
        Some(match route {
            Route::Generic | Route::TmemRelease => return None,
            Route::ThreadCopy => Stream::ThreadCopies { warp },
            Route::Counted { block, offset } | Route::Posted { block, offset } => {
                Stream::Phases { block, offset }
            }
            Route::Bulk { lane } => Stream::Bulk { warp, lane, writes },
            Route::Wgmma => Stream::Wgmma { warp },
            Route::TensorCore { lane } => Stream::TensorCore { warp, lane },
            Route::TmemLoad => Stream::TmemLoads { warp },
            Route::TmemStore => Stream::TmemStores { warp },
        })
    }
}

/// An epoch of a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    timeline: u32,
    epoch: u32,
}

impl Stamp {
    #[inline]
    fn is_before(self, clock: &Clock) -> bool {
        clock.get(self.timeline as usize) >= self.epoch
    }

    fn end_in(self, clock: &mut Clock) {
        clock.raise(self.timeline as usize, self.epoch);
    }
}

/// The open epoch of each stream.
struct Streams {
    open: FxHashMap<Stream, Stamp>,
    first_timeline: usize,
}

impl Streams {
    fn open(&mut self, stream: Stream) -> &mut Stamp {
        let timeline = (self.first_timeline + self.open.len()) as u32;
        self.open.entry(stream).or_insert(Stamp { timeline, epoch: 1 })
    }

    /// Opens the next epoch, and returns the one that was open.
    fn close(&mut self, stream: Stream) -> Stamp {
        let open = self.open(stream);
        std::mem::replace(open, Stamp { epoch: open.epoch.saturating_add(1), ..*open })
    }
}

#[derive(Default)]
struct Warp {
    clock: Clock,
    /// The clock as of its last `tcgen05.fence::after_thread_sync`.
    taken_over: Clock,
    /// The lanes that have issued bulk copies.
    bulk_lanes: u32,
    /// The `cp.async` groups that it has not awaited, oldest first.
    copy_groups: VecDeque<Stamp>,
    /// What is known once one of its latest `wgmma` groups is over, by the group's epoch.
    wgmma_groups: [Clock; REMEMBERED_GROUPS],
    accumulators: accumulators::InFlight,
}

/// One cluster's checker.
pub(super) struct Order {
    strict: bool,
    warps_per_block: u32,
    warps: Vec<Warp>,
    streams: Streams,
    shadow: Shadow<memory::Record>,
    barriers: synchronization::Barriers,
    mbarriers: FxHashMap<(usize, u32), phases::Phases>,
    /// The mbarriers whose block has released nothing to the cluster since it initialised them.
    unreleased: FxHashSet<(usize, u32)>,
    touches: Touches,
    visits: exits::Visits,
    /// Lent for a turn, if clusters talk to each other.
    link: Option<channels::Link>,
    signalling: channels::Signalling,
    found: Found,
}

/// Conflicts that have not been reported yet. One pair of lines has each hazard only once.
#[derive(Default)]
struct Found {
    new: Vec<Conflict>,
    seen: FxHashSet<(Hazard, SiteId, Option<SiteId>)>,
}

impl Found {
    #[cold]
    fn add(&mut self, conflict: Conflict) {
        if self.seen.insert((
            conflict.hazard,
            conflict.at.site,
            conflict.other.map(|other| other.site),
        )) {
            self.new.push(conflict);
        }
    }
}

impl Order {
    pub fn new(blocks: usize, warps_per_block: usize, strict: bool) -> Order {
        let count = blocks * warps_per_block;
        let warp = |index: usize| {
            let mut warp = Warp::default();
            warp.clock.raise(own(index as u32, Own::Generic), 1);
            warp
        };
        Order {
            strict,
            warps_per_block: warps_per_block as u32,
            warps: (0..count).map(warp).collect(),
            streams: Streams { open: FxHashMap::default(), first_timeline: count * OWN_TIMELINES },
            shadow: Shadow::default(),
            barriers: synchronization::Barriers::default(),
            mbarriers: FxHashMap::default(),
            unreleased: FxHashSet::default(),
            touches: Touches::default(),
            visits: exits::Visits::default(),
            link: None,
            signalling: channels::Signalling::default(),
            found: Found::default(),
        }
    }

    /// Where a warp is now.
    fn now(&self, warp: u32) -> Stamp {
        let timeline = own(warp, Own::Generic);
        Stamp { timeline: timeline as u32, epoch: self.warps[warp as usize].clock.get(timeline) }
    }

    /// Ends an instruction that has let others know how far the warp has come.
    pub fn tick(&mut self, warp: u32) {
        let now = self.now(warp);
        Stamp { epoch: now.epoch.saturating_add(1), ..now }
            .end_in(&mut self.warps[warp as usize].clock);
    }

    /// What a warp knows, for an operation of its that takes effect later.
    pub fn clock_of(&self, warp: u32) -> Clock {
        self.warps[warp as usize].clock.clone()
    }

    /// Puts a warp back to an earlier clock, or forward again.
    pub fn swap_clock(&mut self, warp: u32, clock: &mut Clock) {
        std::mem::swap(&mut self.warps[warp as usize].clock, clock);
    }

    /// For what a unit notices by itself.
    pub fn report(&mut self, conflict: Conflict) {
        self.found.add(conflict);
    }

    pub fn take_conflicts(&mut self) -> Vec<Conflict> {
        std::mem::take(&mut self.found.new)
    }

    pub fn touches(&mut self) -> &mut Touches {
        &mut self.touches
    }
}
