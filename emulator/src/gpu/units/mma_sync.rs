//! `mma.sync`: all of its matrices are in one warp's registers.

use tilesim_isa::gpu::alu::{AluOp, FloatOp};
use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, Product, ROWS, rhs_position};
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::{Arithmetic, Element};
use tilesim_isa::number::{Float, sign_extend};

use super::Port;
use super::operand::{Operands, lines};
use crate::gpu::events::{Event, Factors, Move, Observer};
use crate::gpu::machine::{Flow, Issue, Registers, Route, illegal};
use crate::{Fault, tensor_core};

/// The elements of C or D in each lane.
const PER_LANE: usize = ROWS * COLUMNS / LANES;

pub fn execute(
    mma: &MmaSync,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX) {
        return Ok(blocked);
    }
    if warp.live != u32::MAX {
        return Err(illegal("`mma.sync` needs all 32 threads of a warp"));
    }
    match mma.product {
        Product::Step(arithmetic) => step(mma, arithmetic, warp, port.observer, operands),
        Product::Nibbles(arithmetic) => by_element(mma, warp, |a, b, c| {
            let nibble = |word: u64, index: u32, element| match (word >> (4 * index)) & 0xf {
                bits if element == Element::S8 => sign_extend(bits, 4) as i32,
                bits => bits as i32,
            };
            let products = a.iter().zip(b).flat_map(|(&a, &b)| {
                (0..8).map(move |at| nibble(a, at, arithmetic.a) * nibble(b, at, arithmetic.b))
            });
            let (old, sum) = (c as i32, products.sum());
            let new =
                if arithmetic.saturate { old.saturating_add(sum) } else { old.wrapping_add(sum) };
            u64::from(new as u32)
        }),
        Product::Doubles => by_element(mma, warp, |a, b, c| {
            let fma = AluOp::Float(FloatOp::Fma, Float::F64);
            a.iter().zip(b).fold(c, |sum, (&a, &b)| fma.eval(a, b, sum))
        }),
    }
    port.moved(warp.access(Route::Generic), Move::MmaSync(mma));
    Ok(Flow::Next)
}

fn step(
    mma: &MmaSync,
    arithmetic: Arithmetic,
    warp: &mut Issue,
    observer: &mut impl Observer,
    operands: &mut Operands,
) {
    let a: &[_; ROWS] = &lines(warp.registers, &mma.a, lhs_position);
    let b: &[_; COLUMNS] = &lines(warp.registers, &mma.b, rhs_position);
    // Two f16 elements share a register.
    let is_packed = mma.c.len() < PER_LANE;
    let mut tile = [[0; COLUMNS]; ROWS];
    for (pair, rows) in tile.as_chunks_mut::<{ ROWS / 2 }>().0.iter_mut().enumerate() {
        let words = |index: usize| warp.registers.words(mma.c[index]);
        let cells = rows.as_flattened_mut().as_chunks_mut::<2>().0.iter_mut();
        if is_packed {
            cells.zip(words(pair)).for_each(|(cells, word)| *cells = [word & 0xffff, word >> 16]);
        } else {
            let both = words(2 * pair).iter().zip(words(2 * pair + 1));
            cells.zip(both).for_each(|(cells, (&even, &odd))| *cells = [even, odd]);
        }
    }
    observer.observe(&Event::Accumulating { d: tile.as_flattened() });
    let space = [&mut operands.a.operand, &mut operands.b[0].operand];
    tensor_core::mma_sync(arithmetic, (a, b), &mut tile, space);
    let (factors, d) = (Factors::Encoded([a, b]), tile.as_flattened());
    observer.observe(&Event::Accumulated { arithmetic, factors, d, row_stride: COLUMNS });
    for (pair, cells) in d.as_chunks::<2>().0.as_chunks::<LANES>().0.iter().enumerate() {
        let mut set =
            |index: usize, words| warp.registers.set_words(mma.d[index], warp.mask, &words);
        if is_packed {
            set(pair, cells.map(|[even, odd]| even | (odd << 16)));
        } else {
            set(2 * pair, cells.map(|[even, _]| even));
            set(2 * pair + 1, cells.map(|[_, odd]| odd));
        }
    }
}

/// For the products that have no vector path. `sum` gets a row of A, a column of B and their C.
fn by_element(mma: &MmaSync, warp: &mut Issue, sum: impl Fn(&[u64], &[u64], u64) -> u64) {
    let a: [_; ROWS] = wide_lines(warp.registers, &mma.a, lhs_position);
    let b: [_; COLUMNS] = wide_lines(warp.registers, &mma.b, rhs_position);
    let depth = 4 * mma.b.len();
    let results: [_; PER_LANE] = std::array::from_fn(|element| {
        let c = warp.registers.wide(mma.c[element]);
        std::array::from_fn(|lane| {
            let (row, column) = accumulator_position(lane, element);
            sum(&a[row][..depth], &b[column], c[lane])
        })
    });
    for (&reg, words) in mma.d.iter().zip(&results) {
        warp.registers.set_wide(reg, warp.mask, words);
    }
}

/// The rows of A or the columns of B, as the values of their registers.
fn wide_lines<const LINES: usize>(
    registers: &Registers,
    regs: &[Reg],
    position: fn(usize, usize) -> (usize, usize),
) -> [[u64; 16]; LINES] {
    let mut lines = [[0; 16]; LINES];
    for (index, &reg) in regs.iter().enumerate() {
        for (lane, word) in registers.wide(reg).into_iter().enumerate() {
            let (line, place) = position(lane, index);
            lines[line][place] = word;
        }
    }
    lines
}
