//! `alloca`, `stacksave` and `stackrestore`, and the registers that wait for a recursive call.

use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::stack::StackOp;

use super::Port;
use crate::Fault;
use crate::gpu::events::{Event, Move, Observer, Places};
use crate::gpu::machine::{Issue, Pointer, Route};

pub fn execute(
    op: &StackOp,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let by = warp.access(Route::Generic);
    match *op {
        StackOp::Allocate { dst, bytes, alignment, is_unwritten } => {
            for lane in warp.lanes() {
                let bytes = warp.registers.get(bytes, lane);
                let offset = port.stacks().allocate(by.thread(lane), bytes, alignment, false)?;
                let (at, bytes) = (Pointer::Local { lane, offset }, bytes as usize);
                *port.steps += 1 + bytes as u64 / 256;
                port.emit(Event::StackAllocated { by, at, bytes, is_unwritten });
                warp.registers.set(dst, lane, offset.into());
            }
        }
        StackOp::Save { dst } => {
            for lane in warp.lanes() {
                warp.registers.set(dst, lane, port.stacks().pointer(by.thread(lane)).into());
            }
        }
        StackOp::Restore { pointer } => {
            for lane in warp.lanes() {
                port.stacks().restore(by.thread(lane), warp.registers.get(pointer, lane))?;
            }
        }
        StackOp::Push(ref registers) => {
            let (src, mut data) = (&words(registers), Vec::new());
            for lane in warp.lanes() {
                data.clear();
                data.extend(src.iter().flat_map(|&reg| warp.word(reg, lane).to_le_bytes()));
                let offset = port.stacks().allocate(by.thread(lane), data.len() as u64, 4, true)?;
                let (at, lanes) = (Pointer::Local { lane, offset }, 1 << lane);
                port.write(by.by_lanes(lanes), at, &data)?;
                port.moved(by, Move::Store { src, lanes, to: Places::Same(at), bytes: data.len() });
            }
        }
        StackOp::Pop(ref registers) => {
            let dst = &words(registers);
            let mut data = vec![0; 4 * dst.len()];
            for lane in warp.lanes() {
                let offset = port.stacks().pointer(by.thread(lane));
                let (at, lanes) = (Pointer::Local { lane, offset }, 1 << lane);
                port.read(by.by_lanes(lanes), at, &mut data)?;
                port.moved(
                    by,
                    Move::Load { dst, lanes, from: Places::Same(at), bytes: data.len() },
                );
                port.stacks().release(by.thread(lane), true)?;
                for (&reg, word) in dst.iter().zip(data.as_chunks().0) {
                    warp.registers.set(reg, lane, u32::from_le_bytes(*word).into());
                }
            }
        }
    }
    Ok(())
}

/// Each of their slots as a register of its own.
fn words(registers: &[Reg]) -> Vec<Reg> {
    let slots = |reg: &Reg| reg.slot() as u32..=reg.slot() as u32 + u32::from(reg.is_wide());
    registers.iter().flat_map(slots).map(|slot| Reg::new(slot, false)).collect()
}
