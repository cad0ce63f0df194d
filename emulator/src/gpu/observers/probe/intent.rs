//! Says what an instruction is on the timeline, and what part it plays in a later wait.

use tilesim_isa::gpu::barrier::{BarrierOp, Fence};
use tilesim_isa::gpu::mbarrier::MbarrierOp;
use tilesim_isa::gpu::memory::{FillOp, MemoryOp};
use tilesim_isa::gpu::tcgen05::{Tcgen05Op, TmemAddress};
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::tma::{BulkCopy, Tile, TmaOp};
use tilesim_isa::gpu::wgmma::WgmmaOp;
use tilesim_isa::gpu::{Address, Op, Reg};

use crate::gpu::events::Barrier;
use crate::gpu::machine::{Issue, Pointer, SharedPointer};
use crate::gpu::memory::{Memory, mbarrier, shared_element, tmem_element};
use crate::probe::EventKind;

/// The units whose operations a warp awaits in groups.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    TensorCore,
    BulkCopy,
    ThreadCopy,
}

/// An instruction as the timeline has it. Its operands are read before it can overwrite them.
pub(super) struct Intent {
    pub kind: EventKind,
    pub label: String,
    pub role: Role,
}

pub(super) enum Role {
    None,
    Joins(Unit),
    Commits(Unit),
    /// With the number of groups that may stay pending.
    AwaitsGroups(Unit, u32),
    /// Signals once the warp's earlier operations on the unit are done.
    Follows(Unit),
    AwaitsPhase(SharedPointer),
    Passes(Barrier),
    /// A copy to this byte of a buffer, from these coordinates.
    Fills {
        buffer: String,
        byte: u32,
        holds: String,
    },
}

pub(super) const CANCELS: &str = "asks for another cluster's work";

impl Intent {
    pub fn of(op: &Op, warp: &Issue, memory: &Memory) -> Option<Intent> {
        Operands { warp, lane: warp.first_lane(), memory }.intent(op)
    }
}

/// Those of the first lane stand for the warp's.
struct Operands<'a> {
    warp: &'a Issue<'a>,
    lane: usize,
    memory: &'a Memory<'a>,
}

impl Operands<'_> {
    fn intent(&self, op: &Op) -> Option<Intent> {
        use EventKind::{Access, Copy, Mma, Signal, Wait};
        let place = |address| self.buffer_at(address);
        let tmem = |reg| {
            tmem_element(self.memory.program, TmemAddress::from(self.warp.word(reg, self.lane))).0
        };
        let joins = Role::Joins;
        let (kind, label, role) = match op {
            Op::Memory(op) => match op {
                MemoryOp::Load { address, .. } | MemoryOp::LoadMatrix { address, .. } => {
                    (Access, format!("reads {}", place(address)?), Role::None)
                }
                MemoryOp::Store { address, .. } | MemoryOp::StoreMatrix { address, .. } => {
                    (Access, format!("writes {}", place(address)?), Role::None)
                }
                MemoryOp::Atomic { address, .. } | MemoryOp::WideAtomic { address, .. } => {
                    (Access, format!("updates {}", place(address)?), Role::None)
                }
            },
            Op::Fill(FillOp::Zeros { address, .. } | FillOp::Discard { address }) => {
                (Access, format!("writes {}", place(address)?), Role::None)
            }
            Op::Tma(op) => match &**op {
                TmaOp::TensorLoad { dst, src, .. } => {
                    (Copy, format!("copies into {}", place(dst)?), self.fills(dst, src))
                }
                TmaOp::TensorStore { src, .. } => {
                    (Copy, format!("copies out of {}", place(src)?), joins(Unit::BulkCopy))
                }
                TmaOp::Copy(BulkCopy { dst, src, completion, .. }) => {
                    let role =
                        if completion.is_some() { Role::None } else { joins(Unit::BulkCopy) };
                    (Copy, format!("copies {} into {}", place(src)?, place(dst)?), role)
                }
                TmaOp::CommitGroup => (Signal, String::new(), Role::Commits(Unit::BulkCopy)),
                TmaOp::WaitGroup { newest_pending, .. } => {
                    let role = Role::AwaitsGroups(Unit::BulkCopy, *newest_pending);
                    (Wait, "has waited for its copies".into(), role)
                }
            },
            Op::ThreadAsync(op) => match &**op {
                ThreadAsyncOp::Copy { dst, .. } => {
                    (Copy, format!("copies into {}", place(dst)?), joins(Unit::ThreadCopy))
                }
                ThreadAsyncOp::Store { dst, .. } => {
                    (Copy, format!("sends to {}", place(dst)?), Role::None)
                }
                ThreadAsyncOp::CommitGroup => {
                    (Signal, String::new(), Role::Commits(Unit::ThreadCopy))
                }
                ThreadAsyncOp::WaitGroup { newest_pending } => {
                    let role = Role::AwaitsGroups(Unit::ThreadCopy, *newest_pending);
                    (Wait, "has waited for its copies".into(), role)
                }
                ThreadAsyncOp::Arrive { mbarrier, .. } => {
                    let label = format!("signals {}", self.mbarrier_at(mbarrier)?.1);
                    (Signal, label, Role::Follows(Unit::ThreadCopy))
                }
            },
            Op::Mbarrier(op) => {
                let (at, name) = self.mbarrier_at(&op.address)?;
                match op.op {
                    MbarrierOp::Init { .. }
                    | MbarrierOp::Layout { .. }
                    | MbarrierOp::Invalidate => return None,
                    MbarrierOp::Wait { .. } | MbarrierOp::Test { .. } => {
                        (Wait, format!("has waited for {name}"), Role::AwaitsPhase(at))
                    }
                    _ => (Signal, format!("signals {name}"), Role::None),
                }
            }
            Op::Barrier(BarrierOp::Named { id, .. }) => {
                let (block, id) = (self.warp.block, self.warp.word(*id, self.lane) as usize);
                (
                    EventKind::Barrier,
                    format!("barrier {id}"),
                    Role::Passes(Barrier::Named { block, id }),
                )
            }
            Op::Barrier(_) => {
                (EventKind::Barrier, "the cluster's barrier".into(), Role::Passes(Barrier::Cluster))
            }
            Op::MmaSync(_) => (Mma, "mma.sync".into(), Role::None),
            Op::Wgmma(WgmmaOp::Mma(_)) => (Mma, "wgmma".into(), joins(Unit::TensorCore)),
            Op::Wgmma(WgmmaOp::CommitGroup) => {
                (Signal, String::new(), Role::Commits(Unit::TensorCore))
            }
            Op::Wgmma(WgmmaOp::WaitGroup { newest_pending }) => {
                let role = Role::AwaitsGroups(Unit::TensorCore, *newest_pending);
                (Wait, "has waited for its wgmma".into(), role)
            }
            Op::Tcgen05(op) => match &**op {
                Tcgen05Op::Mma(mma) => {
                    (Mma, format!("multiplies into {}", tmem(mma.d)), joins(Unit::TensorCore))
                }
                Tcgen05Op::Copy(copy) => {
                    (Copy, format!("copies into {}", tmem(copy.address)), joins(Unit::TensorCore))
                }
                Tcgen05Op::Shift { address, .. } => {
                    (Copy, format!("shifts {}", tmem(*address)), joins(Unit::TensorCore))
                }
                Tcgen05Op::Load(load) => {
                    (Access, format!("reads {}", tmem(load.address)), Role::None)
                }
                Tcgen05Op::Store(store) => {
                    (Access, format!("writes {}", tmem(store.address)), Role::None)
                }
                Tcgen05Op::Commit { mbarrier, .. } => {
                    let label = format!("signals {}", self.mbarrier_at(mbarrier)?.1);
                    (Signal, label, Role::Follows(Unit::TensorCore))
                }
                Tcgen05Op::WaitLoads => (Wait, "has waited for its TMEM loads".into(), Role::None),
                Tcgen05Op::WaitStores => {
                    (Wait, "has waited for its TMEM stores".into(), Role::None)
                }
                _ => return None,
            },
            Op::Fence(Fence::AsyncProxy { .. }) => {
                (EventKind::Barrier, "a fence of the async proxy".into(), Role::None)
            }
            Op::TryCancel { .. } => (Signal, CANCELS.into(), Role::None),
            _ => return None,
        };
        Some(Intent { kind, label, role })
    }

    /// The buffer that an address points into, unless it is the thread's own.
    fn buffer_at(&self, address: &Address) -> Option<String> {
        match self.memory.pointer(self.warp, address, self.lane).ok()? {
            Pointer::Shared(at) => Some(shared_element(self.memory.program, at).0),
            Pointer::Global { buffer, .. } => {
                Some(self.memory.program.global_buffers[buffer].name.clone())
            }
            Pointer::Parameters { .. } | Pointer::Local { .. } => None,
        }
    }

    fn mbarrier_at(&self, address: &Address) -> Option<(SharedPointer, String)> {
        let at = self.memory.shared_pointer(self.warp, address, self.lane).ok()?;
        Some((at, mbarrier::name(self.memory.program, at)))
    }

    fn fills(&self, dst: &Address, src: &Tile) -> Role {
        let Ok(at) = self.memory.shared_pointer(self.warp, dst, self.lane) else {
            return Role::None;
        };
        let origin = at.origin.map(|id| &self.memory.program.shared_buffers[id.0 as usize]);
        let coordinate = |&reg: &Reg| self.warp.word(reg, self.lane) as i32;
        Role::Fills {
            buffer: shared_element(self.memory.program, at).0,
            byte: at.offset.wrapping_sub(origin.map_or(0, |buffer| buffer.start)),
            holds: format!(
                "{:?}",
                src.coordinates.iter().rev().map(coordinate).collect::<Vec<_>>()
            ),
        }
    }
}
