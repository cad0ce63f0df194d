//! Instructions.

use super::Address;
use super::alu::AluOp;
use super::barrier::{BarrierOp, Fence};
use super::heap::HeapOp;
use super::mbarrier::Mbarrier;
use super::memory::{FillOp, MemoryOp};
use super::mma_sync::{MmaSync, WmmaAccess};
use super::register::{Reg, Role, Visitor};
use super::stack::StackOp;
use super::tcgen05::Tcgen05Op;
use super::thread_async::ThreadAsyncOp;
use super::tma::TmaOp;
use super::warp::WarpOp;
use super::wgmma::WgmmaOp;
use crate::SiteId;
use crate::feature::Feature;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    pub predicate: Reg,
    pub negated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub op: Op,
    pub guard: Option<Guard>,
    pub site: SiteId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Sources that `op` does not use repeat the first.
    Alu {
        op: AluOp,
        dst: Reg,
        src: [Reg; 3],
    },
    Special {
        dst: Reg,
        which: Special,
    },
    /// Jumps to an index into the program's instructions.
    Branch {
        target: u32,
    },
    Exit,
    Trap {
        message: Box<str>,
    },
    /// The kernel is wrong unless `value`, which is signed and has 64 bits, is a multiple `of` this.
    RequireMultiple {
        value: Reg,
        of: u32,
        claim: Claim,
    },
    /// `setmaxnreg` (9.7.19.5): each thread of the warp is to have `count` registers.
    SetRegisters {
        count: u32,
        increases: bool,
    },
    /// Stands for what tilesim cannot run, on a path that a kernel may never take.
    Unsupported {
        what: Box<str>,
    },
    /// C's `printf`. Floats are passed as f64.
    Print {
        format: Box<str>,
        arguments: Box<[Reg]>,
    },
    /// CUDA's `vprintf`: the generic addresses of a format, and of its packed arguments.
    PrintFromMemory([Reg; 2]),
    /// CUDA's `__assertfail`: the addresses of a condition's text and of a file's name, and a line.
    FailAssertion([Reg; 3]),
    Fence(Fence),
    Memory(MemoryOp),
    Fill(FillOp),
    Stack(StackOp),
    Heap(HeapOp),
    /// Does nothing, but a run that comes here does not speak for every schedule.
    Caveat(Caveat),
    Warp(WarpOp),
    Barrier(BarrierOp),
    Mbarrier(Box<Mbarrier>),
    ThreadAsync(Box<ThreadAsyncOp>),
    Tma(Box<TmaOp>),
    MmaSync(Box<MmaSync>),
    WmmaAccess(WmmaAccess),
    Wgmma(WgmmaOp),
    Tcgen05(Box<Tcgen05Op>),
    /// `clusterlaunchcontrol.try_cancel` (9.7.13.17). The opaque response is four words here: the
    /// x, y and z of the cancelled cluster's first block, and whether there was one.
    TryCancel {
        response: Address,
        mbarrier: Address,
        multicast: bool,
    },
}

/// What the next instruction leaves to a chip's timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Caveat {
    /// `mbarrier.pending_count`
    PendingCount,
    /// `st.async` and `red.async` to global memory, which are made at once here.
    UnawaitedWrite,
    /// A fence with `.sync_restrict::shared::cluster::read`, which orders writes too here.
    FenceOfReads,
}

/// Who takes a value for a multiple of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The author, with `pl.multiple_of`.
    Promise,
    /// A tiled copy, of its start along a tiled dimension.
    TiledCopy,
}

/// The special registers that differ between threads, blocks or launches. An axis is 0, 1 or 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Special {
    ThreadId(u8),
    BlockId(u8),
    GridSize(u8),
    LaneId,
    ClusterRank,
    /// `activemask`: the lanes that execute the instruction.
    ActiveLanes,
    /// `%smid`. Blocks are dealt out to the multiprocessors in turn.
    Multiprocessor,
    /// Stands in for every clock and timer: it counts how often the cluster has read one.
    Clock,
    /// A zero that stands for what varies on a chip: a clock's high word, or a warp's move to another slot.
    Drift,
    /// `%envreg1` or `%envreg2`: the high or the low word of a cooperative launch's workspace, or 0.
    GridWorkspace {
        is_high: bool,
    },
}

/// The registers of one instruction, its guard's among them.
#[derive(Clone, Debug, Default)]
pub struct Uses {
    pub reads: Vec<Reg>,
    pub writes: Vec<Reg>,
}

impl Instruction {
    pub fn uses(&self) -> Uses {
        let mut uses = Uses::default();
        self.clone().visit_registers(|reg, role| match role {
            Role::Read => uses.reads.push(*reg),
            Role::Written => uses.writes.push(*reg),
        });
        uses
    }

    /// The instructions that may run next, if this one is number `pc`.
    pub fn successors(&self, pc: usize) -> impl Iterator<Item = usize> + use<> {
        let (target, ends) = match self.op {
            Op::Branch { target } => (Some(target as usize), true),
            Op::Exit | Op::Trap { .. } => (None, true),
            _ => (None, false),
        };
        target.into_iter().chain((self.guard.is_some() || !ends).then_some(pc + 1))
    }

    pub fn visit_registers(&mut self, mut visit: impl FnMut(&mut Reg, Role)) {
        let v = &mut Visitor(&mut visit);
        v.reads(self.guard.as_mut().map(|guard| &mut guard.predicate));
        match &mut self.op {
            Op::Alu { dst, src, .. } => v.reads(src).writes([dst]),
            Op::Special { dst, .. } => v.writes([dst]),
            Op::Fence(Fence::TensorMapAcquire(map)) => v.reads([&mut map.base]),
            Op::Branch { .. }
            | Op::Exit
            | Op::Trap { .. }
            | Op::Unsupported { .. }
            | Op::Caveat(_)
            | Op::SetRegisters { .. }
            | Op::Fence(_) => v,
            Op::RequireMultiple { value, .. } => v.reads([value]),
            Op::Print { arguments, .. } => v.reads(arguments),
            Op::PrintFromMemory(operands) => v.reads(operands),
            Op::FailAssertion(operands) => v.reads(operands),
            Op::Memory(op) => op.visit(v),
            Op::Fill(op) => op.visit(v),
            Op::Stack(op) => op.visit(v),
            Op::Heap(op) => op.visit(v),
            Op::Warp(op) => op.visit(v),
            Op::Barrier(op) => op.visit(v),
            Op::Mbarrier(op) => op.visit(v),
            Op::ThreadAsync(op) => op.visit(v),
            Op::Tma(op) => op.visit(v),
            Op::MmaSync(op) => op.visit(v),
            Op::WmmaAccess(op) => v.reads([&mut op.address, &mut op.stride]),
            Op::Wgmma(op) => op.visit(v),
            Op::Tcgen05(op) => op.visit(v),
            Op::TryCancel { response, mbarrier, .. } => {
                v.reads([&mut response.base, &mut mbarrier.base])
            }
        };
    }
}

impl Op {
    /// What a chip must have to run it, if some target lacks that.
    pub fn requires(&self) -> Option<Feature> {
        Some(match self {
            Op::Wgmma(_) => Feature::Wgmma,
            Op::Tcgen05(op) => op.requires(),
            Op::TryCancel { .. } => Feature::ClusterLaunchControl,
            Op::Fill(FillOp::Zeros { .. }) => Feature::BulkStore,
            Op::Tma(op) => op.requires(),
            Op::Memory(
                MemoryOp::LoadMatrix { layout, .. } | MemoryOp::StoreMatrix { layout, .. },
            ) if layout.is_of_bytes() => Feature::ByteMatrices,
            _ => return None,
        })
    }

    /// Whether a device compiler drops the instruction when nothing uses its results.
    pub fn is_removable(&self) -> bool {
        match self {
            Op::Alu { .. } | Op::Special { .. } => true,
            Op::Memory(op) => op.is_weak_load(),
            Op::Warp(op) => !matches!(op, WarpOp::Sync { .. }),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_instruction_fits_a_cache_line() {
        assert!(size_of::<super::Instruction>() <= 64, "{}", size_of::<super::Instruction>());
    }
}
