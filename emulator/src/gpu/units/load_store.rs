//! `ld` and `st`.

use tilesim_isa::gpu::memory::{MemoryOp, Transfer};
use tilesim_isa::gpu::{Address, Reg};

use super::matrix_transfer::{load_matrices, store_matrices};
use super::{Port, coalesced};
use crate::Fault;
use crate::gpu::events::{Move, Observer, Places};
use crate::gpu::machine::{Access, Flow, Issue, Lanes, Pointer, Route};
use crate::gpu::memory::{Memory, Rows, Scattered};

pub fn execute(
    op: &MemoryOp,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    let by = Access { atomic: op.synchronization().is_some(), ..warp.access(Route::Generic) };
    match *op {
        MemoryOp::Load { ref dst, ref address, transfer } => {
            load(dst, Target { address, transfer }, by, warp, port)?
        }
        MemoryOp::Store { ref src, ref address, transfer } => {
            store(src, Target { address, transfer }, by, warp, port)?
        }
        MemoryOp::Atomic { .. } => super::atomic::execute(op, by, warp, port)?,
        MemoryOp::WideAtomic { ref words, ref address, .. } => {
            super::atomic::swap(words, address, by, warp, port)?
        }
        MemoryOp::LoadMatrix { ref dst, ref address, layout } => {
            return load_matrices(dst, address, layout, warp, port);
        }
        MemoryOp::StoreMatrix { ref src, ref address, layout } => {
            return store_matrices(src, address, layout, warp, port);
        }
    }
    Ok(Flow::Next)
}

/// The memory operand of an instruction.
#[derive(Clone, Copy)]
struct Target<'a> {
    address: &'a Address,
    transfer: Transfer,
}

impl Target<'_> {
    #[inline]
    fn of_lane(self, memory: &Memory, warp: &Issue, lane: usize) -> Result<Pointer, Fault> {
        memory
            .pointer(warp, self.address, lane)?
            .aligned(self.transfer.alignment.into(), "a load or store")
    }

    fn scattered(self, memory: &Memory, warp: &Issue) -> Option<Scattered> {
        if self.transfer.is_strong() {
            return None;
        }
        let values = warp.registers.wide(self.address.base);
        memory.scattered(warp.block, self.address, &values, warp.mask.lanes, self.transfer)
    }

    #[inline]
    fn rows(self, memory: &Memory, warp: &Issue) -> Option<Rows> {
        if self.transfer.is_strong() {
            return None;
        }
        memory.rows(warp, self.address, warp.mask.lanes, self.transfer)
    }
}

fn load(
    dst: &[Reg],
    from: Target,
    by: Access,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (mask, size) = (warp.mask, usize::from(from.transfer.bytes));
    let is_shared_by_all = warp.registers.is_uniform_in(from.address.base, mask.lanes)
        && !matches!(port.pointer(warp, from.address, warp.first_lane())?, Pointer::Local { .. });
    if !is_shared_by_all && let Some(rows) = &from.rows(port, warp) {
        coalesced::load(dst, rows, by, warp, port);
        return Ok(());
    }
    if !is_shared_by_all && let Some(places) = &from.scattered(port, warp) {
        let put = |index: usize, words: &Lanes| warp.registers.set_words(dst[index], mask, words);
        port.read_scattered(by, places, put);
        port.moved(
            by,
            Move::Load { dst, lanes: mask.lanes, from: Places::Scattered(places), bytes: size },
        );
        return Ok(());
    }
    for lane in warp.lanes() {
        let (pointer, mut bytes) = (from.of_lane(port, warp, lane)?, [0; Transfer::MAX_BYTES]);
        let size = if by.atomic { port.counted_bytes(pointer, size) } else { size };
        let (lanes, by) = match is_shared_by_all {
            true => (mask.lanes, by.by_lanes(mask.lanes)),
            false => (1 << lane, by.by_run(lane, size)),
        };
        port.read(by, pointer, &mut bytes[..size])?;
        port.moved(by, Move::Load { dst, lanes, from: Places::Same(pointer), bytes: size });
        let words = dst
            .iter()
            .zip(bytes.as_chunks().0)
            .map(|(&reg, word)| (reg, u32::from_le_bytes(*word).into()));
        if is_shared_by_all {
            words.for_each(|(reg, word)| warp.registers.fill(reg, mask, word));
            break;
        }
        words.for_each(|(reg, word)| warp.registers.set(reg, lane, word));
    }
    Ok(())
}

fn store(
    src: &[Reg],
    to: Target,
    by: Access,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let size = usize::from(to.transfer.bytes);
    if let Some(rows) = &to.rows(port, warp) {
        coalesced::store(src, rows, by, warp, port);
    } else if let Some(places) = &to.scattered(port, warp) {
        coalesced::store_shared(src, places, by, warp, port);
    } else {
        for lane in warp.lanes() {
            let pointer = to.of_lane(port, warp, lane)?;
            port.write(by.by_run(lane, size), pointer, &warp.registers.bytes(src, lane)[..size])?;
            port.moved(
                by,
                Move::Store { src, lanes: 1 << lane, to: Places::Same(pointer), bytes: size },
            );
        }
    }
    Ok(())
}
