//! `ld` and `st`.

use tilesim_isa::gpu::memory::{MemoryOp, Transfer};
use tilesim_isa::gpu::{Address, LANES, Reg};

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
    let loaded = |lanes, from| Move::Load { dst, lanes, from, bytes: size };
    let is_shared_by_all = warp.registers.is_uniform(from.address.base)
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
        let (lanes, by) = match is_shared_by_all {
            true => (mask.lanes, by.by_lanes(mask.lanes)),
            false => (1 << lane, by.by_run(lane, size)),
        };
        port.read(by, pointer, &mut bytes[..size])?;
        port.moved(by, loaded(lanes, Places::Same(pointer)));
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
    let (lanes, size) = (warp.mask.lanes, usize::from(to.transfer.bytes));
    if let Some(rows) = &to.rows(port, warp) {
        coalesced::store(src, rows, by, warp, port);
    } else if let Some(places) = &to.scattered(port, warp) {
        match size {
            1 => port.write_scattered(by, places, &stored::<1>(src, warp)),
            2 => port.write_scattered(by, places, &stored::<2>(src, warp)),
            4 => port.write_scattered(by, places, &stored::<4>(src, warp)),
            8 => port.write_scattered(by, places, &stored::<8>(src, warp)),
            16 => port.write_scattered(by, places, &stored::<16>(src, warp)),
            _ => port.write_scattered(by, places, &stored::<{ Transfer::MAX_BYTES }>(src, warp)),
        }
        port.moved(by, Move::Store { src, lanes, to: Places::Scattered(places), bytes: size });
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

/// The `N` bytes that each lane stores from `src`.
#[inline]
fn stored<const N: usize>(src: &[Reg], warp: &Issue) -> Lanes<[u8; N]> {
    let mut data = [[0; N]; LANES];
    for (index, &reg) in src.iter().enumerate().take(N.div_ceil(4)) {
        for (bytes, word) in data.iter_mut().zip(warp.registers.words(reg)) {
            bytes[4 * index..][..N.min(4)].copy_from_slice(&word.to_le_bytes()[..N.min(4)]);
        }
    }
    data
}
