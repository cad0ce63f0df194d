//! Executes the programs of `tilesim-isa`: memories, units, the two executors and their findings.
//!
//! Nothing here knows about MLIR, PTX text, Python or files.

pub mod check;
#[warn(missing_docs)]
mod finding;
pub mod gpu;
pub mod handover;
mod host;
mod printed;
pub mod probe;
mod random;
#[warn(missing_docs)]
mod run;
#[warn(missing_docs)]
mod tensor;
pub mod tensor_core;
pub mod tpu;
mod verdict;

use check::AccessKind;
pub use finding::{Actor, Fault, Finding, Kind, Party, Severity, Stop};
pub use host::has_room;
use run::POISON;
pub use run::{
    Buffers, Checks, EXPLORING_SEEDS, Ignore, Interrupt, Known, Options, Progress, Report, Require,
    report_at_launch,
};
pub use tensor::{Element, Tensor};
use tilesim_isa::Producer;
pub use verdict::{Reason, StandIn, Verdict};

/// Each vector path that this CPU can run, for the tests that hold them equal.
#[cfg(test)]
fn simd_levels() -> Vec<fearless_simd::Level> {
    use fearless_simd::Level;
    let best = Level::new();
    let mut levels = vec![best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(best.as_avx2().map(Level::Avx2));
    levels
}
