//! `tcgen05.ld` and `tcgen05.st`.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{TmemAddress, TmemTransfer, TransferShape};

use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Access, Issue, Route, illegal};
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::{AccessKind, Fault};

/// The cells that a warp's transfer touches.
struct Place {
    access: Access,
    block: usize,
    first: TmemAddress,
    lanes: u32,
    /// The columns of each half of the warp, counted from `first`.
    halves: [Range<u32>; 2],
}

impl Place {
    fn columns(&self) -> [Range<u32>; 2] {
        let column = self.first.column;
        self.halves.clone().map(|half| column + half.start..column + half.end)
    }

    fn cells<'p>(
        &self,
        port: &'p mut Port<impl Observer>,
        kind: AccessKind,
    ) -> Result<&'p mut [u32], Fault> {
        let ([low, high], lanes) = (self.columns(), self.first.lane..self.first.lane + self.lanes);
        let parts = if low == high { &[low][..] } else { &[low, high] };
        port.tmem_in_parts(self.access, kind, self.block, lanes, parts)
    }

    fn moved<'t>(&self, transfer: &'t TmemTransfer) -> Move<'t> {
        Move::TmemTransfer { transfer, block: self.block, first: self.first, parts: self.columns() }
    }
}

fn width(transfer: &TmemTransfer) -> u32 {
    1 + u32::from(transfer.packed)
}

/// Where a thread's part of a register lies within the transfer's cells. In every shape, that is
/// the place of its first register plus that of the first thread's register.
fn position(transfer: &TmemTransfer, thread: usize, register: usize) -> usize {
    let cell = transfer.shape.cell(thread as u32, register as u32, width(transfer));
    cell.lane as usize * TMEM_STRIDE + cell.column as usize
}

fn first_positions(transfer: &TmemTransfer) -> [usize; LANES] {
    std::array::from_fn(|thread| position(transfer, thread, 0))
}

/// A warp reaches only its own quarter of the lanes (9.7.16.8.1). Mosaic counts lanes from the
/// start of that quarter, and CUTLASS from the start of tensor memory.
fn place(transfer: &TmemTransfer, route: Route, warp: &Issue) -> Result<Place, Fault> {
    let TmemAddress { lane, column } =
        (warp.agreed(transfer.address, "a tensor memory address")? as u32).into();
    let (quarter, lanes) = (32 * (warp.index as u32 % 4), transfer.shape.lanes());
    let first = if lane < 32 { quarter + lane } else { lane };
    if first < quarter || first + lanes > quarter + 32 {
        let (own, asked) = (quarter..quarter + 32, first..first + lanes);
        return Err(illegal(format!(
            "this warp can reach only lanes {own:?} of tensor memory, not {asked:?}"
        )));
    }
    let last =
        transfer.shape.cell(LANES as u32 - 1, transfer.registers.len() as u32 - 1, width(transfer));
    let (access, end) = (warp.access(route), last.column + width(transfer));
    let split = if let TransferShape::L16x32bx2 { split } = transfer.shape { split } else { 0 };
    Ok(Place {
        access,
        block: warp.block,
        first: TmemAddress { lane: first, column },
        lanes,
        halves: [0..end - split, split..end],
    })
}

pub fn load(
    transfer: &TmemTransfer,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (place, mask) = (place(transfer, Route::TmemLoad, warp)?, warp.mask);
    let cells = place.cells(port, AccessKind::Read)?;
    let firsts = first_positions(transfer);
    for (index, &reg) in transfer.registers.iter().enumerate() {
        let cells = &cells[position(transfer, 0, index)..];
        let read = |at: usize| {
            if transfer.packed { (cells[at] & 0xffff) | (cells[at + 1] << 16) } else { cells[at] }
        };
        warp.registers.set_words(reg, mask, &firsts.map(read));
    }
    port.moved(place.access, place.moved(transfer));
    Ok(())
}

pub fn store(
    transfer: &TmemTransfer,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let place = place(transfer, Route::TmemStore, warp)?;
    let cells = place.cells(port, AccessKind::Write)?;
    let firsts = first_positions(transfer);
    for (index, &reg) in transfer.registers.iter().enumerate() {
        let cells = &mut cells[position(transfer, 0, index)..];
        for (&at, &word) in firsts.iter().zip(warp.registers.words(reg)) {
            if transfer.packed {
                (cells[at], cells[at + 1]) = (word & 0xffff, word >> 16);
            } else {
                cells[at] = word;
            }
        }
    }
    port.moved(place.access, place.moved(transfer));
    Ok(())
}
