//! `malloc` and `free`. The lanes take turns.

use tilesim_isa::gpu::heap::HeapOp;

use super::Port;
use crate::Fault;
use crate::gpu::events::Observer;
use crate::gpu::machine::{Issue, Route};

pub fn execute(op: HeapOp, warp: &mut Issue, port: &mut Port<impl Observer>) -> Result<(), Fault> {
    for lane in warp.lanes() {
        match op {
            HeapOp::Allocate { dst, bytes, alignment } => {
                let [bytes, alignment] =
                    [bytes, alignment].map(|reg| warp.registers.get(reg, lane));
                warp.registers.set(dst, lane, port.allocate(bytes, alignment)?);
            }
            HeapOp::Free { pointer } => match warp.registers.get(pointer, lane) {
                0 => {}
                address => port.free(warp.access(Route::Generic).by_lanes(1 << lane), address)?,
            },
        }
    }
    Ok(())
}
