//! `ldmatrix` and `stmatrix`.

use tilesim_isa::gpu::memory::MatrixLayout;
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::Port;
use crate::Fault;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Flow, Issue, Pointer, Route};
use crate::gpu::memory::Memory;

const ROW_BYTES: usize = 16;
const ROWS_PER_REGISTER: usize = 8;

/// Up to four registers of every lane, as bytes.
type Words = [[[u8; 4]; LANES]; 4];

/// Visits each byte of a row where a register holds it.
#[inline(always)]
fn for_each_byte(
    layout: MatrixLayout,
    row: usize,
    words: &mut Words,
    mut visit: impl FnMut(usize, &mut u8),
) {
    if layout == MatrixLayout::M8n8 {
        // The commonest layout keeps a row together, which lets it move as a whole.
        let (register, lane, _) = layout.holder(row, 0);
        let held = &mut words[register][lane..].as_flattened_mut()[..ROW_BYTES];
        return held.iter_mut().enumerate().for_each(|(index, held)| visit(index, held));
    }
    for index in 0..ROW_BYTES {
        let (register, lane, byte) = layout.holder(row, index);
        visit(index, &mut words[register][lane][byte]);
    }
}

fn row_pointer(
    memory: &Memory,
    warp: &Issue,
    address: &Address,
    row: usize,
) -> Result<Pointer, Fault> {
    let pointer = memory.shared_pointer(warp, address, row)?;
    Ok(pointer.aligned(ROW_BYTES as u32, "a row of `ldmatrix` or `stmatrix`")?.into())
}

pub fn load_matrices(
    dst: &[Reg],
    address: &Address,
    layout: MatrixLayout,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX) {
        return Ok(blocked);
    }
    let (access, mut words) = (warp.access(Route::Generic), Words::default());
    for row in 0..ROWS_PER_REGISTER * dst.len() {
        let (pointer, mut bytes) = (row_pointer(port, warp, address, row)?, [0; ROW_BYTES]);
        port.read(access, pointer, &mut bytes)?;
        port.moved(access, Move::LoadRow { dst, row, layout, from: pointer });
        for_each_byte(layout, row, &mut words, |index, held| *held = bytes[index]);
    }
    for (&reg, words) in dst.iter().zip(words) {
        warp.registers.set_words(reg, warp.mask, &words.map(u32::from_le_bytes));
    }
    Ok(Flow::Next)
}

pub fn store_matrices(
    src: &[Reg],
    address: &Address,
    layout: MatrixLayout,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX) {
        return Ok(blocked);
    }
    let (access, mut words) = (warp.access(Route::Generic), Words::default());
    for (&reg, words) in src.iter().zip(&mut words) {
        *words = warp.registers.words(reg).map(u32::to_le_bytes);
    }
    for row in 0..ROWS_PER_REGISTER * src.len() {
        let mut bytes = [0; ROW_BYTES];
        for_each_byte(layout, row, &mut words, |index, held| bytes[index] = *held);
        let pointer = row_pointer(port, warp, address, row)?;
        port.write(access, pointer, &bytes)?;
        port.moved(access, Move::StoreRow { src, row, layout, to: pointer });
    }
    Ok(Flow::Next)
}
