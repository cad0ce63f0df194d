//! Captures, their replays, and views of those. The command and the Python package share them.

mod capture;
mod capture_file;
mod heat_map;
mod page;
mod perfetto;
mod sources;
mod window;

pub use self::capture::{Capture, Replay, Settings};
pub use self::capture_file::{MAGIC, MAX_MIB};
