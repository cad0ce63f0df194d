//! The TPU's instruction set: one instruction works on a whole tile.
//!
//! A tile is a row-major run of 32-bit lanes, and a scalar is a tile of one. A float of any format
//! is held as the `f32` of the same value, an integer is sign-extended, and so *true* is all ones.
//! Narrow types exist only in memory and in the conversions that the frontend inserts.

mod compute;
mod instruction;
mod program;
pub mod vmem;

pub use compute::{Across, Binary, Compute, Dimension, Matmul, Relation, Unary};
pub use instruction::{
    Dma, Function, Indices, Indirect, Instruction, Iteration, Manner, MxuQueue, Notation, Op, Peer,
    Place, Printed, Ref, Size, Slot, Transform,
};
pub use program::{
    Buffer, GridAxis, Indexing, Operand, Parameter, Program, Space, Subcores, Window, tiling,
};

/// The columns of a vector register.
pub const LANES: u64 = 128;
/// Its rows, of 32-bit elements.
pub const SUBLANES: u64 = 8;
/// All its elements.
pub const VREG_LANES: usize = (SUBLANES * LANES) as usize;
