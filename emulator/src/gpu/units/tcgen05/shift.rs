//! `tcgen05.shift`, and the end of an MMA with `.ashift`. The manual does not say which lanes move;
//! `docs/reference/tensor-cores.md` has the evidence.

use std::ops::Range;

use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::tcgen05::{SHIFT_COLUMNS, TMEM_LANES, TmemAddress};

use super::blocks_of_group;
use crate::gpu::events::{Event, Move, Observer};
use crate::gpu::machine::{Access, Issue, QUARTER, Route, illegal};
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::{AccessKind, Fault};

/// All four quarters move, whichever the address names.
pub fn execute(
    address: Reg,
    paired: bool,
    lane: usize,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let at = TmemAddress::from(warp.word(address, lane));
    if at.lane >= TMEM_LANES || !at.lane.is_multiple_of(QUARTER) {
        return Err(illegal(format!(
            "a shift must start at lane 0, 32, 64 or 96 of tensor memory, not {}",
            at.lane
        )));
    }
    let access = warp.access(Route::TensorCore { lane: lane as u8 });
    shift_rows(access, blocks_of_group(port, warp, paired)?, at.column, port)
}

/// Each lane takes the cells of the next, but the last of each quarter keeps its own.
pub fn shift_rows(
    access: Access,
    blocks: Range<usize>,
    column: u32,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let columns = column..column + SHIFT_COLUMNS;
    port.emit(Event::Shifting);
    for block in blocks {
        for first in (0..TMEM_LANES).step_by(QUARTER as usize) {
            let last = first + QUARTER - 1;
            port.tmem(access, AccessKind::Read, block, last..last + 1, columns.clone())?;
            let (cells, _) =
                port.tmem(access, AccessKind::Write, block, first..last, columns.clone())?;
            for to in (0..QUARTER as usize - 1).map(|row| row * TMEM_STRIDE) {
                cells.copy_within(to + TMEM_STRIDE..to + TMEM_STRIDE + columns.len(), to);
            }
        }
        port.moved(access, Move::ShiftTmem { block, columns: columns.clone() });
    }
    Ok(())
}
