//! What the chips are: number formats, targets, descriptors, layouts and the two instruction sets.
//!
//! Everything here is pure data and functions. Nothing knows about memory, scheduling or files.

pub mod feature;
pub mod gpu;
pub mod mma;
#[warn(missing_docs)]
pub mod number;
#[warn(missing_docs)]
mod producer;
mod shape;
pub mod source;
pub mod spelling;
mod stand_in;
#[warn(missing_docs)]
pub mod target;
mod text;
pub mod tpu;

pub use producer::Producer;
pub use shape::host_shape;
pub use source::{Site, SiteId, Sites, Unsupported};
pub use stand_in::StandIns;
pub use target::Target;
pub use text::decode_text;
