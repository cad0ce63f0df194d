//! Turns the MLIR and PTX text of a kernel into a program of `tilesim-isa`, with source lines.
//!
//! Nothing here knows how a program executes.

mod error;
pub mod gpu;
#[warn(missing_docs)]
mod launch;
pub mod legality;
mod mlir;
mod ptx;
#[warn(missing_docs)]
mod ptx_call;
pub mod tpu;

/// Says whether the process can have so many more bytes.
pub type HasRoom = fn(u64) -> bool;

pub use error::Error;
pub use launch::{Array, Launch, MeshAxis, Scratch, ScratchMemory};
pub use ptx_call::{Param, Pointer, PtxCall, TensorMapParam};
