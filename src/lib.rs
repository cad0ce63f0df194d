//! Runs Hopper, Blackwell and TPU kernels on a CPU.
//!
//! A [`Launch`] describes a kernel as JAX lowered it. [`Kernel::lower`] reads it once, and
//! [`Kernel::run`] executes it on plain byte buffers.

mod kernel;

pub use kernel::{Error, Kernel};
pub use tilesim_emulator::{
    Actor, Buffers, Checks, Finding, Interrupt, Kind, Options, Party, Report, Severity,
};
pub use tilesim_frontend::{Array, Launch, MeshAxis};
pub use tilesim_isa::number::{Dtype, Float};
pub use tilesim_isa::target::Chip;
pub use tilesim_isa::{Site, Target, Unsupported};
