//! `st.bulk` and `discard`.

use tilesim_isa::gpu::memory::FillOp;

use super::Port;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Issue, Route, illegal, members};
use crate::{Fault, POISON};

const MAX_ZEROS: u64 = 1 << 24;

/// Lanes with the same operands write as one.
pub fn execute(op: &FillOp, warp: &Issue, port: &mut Port<impl Observer>) -> Result<(), Fault> {
    let (by, mut left) = (warp.access(Route::Generic), warp.mask.lanes);
    while let Some(lane) = members(left).next() {
        match op {
            FillOp::Zeros { address, bytes } => {
                let lanes = warp.alike(address.base, lane) & warp.alike(*bytes, lane);
                let bytes = warp.registers.get(*bytes, lane);
                if !bytes.is_multiple_of(8) || bytes > MAX_ZEROS {
                    return Err(illegal(format!(
                        "the size of an `st.bulk` must be a multiple of 8 up to {MAX_ZEROS}, not {bytes}"
                    )));
                }
                if bytes != 0 {
                    let at = port.pointer(warp, address, lane)?.aligned(8, "an `st.bulk`")?;
                    port.write(by.by_lanes(lanes), at, &vec![0; bytes as usize])?;
                }
                left &= !lanes;
            }
            FillOp::Discard { address } => {
                let (lanes, at) =
                    (warp.alike(address.base, lane), port.pointer(warp, address, lane)?);
                let at = at.aligned(FillOp::LINE_BYTES as u32, "a `discard`")?;
                port.write(by.by_lanes(lanes), at, &[POISON; FillOp::LINE_BYTES])?;
                port.emit(Event::Discarded(at));
                left &= !lanes;
            }
        }
    }
    Ok(())
}
