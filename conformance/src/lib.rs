//! Golden data recorded from chips and from JAX, and the code that replays it through the emulator.

mod case;
mod encode_tiled;
mod family;
pub mod fuzz;
pub mod generate;
mod kernel;
mod launch;
mod mma;
mod mma_sync;
mod mma_types;
mod npy;
mod published;
mod records;
pub mod reference;
mod runner;
mod scalar;
mod snippet;
mod tma;
mod verdict;
mod warp;
mod wgmma;

use records::{Array, Arrays};

pub use case::{Case, Miss, Outcome};
pub use npy::npy_header;
pub use records::{ReadError, read_json_lines};
pub use runner::{golden_folder, run, run_verdicts};

/// The operations that a compiler checks, and so `golden/verdicts/` has a file for.
pub fn operations_with_verdicts() -> impl Iterator<Item = &'static str> {
    tilesim_ops::config::Operation::NAMES.iter().copied().filter(|&op| op != "tensor_copy")
}
