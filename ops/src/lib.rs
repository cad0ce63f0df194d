//! One copy, MMA or block pipeline at a time: [`read`] takes it from a file, [`config`] describes
//! and checks it, and [`single`] runs it.
//!
//! Nothing here knows about the command line.

#![warn(missing_docs)]

pub mod config;
pub mod read;
pub mod single;
