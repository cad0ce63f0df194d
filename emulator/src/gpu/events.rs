//! What units announce as they execute, and the trait that receives it.
//!
//! Observers are statically dispatched, and their `observe` is always inlined. So the `match` on an
//! event folds away where the event is made, and one that nobody handles costs nothing.

use std::ops::Range;

use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::memory::MatrixLayout;
use tilesim_isa::gpu::mma_sync::{MmaSync, ROWS, ScaleFields};
use tilesim_isa::gpu::tcgen05::{Band, Collector, TmemAddress, TmemTransfer};
use tilesim_isa::gpu::wgmma::Wgmma;
use tilesim_isa::gpu::{Instruction, Reg};
use tilesim_isa::mma::{Arithmetic, DEPTH_BYTES};

use super::machine::{
    Access, Effect, Field, Flow, Issue, Lanes, Pointer, SharedPointer, Source, TensorMma, Warp,
};
use super::memory::{Deferred, Footprint, Memory, Pieces, Rows, Scattered, Span};
use crate::tensor_core::Operand;
use crate::verdict::Evidence;
use crate::{Fault, Finding, Stop};

/// Watches one cluster. It can end the run, but it cannot change a byte.
pub trait Observer {
    fn observe(&mut self, event: &Event);

    /// Unless some observer says so, a warp announces neither its arithmetic nor an instruction
    /// that a guard turns off in every lane. It asks again after each instruction that it announces.
    fn follows_every_instruction(&self, _warp: u32) -> bool {
        false
    }

    /// Whether a warp that is followed announces the arithmetic that reads or writes these registers.
    fn follows_arithmetic(&self, warp: u32, _registers: [Reg; 4]) -> bool {
        self.follows_every_instruction(warp)
    }

    /// Whether a field is known to hold a value that nobody wrote. No such value is illegal: it is
    /// reported where it starts to matter.
    fn knows_undefined(&self, _block: usize, _field: Field) -> bool {
        false
    }

    /// Likewise, for any bit of a lane's register.
    fn knows_undefined_register(&self, _warp: u32, _reg: Reg, _lane: usize) -> bool {
        false
    }

    /// Comes after [`Event::Reached`] and [`Event::Ended`], for an observer that stops at once.
    fn checkpoint(&mut self, _warp: &Issue, _memory: &Memory) -> Result<(), Stop> {
        Ok(())
    }

    /// About how much memory it has taken, which counts towards a limit.
    fn record_bytes(&self) -> usize {
        0
    }

    /// Hands over what it has found since the last round.
    fn report(&mut self, _warps: &[Warp], _findings: &mut Vec<Finding>) {}

    /// Likewise, whatever keeps this run from speaking for every schedule.
    fn doubt(&mut self, _evidence: &mut Evidence) {}
}

/// No observer at all.
impl Observer for () {
    #[inline(always)]
    fn observe(&mut self, _: &Event) {}
}

/// A `warp` that is a number counts within the cluster.
#[rustfmt::skip]
pub enum Event<'a> {
    /// `lanes` have come to an instruction. Its guard leaves those of the warp's mask, or none.
    Reached { warp: &'a Issue<'a>, instruction: &'a Instruction, lanes: u32, memory: &'a Memory<'a> },
    /// Some lanes have executed it, or have tried to.
    Ended { warp: &'a Issue<'a>, instruction: &'a Instruction, flow: &'a Result<Flow, Fault> },
    WarpExited { block: usize, index: usize },
    ClusterExited,

    /// An access that is within its bounds. An asynchronous one is made when it is issued.
    Access { by: Access, effect: Effect, extent: Extent<'a>, memory: &'a Memory<'a> },
    /// Where the data of the latest accesses has come from and gone to.
    Moved { by: Access, data: Move<'a>, memory: &'a Memory<'a> },
    /// An atomic has been logged in place of its accesses. All lanes of a flag have the same word.
    Deferred { atomic: &'a Deferred, operand: Reg, is_flag: bool },
    /// A TMA store goes on beyond the `bytes` that are left of a row.
    Spilled { by: Access, row: Pointer, bytes: usize },

    /// One store of two `lanes` has put different values in one place. The second's has stayed.
    Collided { by: Access, at: SharedPointer, lanes: [usize; 2] },
    /// Some lanes have chosen between values by a predicate, or have combined two predicates.
    Chosen { warp: &'a Issue<'a>, pc: usize, op: AluOp, src: [Reg; 3], lanes: u32 },

    Fence { warp: u32, fence: Fence },
    TensorMapAcquired { warp: u32, at: Pointer },

    GroupCommitted { warp: u32, queue: Queue },
    GroupsAwaited { warp: u32, queue: Queue, newest_pending: u32 },
    /// `tcgen05.wait::ld` or `tcgen05.wait::st`.
    TmemAwaited { warp: u32, loads: bool },

    BarrierArrived { warp: u32, barrier: Barrier, will_wait: bool, relaxed: bool, completes: bool },
    BarrierPassed { warp: u32, barrier: Barrier },
    /// The barrier that the warp passes lacks threads of its count, and all of those have exited.
    BarrierCutShort,
    MbarrierInitialized { by: Access, at: SharedPointer },
    MbarrierInvalidated { by: Access, at: SharedPointer },
    MbarrierExamined { by: Access, at: SharedPointer },
    /// By the warp itself or by the unit on its route. Bytes that are delivered count as negative.
    MbarrierSignalled { by: Access, at: SharedPointer, arrives: bool, bytes: i64, completes: bool },
    /// A wait that finds the latest phase complete, or else must block for the open one.
    MbarrierAwaited { by: Access, at: SharedPointer, passes: bool },

    /// Responses to `try_cancel` land between instructions, in the order of their requests.
    ResponseRequested { warp: u32 },
    /// The events from here to [`Event::ResponseLanded`] are those of the oldest request.
    ResponseLanding { warp: u32 },
    ResponseLanded { warp: u32 },

    /// These shared addresses and columns of tensor memory begin a new life.
    ScopeEntered { block: usize, shared: Range<u32>, tensor: Range<u32> },
    TmemAllocated { by: Access, block: usize, columns: Range<u32>, paired: bool },
    TmemFreed { by: Access, block: usize, columns: Range<u32>, paired: bool },

    /// A `tcgen05.mma` has been issued. Unless it discards the collector buffer, `lines` has a hash
    /// of each row or column of the operand that the buffer is for.
    Collected { mma: &'a TensorMma, block: usize, of_b: bool, collector: Collector, lines: &'a [u64] },
    /// The accesses that follow are those of a shift, even if the instruction is an MMA.
    Shifting,

    /// A thread's local memory from `at` on, or a block of the heap, begins a new life.
    StackAllocated { by: Access, at: Pointer, bytes: usize, is_unwritten: bool },
    HeapAllocated(&'a Span),
    /// The line that has just been written has no value.
    Discarded(Pointer),

    /// The tensor core is about to add a product to `d`.
    Accumulating { d: &'a [u32] },
    Accumulated { arithmetic: Arithmetic, factors: Factors<'a>, d: &'a [u32], row_stride: usize },
}

/// The bytes of one access.
#[rustfmt::skip]
pub enum Extent<'a> {
    Bytes { at: Pointer, count: usize },
    /// Those of a warp in global memory. Of a write, only the `changed` lanes are not silent.
    Rows { places: &'a Rows, changed: u32 },
    /// Those of some of the lanes.
    Scattered { places: &'a Scattered, lanes: u32 },
    /// Some rows of an `ldmatrix` or `stmatrix`, by the lanes that have their addresses.
    MatrixRows { places: &'a Scattered, rows: u32 },
    /// What a `cp.async` reads.
    Pieces(&'a Pieces),
    /// Whole chunks, in the block and the buffer of `at`.
    Chunks { at: SharedPointer, footprint: &'a Footprint },
    Tmem { block: usize, lanes: Range<u32>, columns: Range<u32> },
}

/// Where the lanes of a load or a store each have their bytes.
#[derive(Clone, Copy)]
pub enum Places<'a> {
    Same(Pointer),
    Rows(&'a Rows),
    Scattered(&'a Scattered),
}

/// A flow of data. What a unit holds on the way is *staged*, or is one of its operands.
#[rustfmt::skip]
pub enum Move<'a> {
    Load { dst: &'a [Reg], lanes: u32, from: Places<'a>, bytes: usize },
    Store { src: &'a [Reg], lanes: u32, to: Places<'a>, bytes: usize },
    LoadRow { dst: &'a [Reg], row: usize, layout: MatrixLayout, from: Pointer },
    StoreRow { src: &'a [Reg], row: usize, layout: MatrixLayout, to: Pointer },
    /// All the rows of an instruction.
    LoadRows { dst: &'a [Reg], layout: MatrixLayout, from: &'a Scattered },
    StoreRows { src: &'a [Reg], layout: MatrixLayout, to: &'a Scattered },
    /// Each lane's piece has gone to its place.
    CopyPieces { from: &'a Pieces, to: &'a Scattered },
    /// Comes between an atomic's read of `old` and its write, and stages the new value.
    Update { update: &'a Update<'a>, old: u64 },
    /// `sources` has the lane that each one reads. The `strays` read one that takes no part.
    Shuffle { dst: Reg, in_range: Reg, value: Reg, lanes: u32, sources: &'a Lanes, strays: u32 },
    /// Each lane's result is computed from the values of its whole group.
    Combine { dst: Reg, value: Reg, lanes: u32, groups: &'a Lanes },
    /// The same for one lane, where parts of its group have their values in different registers.
    CombineApart { dst: Reg, lane: usize, parts: &'a [(Reg, u32)] },

    StageChunks { from: SharedPointer, footprint: &'a Footprint },
    /// What is staged from here on is gathered from parts, and from constants between them.
    StageNothing,
    /// These of the staged bytes have been read from memory, or have been combined with it.
    StagePart { bytes: Range<usize>, from: Pointer },
    /// There are now `count` staged bytes, each made of its `sources` among those before.
    Restage { count: usize, sources: &'a dyn Fn(usize) -> Range<usize> },
    /// These of every `period` of the `count` staged bytes have no value that the manual gives.
    StageIndeterminate { bytes: Range<usize>, period: usize, count: usize },
    /// These of the staged bytes have been written.
    Unstage { bytes: Range<usize>, to: Pointer },
    /// All have, to a footprint in its order.
    UnstageChunks { block: usize, footprint: &'a Footprint },
    /// All have, a row to each lane. Elements of `narrow_bits` have been given a byte each.
    UnstageToTmem { block: usize, lanes: &'a [Range<u32>], columns: Range<u32>, narrow_bits: Option<u32> },
    /// Each lane but the last of its quarter has taken the cells of the next.
    ShiftTmem { block: usize, columns: Range<u32> },
    /// The `parts` of the columns of some lanes, from `first` on. The route says which way.
    TmemTransfer { transfer: &'a TmemTransfer, block: usize, first: TmemAddress, parts: [Range<u32>; 2] },

    SharedOperand { slot: Slot, source: &'a Source, footprint: &'a Footprint },
    /// The rows of A.
    TmemOperand { block: usize, lanes: Range<u32>, columns: Range<u32> },
    /// A sparse one has the `indices` of each row.
    MmaSync { mma: &'a MmaSync, indices: Option<&'a [u64; ROWS]>, scales: Option<&'a [ScaleFields; 2]> },
    Wgmma { mma: &'a Wgmma, accumulates: bool, indices: Option<&'a [u64; ROWS]> },
    /// One band of it. `metadata` has a value for each of its rows if it is sparse.
    TensorMma { mma: &'a TensorMma, block: usize, band: &'a Band, metadata: &'a [u64] },
}

/// One lane's atomic: the `size` bytes `at` become `op(old, values[0], values[1])`.
pub struct Update<'a> {
    pub op: AluOp,
    pub lane: usize,
    pub at: Pointer,
    pub size: usize,
    pub values: [u64; 2],
    /// The registers that each value came from, lowest first.
    pub operands: [&'a [Reg]; 2],
    pub dst: Option<Reg>,
}

/// An operand that the tensor core holds. B comes in up to four parts.
#[derive(Clone, Copy)]
pub enum Slot {
    A,
    B(usize),
}

/// The rows of A and the columns of B.
pub enum Factors<'a> {
    Decoded([&'a Operand; 2]),
    Encoded([&'a [[u8; DEPTH_BYTES]]; 2]),
}

/// Asynchronous operations that a warp commits and awaits in groups.
#[derive(Clone, Copy)]
pub enum Queue {
    ThreadCopies,
    /// Each lane has groups of its own. A wait may be for their reads only.
    BulkCopies {
        lanes: u32,
        reads_only: bool,
    },
    Wgmma,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Barrier {
    Named { block: usize, id: usize },
    Cluster,
}
