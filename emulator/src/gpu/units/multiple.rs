//! The values that JAX's lowering takes for multiples, and then divides without a check.

use tilesim_isa::gpu::{Claim, Reg};

use crate::Fault;
use crate::gpu::machine::{Issue, illegal};

pub fn require(value: Reg, of: u32, claim: Claim, warp: &Issue) -> Result<(), Fault> {
    let mut values = warp.lanes().map(|lane| warp.registers.get(value, lane) as i64);
    let Some(value) = values.find(|value| value % i64::from(of) != 0) else { return Ok(()) };
    Err(match claim {
        Claim::Promise => illegal(
            format!("`pl.multiple_of` promises a multiple of {of}, but the value is {value}"),
        )
        .with_note("the compiler relies on the promise, so a chip may use other elements than the kernel names")
        .with_help(format!("round the value down to a multiple of {of}, or promise only what holds")),
        Claim::TiledCopy => illegal(format!(
            "a tiled copy must start at a multiple of its tile's {of} elements, but it starts at {value}"
        ))
        .with_note("on a chip, each tile of the copy is cut off at the end of the array's tile in which it starts")
        .with_help("copy from the start of the tile, or use a buffer without a `TilingTransform`"),
    })
}
