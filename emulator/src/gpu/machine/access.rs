//! Who touches memory, by which route, and from which line.

use tilesim_isa::SiteId;

use super::SharedPointer;
use crate::AccessKind;

/// What accompanies every read and write of a cluster's memories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The warp's number within its cluster.
    pub actor: u32,
    pub threads: Threads,
    pub route: Route,
    /// Whether it is an atomic, a reduction, or a load or store that synchronises.
    pub atomic: bool,
    pub site: SiteId,
}

/// Which of a warp's lanes make an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// All that execute the instruction, as one.
    Warp,
    /// Each of these lanes, to all of the bytes.
    Each(u32),
    /// The lanes from `first` on, each to the next `bytes`.
    Run { first: u8, bytes: u8 },
}

impl Access {
    /// The number of a lane's thread within its cluster.
    #[inline]
    pub fn thread(self, lane: usize) -> usize {
        self.actor as usize * tilesim_isa::gpu::LANES + lane
    }

    pub fn by_lanes(self, lanes: u32) -> Access {
        Access { threads: Threads::Each(lanes), ..self }
    }

    pub fn by_run(self, first: usize, bytes: usize) -> Access {
        Access { threads: Threads::Run { first: first as u8, bytes: bytes as u8 }, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Read,
    Write,
    /// A write that leaves the bytes as they were.
    SilentWrite,
}

impl Effect {
    pub fn writes(self) -> bool {
        self != Effect::Read
    }

    pub fn kind(self) -> AccessKind {
        if self.writes() { AccessKind::Write } else { AccessKind::Read }
    }
}

/// The unit that makes an access, which decides its proxy and what awaits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The warp itself, through the generic proxy.
    Generic,
    /// A TMA copy, as it reads its tensor map.
    TensorMap,
    /// A `cp.async`.
    ThreadCopy,
    /// An `st.async` or `red.async`, whose bytes are counted like a copy's.
    Posted {
        block: u8,
        offset: u32,
    },
    /// A copy whose bytes are counted by the mbarrier at `offset` of block `block`.
    Counted {
        block: u8,
        offset: u32,
    },
    /// A copy in a lane's bulk group.
    Bulk {
        lane: u8,
    },
    Wgmma,
    /// A lane's `tcgen05.mma`, `tcgen05.cp` or `tcgen05.shift`.
    TensorCore {
        lane: u8,
    },
    TmemLoad,
    TmemStore,
    /// `tcgen05.dealloc`
    TmemRelease,
}

impl Route {
    pub fn is_in_generic_proxy(self) -> bool {
        matches!(self, Route::Generic | Route::TensorMap | Route::ThreadCopy | Route::Posted { .. })
    }

    pub fn counted_by(mbarrier: SharedPointer) -> Route {
        Route::Counted { block: mbarrier.block as u8, offset: mbarrier.offset }
    }
}
