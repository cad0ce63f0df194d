//! The timelines of one cluster, and their places in its clocks.

use rustc_hash::FxHashMap;

use crate::check::Epoch;
use crate::gpu::machine::Route;

/// The timelines that every warp has. All but the two of `cp.async` count in the warp's own epochs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Own {
    /// How far it is known to have come.
    Issued,
    /// How far its loads and stores are over. Its own lanes know that only once they have met.
    Generic,
    /// How far those have been followed by a proxy fence for shared memory.
    SharedFenced,
    GlobalFenced,
    /// The same for the release of a tensor map.
    MapReleased,
    /// How far its `tcgen05` operations have been followed by `fence::before_thread_sync`.
    HandedOver,
    /// Its `cp.async`s. An epoch ends at each group, and at each mbarrier that they are tied to.
    Copied,
    CopiedFenced,
}

const OWN_TIMELINES: u32 = 8;

impl Own {
    #[inline]
    pub fn at(self, warp: u32, time: u32) -> Epoch {
        Epoch { timeline: warp * OWN_TIMELINES + self as u32, time }
    }

    /// Whose it is, if `timeline` is of this kind.
    pub fn warp_of(self, timeline: u32) -> Option<u32> {
        (timeline % OWN_TIMELINES == self as u32).then_some(timeline / OWN_TIMELINES)
    }
}

/// A timeline that is made when it is first used.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Timeline {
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
    Wgmma {
        warp: u32,
    },
    /// The `wgmma` groups that have been committed, whether or not they have completed.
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
}

impl Timeline {
    /// `None` for a route that ends on one of the warp's [`Own`].
    pub fn of(warp: u32, route: Route, writes: bool) -> Option<Timeline> {
        Some(match route {
            Route::Generic | Route::TensorMap | Route::ThreadCopy | Route::TmemRelease => {
                return None;
            }
            Route::Counted { block, offset } | Route::Posted { block, offset } => {
                Timeline::Phases { block, offset }
            }
            Route::Bulk { lane } => Timeline::Bulk { warp, lane, writes },
            Route::Wgmma => Timeline::Wgmma { warp },
            Route::TensorCore { lane } => Timeline::TensorCore { warp, lane },
            Route::TmemLoad => Timeline::TmemLoads { warp },
            Route::TmemStore => Timeline::TmemStores { warp },
        })
    }
}

struct State {
    open: Epoch,
    /// The time of the latest epoch that has an access.
    busy: u32,
}

pub struct Timelines {
    states: FxHashMap<Timeline, State>,
    pub count: u32,
}

impl Timelines {
    pub fn new(warps: u32) -> Timelines {
        Timelines { states: FxHashMap::default(), count: warps * OWN_TIMELINES }
    }

    pub fn get(&self, timeline: Timeline) -> Option<Epoch> {
        self.states.get(&timeline).map(|state| state.open)
    }

    /// Its open epoch.
    pub fn open(&mut self, timeline: Timeline) -> Epoch {
        self.state(timeline).open
    }

    /// Its open epoch, for an access that ends in it.
    #[inline]
    pub fn occupy(&mut self, timeline: Timeline) -> Epoch {
        let state = self.state(timeline);
        state.busy = state.open.time;
        state.open
    }

    /// Its latest epoch that has an access.
    pub fn last_busy(&mut self, timeline: Timeline) -> Epoch {
        let state = self.state(timeline);
        Epoch { time: state.busy, ..state.open }
    }

    /// Opens the next epoch, and returns the one that was open.
    pub fn close(&mut self, timeline: Timeline) -> Epoch {
        let open = &mut self.state(timeline).open;
        std::mem::replace(open, open.next())
    }

    #[inline]
    fn state(&mut self, timeline: Timeline) -> &mut State {
        self.states.entry(timeline).or_insert_with(|| {
            self.count += 1;
            State { open: Epoch::first(self.count - 1), busy: 0 }
        })
    }
}
