//! Golden data recorded on chips, and the code that replays it through the emulator.
