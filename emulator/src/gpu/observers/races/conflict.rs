//! What the checker has found, before it is put into words.

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::tcgen05::TmemAddress;

use crate::gpu::machine::{Route, SharedPointer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hazard {
    /// Nothing orders the two accesses.
    Unordered,
    /// Nor does anything order these two lanes of one warp.
    Lanes,
    /// The same for volatile accesses, which are no data race but need not see each other.
    Lockstep,
    /// A barrier or a signal orders the two warps, but other lanes of them than these.
    OtherLane,
    /// A signal orders the two in time, but it is relaxed or its scope is too narrow.
    Unreleased,
    /// Both are strong, but the scope of one does not have the other's thread.
    NarrowScope,
    /// Both are strong, but they overlap only in part.
    MixedSize,
    /// One is an `ld.global.nc`.
    NonCoherent,
    /// The other access is a `wgmma` that is not awaited, though a later one has been committed.
    OlderWgmma,
    /// The two are in different clusters.
    OtherCluster,
    OtherDevice,
    /// An access to another device's memory is not ordered before that device's kernel ends.
    OutlivesOwner,
    ProxyFence,
    /// A copy uses a tensor map that the kernel has written, and has not released and acquired.
    MapFence,
    /// A warp's first `wgmma` has no `wgmma.fence` before it.
    WgmmaFence,
    /// A `tcgen05.ld` or `tcgen05.st` comes first as written, but is not awaited.
    TmemWait,
    /// A barrier orders two `tcgen05` operations, without the fences around it.
    TmemHandover,
    /// Two operations of the tensor core are issued in order, but form no pipeline.
    Unpipelined,
    /// The first side completes a phase, although the second may still be waiting for the last.
    SkippedPhase,
    /// Bytes are expected or delivered, although the phase before may still be open.
    StrayBytes,
    /// A phase can complete before an `expect_tx` that is meant for it.
    LateExpectation,
    /// An mbarrier is used without being ordered after its initialisation.
    EarlyMbarrier,
    /// An mbarrier is used, ordered after its initialisation by a relaxed signal alone.
    MbarrierFence,
    /// An mbarrier's life ends, although it may still be in use.
    RetiredMbarrier,
    /// An mbarrier that is valid is initialised again, or is written to, or is used after that write.
    ReinitializedMbarrier,
    OverwrittenMbarrier,
    ClobberedMbarrier,
    /// A pair's tensor memory is freed without being ordered after the peer's allocation.
    EarlyRelease,
    /// An access to another block's shared memory is not ordered before that block's exit.
    ExitedBlock,
    /// Nor after its start.
    UnstartedBlock,
    /// A block exits while a copy may still read its shared memory.
    ExitUnderCopy,
    /// A TMA store writes past the end of a row.
    Spill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    /// As [`Rules::number`](super::Rules::number) gives it.
    pub cluster: u32,
    pub warp: u32,
    /// Only where it is part of the fault.
    pub lane: Option<u8>,
    pub route: Route,
    pub writes: bool,
    pub site: SiteId,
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

/// One pair of lines has each hazard only once.
type Key = (Hazard, SiteId, Option<SiteId>);

impl Conflict {
    pub fn key(&self) -> Key {
        (self.hazard, self.at.site, self.other.map(|other| other.site))
    }

    /// The later of the two, or the earlier.
    pub fn side(&self, is_later: bool) -> Side {
        self.other.filter(|_| !is_later).unwrap_or(self.at)
    }
}

/// Conflicts that have not been reported yet.
#[derive(Default)]
pub struct Found {
    pub new: Vec<Conflict>,
    seen: FxHashSet<Key>,
}

impl Found {
    pub fn has(&self, conflict: &Conflict) -> bool {
        self.has_key(&conflict.key())
    }

    pub fn has_key(&self, key: &Key) -> bool {
        self.seen.contains(key)
    }

    #[cold]
    pub fn add(&mut self, conflict: Conflict) {
        if self.seen.insert(conflict.key()) {
            self.new.push(conflict);
        }
    }
}
