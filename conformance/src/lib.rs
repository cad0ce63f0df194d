//! Golden data recorded on chips, and the code that replays it through the emulator.

mod case;
mod encode_tiled;
mod family;
pub mod generate;
mod mma;
mod mma_sync;
mod published;
mod records;
mod runner;
mod tma;
mod verdict;
mod wgmma;

pub use case::{Case, Miss, Outcome};
pub use records::{Array, Arrays, ReadError, read_json_lines};
pub use runner::{golden_folder, run};
