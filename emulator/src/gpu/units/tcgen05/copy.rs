//! `tcgen05.cp`: rows of shared memory into lanes of tensor memory.

use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{TMEM_LANES, TmemAddress, TmemCopy};

use super::blocks_of_group;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Issue, Route, SharedPointer};
use crate::gpu::memory::{Footprint, TMEM_STRIDE};
use crate::gpu::units::Port;
use crate::gpu::units::operand::spread;
use crate::{AccessKind, Fault};

/// Each block of a pair copies from its own shared memory.
pub fn execute(
    copy: &TmemCopy,
    lane: usize,
    warp: &Issue,
    port: &mut Port<impl Observer>,
    staging: &mut Vec<u8>,
) -> Result<(), Fault> {
    let descriptor = MatrixDescriptor::of_tcgen05(warp.registers.get(copy.source.bits, lane))?;
    descriptor.check_k_major(copy.row_bytes)?;
    let (to, words) = (TmemAddress::from(warp.word(copy.address, lane)), copy.row_bytes / 4);
    let access = warp.access(Route::TensorCore { lane: lane as u8 });
    let footprint = Footprint::of_lines(TMEM_LANES, copy.row_bytes, |lane, byte| {
        descriptor.k_major(copy.spread.row_of(lane), byte)
    });
    for block in blocks_of_group(port, warp, copy.paired)? {
        footprint.gather(port.read_shared(access, block, copy.source.origin, &footprint)?, staging);
        if let Some(bits) = copy.narrow_bits {
            for chunk in staging.as_chunks_mut().0 {
                spread(chunk, bits);
                // In tensor memory, fp4 lies in the middle of its byte (9.7.16.10.4.3).
                *chunk = chunk.map(|element| element << (6 - bits));
            }
        }
        let (lanes, columns) = (to.lane..to.lane + TMEM_LANES, to.column..to.column + words);
        let (cells, _) = port.tmem(access, AccessKind::Write, block, lanes, columns.clone())?;
        for (lane, row) in
            cells.chunks_mut(TMEM_STRIDE).zip(staging.chunks(copy.row_bytes as usize))
        {
            lane.iter_mut()
                .zip(row.as_chunks().0)
                .for_each(|(cell, bytes)| *cell = u32::from_le_bytes(*bytes));
        }
        let from =
            SharedPointer { block, offset: footprint.chunks()[0], origin: copy.source.origin };
        port.moved(access, Move::StageChunks { from, footprint: &footprint });
        port.moved(access, Move::UnstageToTmem { block, columns, narrow_bits: copy.narrow_bits });
    }
    Ok(())
}
