//! The bounds of a thread's local memory, and of the arrays in it.

use tilesim_isa::gpu::Program;
use tilesim_isa::gpu::address::split_local;

use super::shared::out_of_bounds;
use crate::{AccessKind, Fault};

/// Checks an access of `count` bytes, and returns its offset in the thread's local memory.
#[inline]
pub(super) fn admit(
    program: &Program,
    address: u32,
    count: usize,
    kind: AccessKind,
) -> Result<usize, Fault> {
    let (array, offset) = split_local(address);
    let stack = "the thread's local memory";
    let (name, start, bytes) = match array.map(|number| program.local_arrays.get(number)) {
        Some(Some(array)) => (&*array.name, array.start, array.bytes),
        Some(None) => return Err(outside(stack, program.local_bytes, address.into(), count, kind)),
        None => (stack, 0, program.local_bytes),
    };
    match offset - i64::from(start) {
        within if within >= 0 && within + count as i64 <= bytes.into() => Ok(offset as usize),
        within => Err(outside(name, bytes, within, count, kind)),
    }
}

#[cold]
fn outside(name: &str, size: u32, offset: i64, count: usize, kind: AccessKind) -> Fault {
    out_of_bounds(name, size, offset, count, kind).with_help(
        "keep the index within the array: on a chip, it reaches the thread's other variables",
    )
}
