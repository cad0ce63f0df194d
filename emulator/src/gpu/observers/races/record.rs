//! What the shadow of a memory remembers of an access.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};
use tilesim_isa::gpu::tcgen05::{Spread, Tcgen05Op};
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::tma::{BulkCopy, TmaOp};

use super::lanes::LaneMap;
use super::proof_words::{Lead, Role};
use super::timelines::Own;
use super::{Rules, Side};
use crate::check::{self, Epoch};
use crate::gpu::machine::{Issue, Route};

/// It ends on a timeline of its own cluster.
pub type Record = check::Record<Author>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Author {
    /// Its number among the clusters of all devices.
    pub cluster: u32,
    pub warp: u16,
    pub lanes: LaneMap,
    pub route: Route,
    pub manner: Manner,
    pub site: SiteId,
    /// The time of its warp when it was issued.
    pub issued: u32,
    /// Whether it left the bytes as they were.
    pub is_silent: bool,
    /// Whether another cluster had written the same from the same line, so that either will do.
    pub is_replicated: bool,
    /// Whether like accesses of other clusters have been dropped for it, or of other lanes.
    pub is_partial: bool,
    pub has_more_lanes: bool,
    pub lead: Lead,
}

/// What the rules ask of the instruction behind an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Weak,
    NonCoherent,
    Strong(Strong),
    /// `mbarrier.init` or `mbarrier.inval`
    Mbarrier,
    /// A `tcgen05.alloc`, which writes an address.
    Allocation,
    /// A `tcgen05.mma`, with the M and the N of its descriptor.
    Mma {
        shape: [u8; 2],
    },
    /// A `tcgen05.shift`, or the end of an MMA with `.ashift`.
    Shift,
    /// A `tcgen05.cp.4x256b`, which refills the lanes that a shift leaves.
    Refill,
    /// A `tcgen05.ld`, with the low bytes of its place in the program.
    TmemLoad {
        pc: [u8; 3],
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Strong {
    pub operation: Operation,
    pub scope: Scope,
    /// The bytes of an element, or 0 for a bulk reduction's, which are not compared.
    pub element: u8,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Load,
    Store,
    /// A volatile load or store with a place for each lane, as code for warps in lockstep has them.
    LockstepLoad,
    LockstepStore,
    Atom,
    Red,
}

impl Operation {
    /// Whether the thread gets to see a value. A reduction does not, and so is no acquire (8.11.1).
    pub fn observes(self) -> bool {
        matches!(self, Operation::Load | Operation::LockstepLoad | Operation::Atom)
    }

    pub fn updates(self) -> bool {
        matches!(self, Operation::Atom | Operation::Red)
    }

    pub fn is_lockstep(self) -> bool {
        matches!(self, Operation::LockstepLoad | Operation::LockstepStore)
    }
}

impl Manner {
    #[inline]
    pub fn of(op: &Op, warp: &Issue, rules: &Rules) -> Manner {
        match op {
            Op::Memory(op) => Manner::of_memory(op, warp, rules),
            Op::Mbarrier(_) => Manner::Mbarrier,
            Op::Tma(op) => match **op {
                // Its reads are told from its writes as they are recorded.
                TmaOp::Copy(BulkCopy { scope: Some(scope), reducer: None, .. }) => {
                    let (operation, role) = (Operation::Store, Role::Replaces);
                    Manner::Strong(Strong { operation, scope, element: 16, role })
                }
                TmaOp::Copy(BulkCopy { scope: Some(scope), .. }) => Manner::reduction(scope),
                _ => Manner::reduction(Scope::Device),
            },
            Op::ThreadAsync(op) if matches!(**op, ThreadAsyncOp::Store { .. }) => {
                Manner::reduction(Scope::Cluster)
            }
            Op::Tcgen05(op) => match &**op {
                Tcgen05Op::Mma(mma) => {
                    let descriptor = warp.word(mma.instruction_descriptor, warp.first_lane());
                    Manner::Mma {
                        shape: [descriptor >> 24 & 0x1f, descriptor >> 17 & 0x3f]
                            .map(|it| it as u8),
                    }
                }
                Tcgen05Op::Copy(copy) if copy.spread == Spread::OneLane => Manner::Refill,
                Tcgen05Op::Alloc { .. } => Manner::Allocation,
                Tcgen05Op::Load(_) => {
                    let [low, middle, high, ..] = warp.pc.to_le_bytes();
                    Manner::TmemLoad { pc: [low, middle, high] }
                }
                _ => Manner::Weak,
            },
            _ => Manner::Weak,
        }
    }

    /// For those accesses of an asynchronous instruction that are atomic.
    fn reduction(scope: Scope) -> Manner {
        Manner::Strong(Strong { operation: Operation::Red, scope, element: 0, role: Role::Bulk })
    }

    #[inline]
    fn of_memory(op: &MemoryOp, warp: &Issue, rules: &Rules) -> Manner {
        let (address, transfer, operations) = match op {
            MemoryOp::Load { address, transfer, .. } => {
                (address, transfer, [Operation::Load, Operation::LockstepLoad])
            }
            MemoryOp::Store { address, transfer, .. } => {
                (address, transfer, [Operation::Store, Operation::LockstepStore])
            }
            MemoryOp::Atomic { address, transfer, returns, .. } => {
                (address, transfer, [if *returns { Operation::Atom } else { Operation::Red }; 2])
            }
            MemoryOp::WideAtomic { address, transfer, .. } => {
                (address, transfer, [Operation::Atom; 2])
            }
            MemoryOp::LoadMatrix { .. } | MemoryOp::StoreMatrix { .. } => return Manner::Weak,
        };
        let Semantics { ordering, scope } = transfer.semantics;
        let is_lockstep = match ordering {
            Ordering::Weak => return Manner::Weak,
            Ordering::NonCoherent => return Manner::NonCoherent,
            Ordering::Volatile => warp.alike(address.base, warp.first_lane()) != warp.mask.lanes,
            _ => false,
        };
        let operation = operations[usize::from(is_lockstep)];
        Manner::Strong(Strong {
            operation,
            scope,
            element: transfer.element,
            role: Role::of(op, rules.used_results.contains(&warp.pc)),
        })
    }

    #[inline]
    pub fn strong(self) -> Option<Strong> {
        if let Manner::Strong(strong) = self { Some(strong) } else { None }
    }

    pub fn observes(self) -> bool {
        self.strong().is_some_and(|strong| strong.operation.observes())
    }
}

impl Author {
    #[inline]
    pub fn warp(&self) -> u32 {
        self.warp.into()
    }

    /// Whether the warp makes it itself, and at once.
    #[inline]
    pub fn is_immediate(&self) -> bool {
        matches!(self.route, Route::Generic | Route::TensorMap | Route::TmemRelease)
    }

    /// Whether it is of a `.relaxed` bulk copy that is no reduction.
    #[inline]
    pub fn is_ordered_copy(&self) -> bool {
        !self.route.is_in_generic_proxy()
            && self.manner.strong().is_some_and(|strong| !strong.operation.updates())
    }

    /// The epoch in which its instruction was executed.
    pub fn issue(&self) -> Epoch {
        Own::Issued.at(self.warp(), self.issued)
    }
}

pub fn side_of(record: &Record) -> Side {
    let Author { cluster, route, site, .. } = record.by;
    Side { cluster, warp: record.by.warp(), lane: None, route, writes: record.writes(), site }
}

/// The epoch after which `record` has been executed, whether or not it is visible.
pub fn execution_of(record: &Record) -> Epoch {
    if record.by.is_immediate() { record.by.issue() } else { record.end }
}
