//! `atom` and `red`.

use tilesim_isa::gpu::Address;
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::{MemoryOp, Swap};

use super::Port;
use crate::Fault;
use crate::gpu::events::{Move, Observer, Places, Update};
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

/// An atomic of 128 bits. One whose comparison fails writes back what it has read.
pub fn swap(
    Swap { old: dst, new: src, expected }: &Swap,
    address: &Address,
    by: Access,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    const SIZE: usize = 16;
    for lane in warp.lanes() {
        let at = port.pointer(warp, address, lane)?.aligned(SIZE as u32, "a load or store")?;
        let (by, lanes, mut old) = (by.by_run(lane, SIZE), 1 << lane, [0; SIZE]);
        port.read(by, at, &mut old)?;
        port.moved(by, Move::Load { dst, lanes, from: Places::Same(at), bytes: SIZE });
        for (&reg, word) in dst.iter().zip(old.as_chunks().0) {
            warp.registers.set(reg, lane, u32::from_le_bytes(*word).into());
        }
        let swaps = expected.is_none_or(|words| warp.registers.bytes(&words, lane)[..SIZE] == old);
        let src = if swaps { src } else { dst };
        port.write(by, at, &warp.registers.bytes(src, lane)[..SIZE])?;
        port.moved(by, Move::Store { src, lanes, to: Places::Same(at), bytes: SIZE });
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
