//! Writes to users' files and terminals without harm to either.

pub mod replace;
pub mod signals;
pub mod terminal;
