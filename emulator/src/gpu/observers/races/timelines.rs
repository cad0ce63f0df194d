//! The timelines of one cluster, and their places in its clocks.

use rustc_hash::FxHashMap;

use crate::check::{Clock, Epoch};
use crate::gpu::machine::Route;

/// The timelines that every warp has. Each counts in the epochs of [`Own::Generic`].
#[derive(Clone, Copy)]
pub enum Own {
    Generic,
    /// How far its writes have been followed by a proxy fence for shared memory.
    SharedFenced,
    GlobalFenced,
    /// How far its `tcgen05` operations have been followed by `fence::before_thread_sync`.
    HandedOver,
}

const OWN_TIMELINES: usize = 4;

pub fn own(warp: u32, which: Own) -> usize {
    warp as usize * OWN_TIMELINES + which as usize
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
    /// Its epochs end at each group, and at each mbarrier that the copies are tied to.
    ThreadCopies {
        warp: u32,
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
    pub fn of(warp: u32, route: Route, writes: bool) -> Option<Timeline> {
        Some(match route {
            Route::Generic | Route::TmemRelease => return None,
            Route::ThreadCopy => Timeline::ThreadCopies { warp },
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

pub struct Timelines {
    open: FxHashMap<Timeline, Epoch>,
    /// By the number of a sync variable, the timeline that counts its releases.
    of_variable: Vec<Option<u32>>,
    warps: u32,
    pub count: u32,
}

impl Timelines {
    pub fn new(warps: u32) -> Timelines {
        let count = warps * OWN_TIMELINES as u32;
        Timelines { open: FxHashMap::default(), of_variable: Vec::new(), warps, count }
    }

    pub fn get(&self, timeline: Timeline) -> Option<Epoch> {
        self.open.get(&timeline).copied()
    }

    /// Its open epoch.
    pub fn open(&mut self, timeline: Timeline) -> Epoch {
        *self.open.entry(timeline).or_insert_with(|| Epoch::first(take(&mut self.count)))
    }

    /// Opens the next epoch, and returns the one that was open.
    pub fn close(&mut self, timeline: Timeline) -> Epoch {
        let open = self.open(timeline);
        self.open.insert(timeline, open.next());
        open
    }

    /// Lets a clock acquire the first `releases` of a sync variable.
    pub fn acquire(&mut self, variable: usize, releases: u32, clock: &mut Clock) {
        if variable >= self.of_variable.len() {
            self.of_variable.resize(variable + 1, None);
        }
        let timeline = *self.of_variable[variable].get_or_insert_with(|| take(&mut self.count));
        clock.include(Epoch { timeline, time: releases });
    }

    /// How many releases of a sync variable happen before a clock.
    pub fn acquired(&self, variable: usize, clock: &Clock) -> u32 {
        self.of_variable.get(variable).copied().flatten().map_or(0, |it| clock.get(it as usize))
    }

    /// What a clock says of the cluster's own timelines.
    pub fn without_variables(&self, clock: &Clock) -> Clock {
        let units = self.open.values().map(|open| open.timeline as usize);
        let mut rest = Clock::default();
        for timeline in (0..self.warps as usize * OWN_TIMELINES).chain(units) {
            if clock.get(timeline) != 0 {
                rest.raise(timeline, clock.get(timeline));
            }
        }
        rest
    }

    /// Adds all that `clock` has acquired to `counts`, which is a clock over sync variables.
    pub fn add_acquired(&self, clock: &Clock, counts: &mut Clock) {
        for variable in (0..self.of_variable.len()).rev() {
            counts.raise(variable, self.acquired(variable, clock));
        }
    }
}

fn take(count: &mut u32) -> u32 {
    std::mem::replace(count, *count + 1)
}
