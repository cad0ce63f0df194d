//! The GPU instruction set: flat, typed and at PTX's level, over the register slots of a warp.
//!
//! Section numbers in this module are those of the PTX ISA manual.

pub mod address;
pub mod alu;
pub mod barrier;
pub mod descriptor;
mod device;
#[warn(missing_docs)]
mod element_layout;
pub mod heap;
mod instruction;
pub mod mbarrier;
pub mod memory;
pub mod mma_sync;
pub mod occupancy;
mod program;
mod register;
pub mod semantics;
pub mod sparsity;
pub mod stack;
mod swizzle;
pub mod tcgen05;
pub mod thread_async;
pub mod tma;
mod unwritten;
pub mod warp;
pub mod wgmma;
mod window;

pub use address::{Address, SharedId, Space};
pub use device::Device;
pub use element_layout::ElementLayout;
pub use instruction::{Caveat, Claim, Guard, Instruction, Op, Special, Uses};
pub use program::{
    GlobalBuffer, LocalArray, Program, RegisterBounds, Residency, Shape, SharedBuffer, TmemBuffer,
    product,
};
pub use register::{Reg, Role};
pub use swizzle::{Swizzle, TmaSwizzle};
pub use unwritten::{ByteSet, Stretch, Unwritten};
pub use window::Window;

/// The threads of a warp.
pub const LANES: usize = 32;
