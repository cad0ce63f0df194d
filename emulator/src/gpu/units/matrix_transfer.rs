//! `ldmatrix` and `stmatrix`.

use tilesim_isa::gpu::memory::{MatrixLayout, Transfer};
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::Port;
use super::operand::spread;
use crate::Fault;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Flow, Issue, Lanes, Pointer, Route};
use crate::gpu::memory::{Memory, Scattered};

const ROW_BYTES: usize = 16;
const ROWS_PER_REGISTER: usize = 8;

/// Up to four registers of every lane, as bytes.
type Words = [[[u8; 4]; LANES]; 4];

type Rows = Lanes<[u8; ROW_BYTES]>;

/// Visits the bytes of the rows of some `registers`, in runs, with the place where a register holds each.
#[inline(always)]
fn for_each_run(
    layout: MatrixLayout,
    registers: usize,
    (rows, words): (&mut Rows, &mut Words),
    visit: impl Fn(&mut [u8], &mut [u8]),
) {
    use MatrixLayout::{M8n8, M8n8Transposed};
    // The common layouts keep a row or an element together, which lets it move as a whole.
    macro_rules! runs {
        ($layout:expr, $bytes:expr) => {
            for (row, bytes) in rows.iter_mut().enumerate().take(ROWS_PER_REGISTER * registers) {
                for (index, run) in bytes.as_chunks_mut::<$bytes>().0.iter_mut().enumerate() {
                    let (register, lane, byte) = $layout.holder(row, index * $bytes);
                    visit(
                        run,
                        &mut words[register].as_flattened_mut()[4 * lane + byte..][..$bytes],
                    );
                }
            }
        };
    }
    match layout {
        M8n8 => runs!(M8n8, ROW_BYTES),
        M8n8Transposed => runs!(M8n8Transposed, 2),
        _ => runs!(layout, 1),
    }
}

/// The rows of some `registers`, unless one might be at fault.
#[inline]
fn places(memory: &Memory, warp: &Issue, address: &Address, registers: usize) -> Option<Scattered> {
    let rows = u32::MAX >> (LANES - ROWS_PER_REGISTER * registers);
    let transfer = Transfer::weak(ROW_BYTES as u8, ROW_BYTES as u8);
    memory.scattered(warp.block, address, &warp.registers.wide(address.base), rows, transfer)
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
    let mut rows = Rows::default();
    if let Some(from) = &places(port, warp, address, dst.len()) {
        port.read_rows(access, from, &mut rows);
        port.moved(access, Move::LoadRows { dst, layout, from });
    } else {
        for (row, bytes) in rows.iter_mut().enumerate().take(ROWS_PER_REGISTER * dst.len()) {
            let pointer = row_pointer(port, warp, address, row)?;
            port.read(access, pointer, bytes)?;
            port.moved(access, Move::LoadRow { dst, row, layout, from: pointer });
        }
    }
    if let Some(bits) = layout.packed_bits() {
        rows.iter_mut().for_each(|row| spread(row, bits));
    }
    for_each_run(layout, dst.len(), (&mut rows, &mut words), |run, held| held.copy_from_slice(run));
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
    let mut rows = Rows::default();
    for_each_run(layout, src.len(), (&mut rows, &mut words), |run, held| run.copy_from_slice(held));
    if let Some(to) = &places(port, warp, address, src.len())
        && to.cover(to.lanes).is_disjoint
    {
        port.write_rows(access, to, &rows);
        port.moved(access, Move::StoreRows { src, layout, to });
        return Ok(Flow::Next);
    }
    for (row, bytes) in rows.iter().enumerate().take(ROWS_PER_REGISTER * src.len()) {
        let pointer = row_pointer(port, warp, address, row)?;
        port.write(access, pointer, bytes)?;
        port.moved(access, Move::StoreRow { src, row, layout, to: pointer });
    }
    Ok(Flow::Next)
}
