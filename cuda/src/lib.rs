//! Stands in for `libcudart.so.13`: C's types and CUDA's names over [`tilesim_runtime::context`].
//!
//! # Safety
//! Every exported function trusts what the runtime API's documentation asks of its caller, and no more:
//! a pointer to a result, a struct or a list is null or valid, and a copy's host memory is there until
//! the copy has run. Handles and device pointers are numbers that are looked up, and never followed.
#![cfg(target_os = "linux")]
#![expect(unsafe_code, reason = "this crate is the C boundary")]
#![expect(non_snake_case, reason = "the functions have CUDA's names")]

mod api;
mod assembler;
mod boundary;
mod fatbin;
mod names;
mod program;
mod registry;
mod session;
mod sites;
mod standalone;
mod types;

pub use boundary::install;
pub use program::{Obstacle, exported_functions, obstacle};
pub use session::{Host, Session};
