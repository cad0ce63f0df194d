//! Holds the race checker to searches of every interleaving, on small random programs.
//!
//! `copies` has asynchronous copies within a block. The other files have the memory model of the PTX
//! manual's chapter 8, and share no code with the checker.

mod axioms;
mod comparison;
mod copies;
mod generator;
mod known_answers;
mod program;
mod ptx;
mod search;
