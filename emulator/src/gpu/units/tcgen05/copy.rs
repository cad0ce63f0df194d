//! `tcgen05.cp`: rows of shared memory into lanes of tensor memory.

use tilesim_isa::gpu::tcgen05::{TmemAddress, TmemCopy};

use super::{blocks_of_group, matrix_descriptor};
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Issue, QUARTER, Route, SharedPointer};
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
    let descriptor = matrix_descriptor(port, warp.registers.get(copy.source.bits, lane))?;
    descriptor.check_k_major(copy.row_bytes)?;
    let (to, words) = (TmemAddress::from(warp.word(copy.address, lane)), copy.row_bytes / 4);
    let access = warp.access(Route::TensorCore { lane: lane as u8 });
    let (count, height) = copy.spread.runs();
    let runs = [0, 1, 2, 3].map(|run| to.lane + run * QUARTER).map(|first| first..first + height);
    let lanes = &runs[..count as usize];
    let footprint = Footprint::of_lines(count * height, copy.row_bytes, |lane, byte| {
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
        let columns = to.column..to.column + words;
        for (run, rows) in lanes.iter().zip(staging.chunks((height * copy.row_bytes) as usize)) {
            let (cells, _) =
                port.tmem(access, AccessKind::Write, block, run.clone(), columns.clone())?;
            for (lane, row) in
                cells.chunks_mut(TMEM_STRIDE).zip(rows.chunks(copy.row_bytes as usize))
            {
                lane.iter_mut()
                    .zip(row.as_chunks().0)
                    .for_each(|(cell, bytes)| *cell = u32::from_le_bytes(*bytes));
            }
        }
        let from =
            SharedPointer { block, offset: footprint.chunks()[0], origin: copy.source.origin };
        port.moved(access, Move::StageChunks { from, footprint: &footprint });
        port.moved(
            access,
            Move::UnstageToTmem { block, lanes, columns, narrow_bits: copy.narrow_bits },
        );
    }
    Ok(())
}
