//! Golden data recorded on chips, and the code that replays it through the emulator.

pub mod mma;
mod records;

pub use records::{Array, Arrays, ReadError, read_json_lines};
