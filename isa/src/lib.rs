//! What the chips are: number formats, targets, descriptors, layouts and the two instruction sets.
//!
//! Everything here is pure data and functions. Nothing knows about memory, scheduling or files.

#[warn(missing_docs)]
pub mod config;
pub mod gpu;
pub mod mma;
#[warn(missing_docs)]
pub mod number;
#[warn(missing_docs)]
mod shape;
pub mod source;
pub mod spelling;
#[warn(missing_docs)]
pub mod target;
pub mod tpu;

pub use shape::host_shape;
pub use source::{Site, SiteId, Sites, Unsupported};
pub use target::Target;
