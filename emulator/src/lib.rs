//! Executes the programs of `tilesim-isa`: memories, units, the two executors and their findings.
//!
//! Nothing here knows about MLIR, PTX text, Python or files.

#[warn(missing_docs)]
mod access;
mod clock;
#[warn(missing_docs)]
mod finding;
pub mod gpu;
mod host;
mod printed;
pub mod probe;
mod random;
#[warn(missing_docs)]
mod run;
mod shadow;
#[warn(missing_docs)]
pub mod single;
pub mod tensor_core;
pub mod tpu;

pub use access::Actor;
use access::{Access, AccessKind, Proxy};
pub use finding::{Fault, Finding, Kind, Party, Severity};
pub use host::has_room;
pub use run::{
    Buffers, Checks, Ignore, Interrupt, Options, Progress, Report, Stop, report_at_launch,
};

/// What unwritten memory holds: a NaN in every float format that has one, and -1 as an integer.
pub(crate) const POISON: u8 = 0xff;

/// Each vector path that this CPU can run, for the tests that hold them equal.
#[cfg(test)]
fn simd_levels() -> Vec<fearless_simd::Level> {
    use fearless_simd::Level;
    let best = Level::new();
    let mut levels = vec![best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(
        best.as_avx2().map(Level::Avx2).into_iter().chain(best.as_sse4_2().map(Level::Sse4_2)),
    );
    levels
}
