//! Named barriers, the cluster barrier, and fences.

use std::ops::Range;

use super::register::Visitor;
use super::semantics::Semantics;
use super::{Address, Reg};

/// The named barriers of a block.
pub const NAMED_BARRIERS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum BarrierOp {
    /// `bar.sync` and `bar.arrive` (9.7.13.1). Without `threads`, the whole block takes part.
    /// If it is `aligned`, a warp's lanes must all come to this very instruction.
    Named { id: Reg, threads: Option<Reg>, waits: bool, count: Option<Count>, aligned: bool },
    /// `barrier.cluster.arrive` (9.7.13.3).
    ClusterArrive { relaxed: bool },
    /// `barrier.cluster.wait`
    ClusterWait,
    /// No instruction of the chip's: a Pallas scope begins, and these addresses of shared memory and
    /// columns of tensor memory count as unwritten. The block's warps meet here, which orders nothing.
    EnterScope { shared: Range<u32>, tensor: Range<u32> },
}

/// `bar.red.popc`, from which the other reductions follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    pub dst: Reg,
    pub predicate: Reg,
}

/// An instruction that orders accesses and does nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// `fence` and `membar`
    Memory(Semantics),
    /// One with `.sync_restrict`, which orders shared memory only.
    SharedMemory(Semantics),
    /// `fence.mbarrier_init`
    MbarrierInit,
    /// `fence.proxy.async`, for these state spaces.
    AsyncProxy { shared: bool, global: bool },
    /// `fence.proxy.tensormap::generic.release`
    TensorMapRelease,
    /// `fence.proxy.tensormap::generic.acquire`, for the map at this address.
    TensorMapAcquire(Address),
    /// `tcgen05.fence::before_thread_sync`
    BeforeThreadSync,
    /// `tcgen05.fence::after_thread_sync`
    AfterThreadSync,
}

impl BarrierOp {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        let BarrierOp::Named { id, threads, count, .. } = self else { return v };
        v.reads([id]).reads(threads);
        let Some(Count { dst, predicate }) = count else { return v };
        v.reads([predicate]).writes([dst])
    }
}
