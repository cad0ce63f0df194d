//! `mma.sync`, which is two steps on Ampere, and whose fp8 forms Hopper's compiler builds from f16.

use tilesim_isa::gpu::mma_sync::COLUMNS;
use tilesim_isa::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Element};
use tilesim_isa::number::Float;

use super::{Operand, Side, multiply_accumulate};

type Line = [u8; DEPTH_BYTES];

/// One instruction: `d` takes in A's `rows` times B's `columns`. `space` is only decoded into.
///
/// # Panics
///
/// If `arithmetic` is illegal.
pub fn mma_sync<const ROWS: usize>(
    arithmetic: Arithmetic,
    (rows, columns): (&[Line; ROWS], &[Line; COLUMNS]),
    d: &mut [[u32; COLUMNS]; ROWS],
    space: [&mut Operand; 2],
) {
    let [a, b] = space;
    if !arithmetic.is_expanded() {
        // Sixteen columns fill a vector, so the transposed product is half the work.
        let mut sums = transposed(d);
        let swapped = Arithmetic { a: arithmetic.b, b: arithmetic.a, ..arithmetic };
        let mut step = |rows: &[Line], columns: &[Line]| {
            a.decode(Side::A, arithmetic.b, false, columns);
            b.decode(Side::B, arithmetic.a, false, rows);
            multiply_accumulate(swapped, a, b, sums.as_flattened_mut(), ROWS);
        };
        if arithmetic.is_halved() {
            for half in 0..2 {
                step(&rows.map(|it| half_of(it, half)), &columns.map(|it| half_of(it, half)));
            }
        } else {
            step(rows, columns);
        }
        *d = transposed(&sums);
        return;
    }
    let f16 = Element::Float(Float::F16);
    let mut products = [[0; COLUMNS]; ROWS];
    for half in 0..2 {
        let (rows, columns) = (widen(arithmetic.a, rows, half), widen(arithmetic.b, columns, half));
        mma_sync(
            Arithmetic { a: f16, b: f16, ..arithmetic },
            (&rows, &columns),
            &mut products,
            [a, b],
        );
    }
    let format = if arithmetic.d == Accumulator::F16 { Float::F16 } else { Float::F32 };
    for (c, product) in d.as_flattened_mut().iter_mut().zip(products.into_iter().flatten()) {
        *c = format.encode(format.decode(product.into()) + format.decode((*c).into())) as u32;
    }
}

/// The lower or the upper 16 bytes, with zeros in place of the others.
pub(super) fn half_of(mut line: Line, half: usize) -> Line {
    line.as_chunks_mut::<{ DEPTH_BYTES / 2 }>().0[1 - half].fill(0);
    line
}

fn transposed<const M: usize, const N: usize>(cells: &[[u32; N]; M]) -> [[u32; M]; N] {
    let mut turned = [[0; M]; N];
    for (i, row) in cells.iter().enumerate() {
        for (j, &cell) in row.iter().enumerate() {
            turned[j][i] = cell;
        }
    }
    turned
}

/// As f16, the first or the second two of every four fp8 elements.
fn widen<const N: usize>(element: Element, lines: &[Line; N], half: usize) -> [Line; N] {
    let Element::Float(format) = element else { unreachable!("only fp8 is expanded") };
    let widen_line = |line: &Line| {
        let mut wide = [0; DEPTH_BYTES];
        let narrow = line.chunks(4).flat_map(|four| &four[2 * half..][..2]);
        for (bytes, &bits) in wide.as_chunks_mut().0.iter_mut().zip(narrow) {
            *bytes = (Float::F16.encode(format.decode(bits.into())) as u16).to_le_bytes();
        }
        wide
    };
    lines.each_ref().map(widen_line)
}
