//! `mma.sync`, whose fp8 forms the compiler builds from f16 steps.

use tilesim_isa::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Element};
use tilesim_isa::number::Float;

use super::{Operand, Side, multiply_accumulate};

type Line = [u8; DEPTH_BYTES];

/// One step: `d`, which is dense and row-major, takes in A's `rows` times B's `columns`.
///
/// # Panics
///
/// If `arithmetic` is illegal or `d` is short.
pub fn mma_sync(arithmetic: Arithmetic, rows: &[Line], columns: &[Line], d: &mut [u32]) {
    if !arithmetic.is_expanded() {
        let (mut a, mut b) = (Operand::default(), Operand::default());
        a.decode(Side::A, arithmetic.a, false, rows);
        b.decode(Side::B, arithmetic.b, false, columns);
        return multiply_accumulate(arithmetic, &a, &b, d, columns.len());
    }
    let f16 = Element::Float(Float::F16);
    let mut products = vec![0; d.len()];
    for half in 0..2 {
        let (rows, columns) = (widen(arithmetic.a, rows, half), widen(arithmetic.b, columns, half));
        mma_sync(Arithmetic { a: f16, b: f16, ..arithmetic }, &rows, &columns, &mut products);
    }
    let format = if arithmetic.d == Accumulator::F16 { Float::F16 } else { Float::F32 };
    for (c, product) in d.iter_mut().zip(products) {
        *c = format.encode(format.decode(product.into()) + format.decode((*c).into())) as u32;
    }
}

/// As f16, the first or the second two of every four fp8 elements.
fn widen(element: Element, lines: &[Line], half: usize) -> Vec<Line> {
    let Element::Float(format) = element else { unreachable!("only fp8 is expanded") };
    let widen_line = |line: &Line| {
        let mut wide = [0; DEPTH_BYTES];
        let narrow = line.chunks(4).flat_map(|four| &four[2 * half..][..2]);
        for (bytes, &bits) in wide.as_chunks_mut().0.iter_mut().zip(narrow) {
            *bytes = (Float::F16.encode(format.decode(bits.into())) as u16).to_le_bytes();
        }
        wide
    };
    lines.iter().map(widen_line).collect()
}
