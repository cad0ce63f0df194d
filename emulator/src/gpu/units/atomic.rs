//! `atom` and `red`.

use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::MemoryOp;

use super::Port;
use crate::Fault;
use crate::gpu::events::{Move, Observer, Update};
use crate::gpu::machine::{Access, Issue, Pointer};
use crate::gpu::memory::{Deferred, updated};

pub fn execute(
    op: &MemoryOp,
    by: Access,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let MemoryOp::Atomic { dst, ref address, transfer, update: op, ref operands, .. } = *op else {
        return Ok(());
    };
    let (size, alignment) = (usize::from(transfer.bytes), transfer.alignment);
    if port.cluster().deferred.is_some()
        && let Pointer::Global { buffer, offset } =
            port.pointer(warp, address, warp.first_lane())?
    {
        let atomic = Deferred { by, pc: warp.pc, lanes: warp.mask.lanes, op, size, buffer };
        if port.defer(atomic, offset, alignment.into(), [address.base, operands[0]], warp) {
            return Ok(());
        }
    }
    for lane in warp.lanes() {
        let mut update = Update {
            op,
            lane,
            at: port.pointer(warp, address, lane)?.aligned(alignment.into(), "a load or store")?,
            size,
            values: operands.map(|reg| warp.registers.get(reg, lane)),
            operands: [&operands[..1], &operands[1..]],
            dst: Some(dst),
        };
        let is_swap = matches!(op, AluOp::Int(IntOp::CompareAndSwap, _));
        if is_swap && update.values.iter().all(|&value| value as u32 >> 16 == 0) {
            update.size = port.counted_bytes(update.at, size);
        }
        let old = update_in_place(port, by.by_run(lane, update.size), &update)?;
        warp.registers.set(dst, lane, old);
    }
    Ok(())
}

/// Returns what it read.
#[inline]
pub fn update_in_place(
    port: &mut Port<impl Observer>,
    by: Access,
    update: &Update,
) -> Result<u64, Fault> {
    let (&Update { op, at, size, values, .. }, mut bytes) = (update, [0; 8]);
    port.read(by, at, &mut bytes[..size])?;
    let old = u64::from_le_bytes(bytes);
    let new = if let Pointer::Global { .. } = at {
        port.bypass_log();
        updated(op, old, values)
    } else {
        op.eval(old, values[0], values[1])
    };
    port.moved(by, Move::Update { update, old });
    port.write(by, at, &new.to_le_bytes()[..size])?;
    port.moved(by, Move::Unstage { bytes: 0..size, to: at });
    Ok(old)
}
