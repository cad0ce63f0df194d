//! The conditions of `wmma.load` and `wmma.store` (9.7.14.4.2).

use tilesim_isa::gpu::mma_sync::WmmaAccess;

use crate::Fault;
use crate::gpu::machine::{Flow, Issue, illegal};

pub fn begin_access(access: &WmmaAccess, warp: &Issue) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX) {
        return Ok(blocked);
    }
    if warp.live != u32::MAX {
        return Err(illegal("`wmma` needs all 32 threads of a warp"));
    }
    let address = warp.agreed(access.address, "the address of a `wmma` matrix")?;
    let stride = warp.agreed(access.stride, "the stride of a `wmma` matrix")?;
    let alignment = u64::from(access.alignment);
    let elements = (8 * alignment / u64::from(access.element_bits)).max(1);
    if let excess @ 1.. = address % alignment {
        return Err(illegal(format!(
            "a `wmma` matrix must start at a multiple of {alignment} bytes, but this one starts {excess} after one"
        )));
    }
    if !stride.is_multiple_of(elements) {
        return Err(illegal(format!(
            "the stride of this `wmma` matrix must be a multiple of {elements} elements, but it is {stride}"
        )));
    }
    Ok(Flow::Next)
}
