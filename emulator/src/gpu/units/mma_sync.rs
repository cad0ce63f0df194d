//! `mma.sync`: all of its matrices are in one warp's registers.

use tilesim_isa::gpu::alu::{AluOp, FloatOp};
use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, Product, ROWS, rhs_position};
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::{DEPTH_BYTES, Element};
use tilesim_isa::number::{Float, sign_extend};

use super::Port;
use crate::gpu::events::{Event, Factors, Move, Observer};
use crate::gpu::machine::{Flow, Issue, Registers, Route, illegal};
use crate::{Fault, tensor_core};

/// The elements of C or D in each lane.
const PER_LANE: usize = ROWS * COLUMNS / LANES;

/// The registers' worth of K in a row of A or a column of B.
type Line = [u64; 16];
type Tile = [u64; ROWS * COLUMNS];

pub fn execute(
    mma: &MmaSync,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX) {
        return Ok(blocked);
    }
    if warp.live != u32::MAX {
        return Err(illegal("`mma.sync` needs all 32 threads of a warp"));
    }
    let a: [_; ROWS] = fragment(warp.registers, &mma.a, lhs_position);
    let b: [_; COLUMNS] = fragment(warp.registers, &mma.b, rhs_position);

    // Two f16 elements share a register.
    let packing = PER_LANE / mma.c.len();
    let mask = if packing == 2 { 0xffff } else { u64::MAX };
    let cell = |lane, element| {
        let (row, column) = accumulator_position(lane, element);
        row * COLUMNS + column
    };
    let mut tile = [0; ROWS * COLUMNS];
    for element in 0..PER_LANE {
        for (lane, word) in warp.registers.wide(mma.c[element / packing]).iter().enumerate() {
            tile[cell(lane, element)] = (word >> (element % packing * 16)) & mask;
        }
    }
    let tile = multiply(mma, &a, &b, tile, port.observer);
    for (index, &reg) in mma.d.iter().enumerate() {
        let words = std::array::from_fn(|lane| {
            let part = |part| tile[cell(lane, index * packing + part)] << (part * 16);
            (0..packing).map(part).sum()
        });
        warp.registers.set_wide(reg, warp.mask, &words);
    }
    port.moved(warp.access(Route::Generic), Move::MmaSync(mma));
    Ok(Flow::Next)
}

/// The rows of A or the columns of B.
fn fragment<const LINES: usize>(
    registers: &Registers,
    regs: &[Reg],
    position: fn(usize, usize) -> (usize, usize),
) -> [Line; LINES] {
    let mut lines = [Line::default(); LINES];
    for (index, &reg) in regs.iter().enumerate() {
        for (lane, word) in registers.wide(reg).into_iter().enumerate() {
            let (line, place) = position(lane, index);
            lines[line][place] = word;
        }
    }
    lines
}

fn multiply(
    mma: &MmaSync,
    a: &[Line; ROWS],
    b: &[Line; COLUMNS],
    c: Tile,
    observer: &mut impl Observer,
) -> Tile {
    let depth = 4 * mma.b.len();
    let pairs = |cell: usize| a[cell / COLUMNS][..depth].iter().zip(&b[cell % COLUMNS]);
    match mma.product {
        Product::Step(arithmetic) => {
            let (a, b, mut tile) = (&a.map(bytes), &b.map(bytes), c.map(|cell| cell as u32));
            observer.observe(&Event::Accumulating { d: &tile });
            tensor_core::mma_sync(arithmetic, a, b, &mut tile);
            let (factors, row_stride) = (Factors::Encoded([a, b]), COLUMNS);
            observer.observe(&Event::Accumulated { arithmetic, factors, d: &tile, row_stride });
            tile.map(u64::from)
        }
        Product::Nibbles(arithmetic) => std::array::from_fn(|cell| {
            let nibble = |word: u64, index: u32, element| match (word >> (4 * index)) & 0xf {
                bits if element == Element::S8 => sign_extend(bits, 4) as i32,
                bits => bits as i32,
            };
            let products = pairs(cell).flat_map(|(&a, &b)| {
                (0..8).map(move |at| nibble(a, at, arithmetic.a) * nibble(b, at, arithmetic.b))
            });
            let (old, sum) = (c[cell] as i32, products.sum());
            let new =
                if arithmetic.saturate { old.saturating_add(sum) } else { old.wrapping_add(sum) };
            u64::from(new as u32)
        }),
        Product::Doubles => std::array::from_fn(|cell| {
            let fma = AluOp::Float(FloatOp::Fma, Float::F64);
            pairs(cell).fold(c[cell], |sum, (&a, &b)| fma.eval(a, b, sum))
        }),
    }
}

fn bytes(line: Line) -> [u8; DEPTH_BYTES] {
    std::array::from_fn(|byte| (line[byte / 4] >> (8 * (byte % 4))) as u8)
}
