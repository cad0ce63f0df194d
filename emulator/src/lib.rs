//! Executes the programs of `tilesim-isa`: memories, units, the two executors and their findings.
//!
//! Nothing here knows about MLIR, PTX text, Python or files.

mod access;
mod clock;
mod finding;
pub mod gpu;
mod printed;
pub mod probe;
mod random;
mod run;
mod shadow;
pub mod single;
pub mod tensor_core;
pub mod tpu;

pub use access::{Access, AccessKind, Actor, Proxy};
pub use finding::{Fault, Finding, Kind, Party, Severity};
pub use run::{
    Buffers, Checks, Ignore, Interrupt, Options, Progress, Report, Stop, report_at_launch,
};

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
