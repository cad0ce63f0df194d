//! The exported functions, in the groups of the runtime API's manual.

mod attributes;
mod copies;
mod device;
pub mod driver;
mod errors;
mod graphs;
mod kernels;
mod lacking;
mod launch;
mod memory;
mod modules;
mod nodes;
mod streams;
