//! The verdict and the schedules of small TPU programs.

mod conditions;
mod draw;
mod interleavings;
mod launch;
mod search;
mod sketch;
