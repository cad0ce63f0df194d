//! Executes the programs of `tilesim-isa`: memories, units, the two executors and their findings.
//!
//! Nothing here knows about MLIR, PTX text, Python or files.

mod access;
mod clock;
mod finding;
pub mod gpu;
mod printed;
mod random;
mod run;
mod shadow;
pub mod single;
pub mod tensor_core;
pub mod tpu;

pub use access::{Access, AccessKind, Actor, Proxy};
pub use finding::{Fault, Finding, Kind, Party, Severity};
pub use run::{Buffers, Checks, Ignore, Interrupt, Options, Report, Stop, report_at_launch};
