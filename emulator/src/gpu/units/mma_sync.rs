//! `mma.sync` and `mma.sp`: all of their matrices are in one warp's registers.

use tilesim_isa::gpu::alu::{AluOp, FloatOp};
use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, Product, ROWS, ScaleFields, rhs_position};
use tilesim_isa::gpu::sparsity::partners;
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::DEPTH_BYTES;
use tilesim_isa::number::{Float, Rounding};

use super::operand::{Operands, decode_lines, lines};
use super::{Port, sparse};
use crate::Fault;
use crate::gpu::events::{Event, Factors, Move, Observer};
use crate::gpu::machine::{Flow, Issue, Registers, Route, illegal};
use crate::tensor_core::{self, Scaled, Side};

type Line = [u8; DEPTH_BYTES];
type Tile = [[u32; COLUMNS]; ROWS];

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
    let scales = scale_fields(mma, warp)?;
    let mut indices = None;
    if let Product::Doubles(rounding) = mma.product {
        multiply_doubles(mma, rounding, warp);
    } else {
        let rows: [Line; ROWS] = lines(warp.registers, &mma.a, lhs_position);
        let values = scales.map(|fields| fields.map(|it| scale_values(warp.registers, it)));
        let [of_a, of_b] = values.as_ref().map_or([&[][..]; 2], |[a, b]| [&a[..], &b[..]]);
        let mut tile = gather(warp.registers, &mma.c);
        let (product, observer) = (mma.product, &mut *port.observer);
        if let Some(sparsity) = mma.sparsity {
            let b: [[u8; 2 * DEPTH_BYTES]; COLUMNS] = lines(warp.registers, &mma.b, rhs_position);
            let indices = indices.insert(sparse::read_indices(sparsity, &rows, warp, &*observer)?);
            for (row, d) in tile.as_chunks_mut::<1>().0.iter_mut().enumerate() {
                let places = partners(sparsity.element_bytes, indices[row]);
                let columns = b.each_ref().map(|column| places.map(|at| column[at]));
                let scales = [of_a.get(row..).unwrap_or_default(), of_b];
                step(product, (&[rows[row]], &columns), scales, d, observer, operands);
            }
        } else {
            let columns = lines(warp.registers, &mma.b, rhs_position);
            step(product, (&rows, &columns), [of_a, of_b], &mut tile, observer, operands);
        }
        scatter(warp, &mma.d, &tile);
    }
    let moved = Move::MmaSync { mma, indices: indices.as_ref(), scales: scales.as_ref() };
    port.moved(warp.access(Route::Generic), moved);
    Ok(Flow::Next)
}

#[inline]
fn step<const M: usize>(
    product: Product,
    (rows, columns): (&[Line; M], &[Line; COLUMNS]),
    [scales_of_a, scales_of_b]: [&[[u8; 4]]; 2],
    d: &mut [[u32; COLUMNS]; M],
    observer: &mut impl Observer,
    operands: &mut Operands,
) {
    let (a, b) = (&mut operands.a.operand, &mut operands.b[0].operand);
    let mut by_element = |sum: &dyn Fn(&Line, &Line, u32) -> u32| {
        for (row, cells) in rows.iter().zip(&mut *d) {
            columns.iter().zip(cells).for_each(|(column, cell)| *cell = sum(row, column, *cell));
        }
    };
    match product {
        Product::Nibbles(types) => {
            by_element(&|a, b, c| tensor_core::add_nibble_products(types, a, b, c))
        }
        Product::Bits { differing } => {
            by_element(&|a, b, c| tensor_core::add_bit_count(differing, a, b, c))
        }
        Product::Step(arithmetic) => {
            observer.observe(&Event::Accumulating { d: d.as_flattened() });
            tensor_core::mma_sync(arithmetic, (rows, columns), d, [a, b]);
            let (factors, d) = (Factors::Encoded([rows, columns]), d.as_flattened());
            observer.observe(&Event::Accumulated { arithmetic, factors, d, row_stride: COLUMNS });
        }
        Product::Scaled(scaling, [type_of_a, type_of_b]) => {
            decode_lines(a, Side::A, type_of_a, false, scaling.is_packed(), rows);
            decode_lines(b, Side::B, type_of_b, false, scaling.is_packed(), columns);
            let a = Scaled { operand: a, scales: scales_of_a };
            let b = Scaled { operand: b, scales: scales_of_b };
            tensor_core::multiply_accumulate_scaled(scaling, a, b, d.as_flattened_mut(), COLUMNS);
        }
        Product::Doubles(_) => unreachable!("f64 has no lines of bytes"),
    }
}

#[inline]
fn scale_fields(mma: &MmaSync, warp: &Issue) -> Result<Option<[ScaleFields; 2]>, Fault> {
    let (Product::Scaled(scaling, _), Some([a, b])) = (mma.product, mma.scales) else {
        return Ok(None);
    };
    let count = scaling.scale_count();
    // Two lanes of a quad have A's scales, and one has B's.
    let [a, b] = [(a, 'a', 2), (b, 'b', 1)].map(|(scales, name, lanes)| {
        let byte = warp.agreed(scales.byte_id, "a scale's selector")? as usize;
        let thread = warp.agreed(scales.thread_id, "a scale's selector")? as usize;
        if byte >= 4 || !byte.is_multiple_of(count) {
            return Err(illegal(format!(
                "`byte-id-{name}` is {byte}, but it must be a multiple of {count} below 4"
            )));
        }
        if thread >= 4 / lanes {
            let limit = 4 / lanes;
            return Err(illegal(format!(
                "`thread-id-{name}` is {thread}, but it must be below {limit}"
            )));
        }
        Ok(ScaleFields { data: scales.data, first_lane: lanes * thread, first_byte: byte, count })
    });
    Ok(Some([a?, b?]))
}

/// Those of each line. B has only the first eight.
fn scale_values(registers: &Registers, fields: ScaleFields) -> [[u8; 4]; ROWS] {
    let words = registers.words(fields.data);
    std::array::from_fn(|line| {
        (words[fields.lane(line) % LANES] >> (8 * fields.first_byte)).to_le_bytes()
    })
}

#[inline]
fn gather(registers: &Registers, c: &[Reg]) -> Tile {
    // Two f16 elements share a register.
    let is_packed = c.len() < PER_LANE;
    let mut tile = [[0; COLUMNS]; ROWS];
    for (pair, rows) in tile.as_chunks_mut::<{ ROWS / 2 }>().0.iter_mut().enumerate() {
        let words = |index: usize| registers.words(c[index]);
        let cells = rows.as_flattened_mut().as_chunks_mut::<2>().0.iter_mut();
        if is_packed {
            cells.zip(words(pair)).for_each(|(cells, word)| *cells = [word & 0xffff, word >> 16]);
        } else {
            let both = words(2 * pair).iter().zip(words(2 * pair + 1));
            cells.zip(both).for_each(|(cells, (&even, &odd))| *cells = [even, odd]);
        }
    }
    tile
}

#[inline]
fn scatter(warp: &mut Issue, d: &[Reg], tile: &Tile) {
    let pairs = tile.as_flattened().as_chunks::<2>().0;
    for (pair, cells) in pairs.as_chunks::<LANES>().0.iter().enumerate() {
        let mut set = |index: usize, words| warp.registers.set_words(d[index], warp.mask, &words);
        if d.len() < PER_LANE {
            set(pair, cells.map(|[even, odd]| even | (odd << 16)));
        } else {
            set(2 * pair, cells.map(|[even, _]| even));
            set(2 * pair + 1, cells.map(|[_, odd]| odd));
        }
    }
}

fn multiply_doubles(mma: &MmaSync, rounding: Rounding, warp: &mut Issue) {
    let (op, format) = (FloatOp::Fma, Float::F64);
    let fma = match rounding {
        Rounding::NearestEven => AluOp::Float(op, format),
        _ => AluOp::Rounded { op, format, rounding, flushes: false },
    };
    let a: [_; ROWS] = wide_lines(warp.registers, &mma.a, lhs_position);
    let b: [_; COLUMNS] = wide_lines(warp.registers, &mma.b, rhs_position);
    let depth = 4 * mma.b.len();
    let results: [_; PER_LANE] = std::array::from_fn(|element| {
        let c = warp.registers.wide(mma.c[element]);
        std::array::from_fn(|lane| {
            let (row, column) = accumulator_position(lane, element);
            a[row][..depth]
                .iter()
                .zip(&b[column])
                .fold(c[lane], |sum, (&a, &b)| fma.eval(a, b, sum))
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
