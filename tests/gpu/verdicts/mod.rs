//! Holds every verdict of "deterministic" to a search of all interleavings, on small random programs.
//!
//! The search shares no code with the emulator, and knows nothing of its conditions.

mod by_hand;
mod comparison;
mod generator;
mod known_answers;
mod program;
mod ptx;
mod reasons;
mod search;
