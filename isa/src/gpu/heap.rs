//! CUDA's `malloc` and `free`.
//!
//! The heap is a variable of the module, with all its records. So it lasts from launch to launch,
//! and is captured and taken back like any other memory.

use super::Reg;
use super::register::Visitor;

pub const NAME: &str = "the heap";
/// The default of `cudaLimitMallocHeapSize`.
pub const CAPACITY: usize = 8 << 20;
/// The unit of allocation, and its least alignment.
pub const GRANULE: usize = 16;
/// After the bytes themselves: a state for each, eight bytes for each granule, and the allocator's own.
pub const STATES: usize = CAPACITY;
pub const BLOCKS: usize = STATES + CAPACITY;
pub const ALLOCATOR: usize = BLOCKS + CAPACITY / GRANULE * 8;
pub const VARIABLE_BYTES: usize = ALLOCATOR + 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeapOp {
    /// Gives a null pointer if there is no room.
    Allocate {
        dst: Reg,
        bytes: Reg,
        alignment: Reg,
    },
    Free {
        pointer: Reg,
    },
}

impl HeapOp {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            HeapOp::Allocate { dst, bytes, alignment } => v.reads([bytes, alignment]).writes([dst]),
            HeapOp::Free { pointer } => v.reads([pointer]),
        }
    }
}
