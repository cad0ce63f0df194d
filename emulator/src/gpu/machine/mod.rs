//! The state of warps, and the words in which every other layer describes what they do.

mod access;
mod issue;
mod mma;
mod pointer;
pub mod registers;
mod shape;
mod warp;

pub use self::access::{Access, Effect, Route, Threads};
pub use self::issue::Issue;
pub use self::mma::{Field, QUARTER, Source, TensorMma};
pub use self::pointer::{Pointer, SharedPointer};
pub use self::registers::{Lanes, Registers, WriteMask};
pub use self::shape::{ClusterId, block_id, warpgroup, warps_per_block};
pub use self::warp::{Collective, Flow, Path, Wait, Warp};
use crate::{Fault, Kind};

#[cold]
pub fn illegal(message: impl Into<String>) -> Fault {
    Fault::new(Kind::IllegalInstruction, message)
}

/// The positions of the set bits, lowest first.
pub fn members(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}
