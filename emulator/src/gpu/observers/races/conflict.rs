//! What the checker has found, before it is put into words.

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::tcgen05::TmemAddress;

use crate::check::{Waiver, Waivers};
use crate::gpu::machine::{Access, Route, SharedPointer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hazard {
    /// Nothing orders the two accesses.
    Unordered,
    /// The other access is a `wgmma` that is not awaited, though a later one has been committed.
    OlderWgmma,
    /// The two are in different clusters.
    OtherCluster,
    OtherDevice,
    /// An access to another device's memory is not ordered before that device's kernel ends.
    OutlivesOwner,
    ProxyFence,
    /// A warp's first `wgmma` follows no `wgmma.fence`.
    WgmmaFence,
    /// A `tcgen05.ld` or `tcgen05.st` comes first as written, but is not awaited.
    TmemWait,
    /// A barrier orders two `tcgen05` operations, without the fences around it.
    TmemHandover,
    /// The first side completes a phase, although the second may still be waiting for the last.
    SkippedPhase,
    /// An mbarrier is used without being ordered after its initialisation.
    EarlyMbarrier,
    /// Another block uses an mbarrier, ordered after its initialisation by a relaxed barrier alone.
    MbarrierFence,
    /// A pair's tensor memory is freed without being ordered after the peer's allocation.
    EarlyRelease,
    /// An access to another block's shared memory is not ordered before that block's exit.
    ExitedBlock,
    /// A TMA store writes past the end of a row.
    Spill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    pub warp: u32,
    pub route: Route,
    pub writes: bool,
    pub site: SiteId,
}

impl Side {
    pub fn new(access: Access, writes: bool) -> Side {
        Side { warp: access.actor, route: access.route, writes, site: access.site }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Global {
        buffer: usize,
        offset: usize,
    },
    Shared(SharedPointer),
    Mbarrier(SharedPointer),
    Tmem(TmemAddress),
    /// The registers of a `wgmma`'s result.
    Accumulator,
}

#[derive(Clone, Copy, Debug)]
pub struct Conflict {
    pub hazard: Hazard,
    pub place: Place,
    pub at: Side,
    pub other: Option<Side>,
}

impl Conflict {
    pub fn is_excused(&self, waivers: Waivers) -> bool {
        let follows_cp_async = self.other.is_some_and(|other| other.route == Route::ThreadCopy);
        let overwrites_shared = self.at.writes && matches!(self.place, Place::Shared(_));
        match self.hazard {
            Hazard::ProxyFence => {
                (follows_cp_async && waivers.excuse(Waiver::ProxyFenceAfterCpAsync))
                    || (overwrites_shared && waivers.excuse(Waiver::ProxyFenceBeforeOverwrite))
            }
            Hazard::TmemHandover => waivers.excuse(Waiver::TmemHandover),
            Hazard::WgmmaFence => waivers.excuse(Waiver::FirstWgmmaFence),
            _ => false,
        }
    }
}

/// Conflicts that have not been reported yet. One pair of lines has each hazard only once.
#[derive(Default)]
pub struct Found {
    pub new: Vec<Conflict>,
    seen: FxHashSet<(Hazard, SiteId, Option<SiteId>)>,
}

impl Found {
    #[cold]
    pub fn add(&mut self, conflict: Conflict) {
        if self.seen.insert((
            conflict.hazard,
            conflict.at.site,
            conflict.other.map(|other| other.site),
        )) {
            self.new.push(conflict);
        }
    }
}
