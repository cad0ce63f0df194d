//! The arithmetic of `mma.sync`, `wgmma` and `tcgen05.mma`. See `docs/evidence/numbers.md`.
//!
//! `reference` defines every result. `moderate`, `float`, `integer` and `fp4` compute the same bits
//! sixteen columns at a time, with the best vector instructions of this CPU. `sweep` runs them over D.

mod float;
mod format;
mod fp4;
mod integer;
mod mma_sync;
mod moderate;
mod operand;
mod product;
mod reference;
mod sub_byte;
mod sweep;
#[cfg(test)]
mod tests;

use fearless_simd::Level;
use tilesim_isa::mma::{Accumulator, Arithmetic, Scaling};

pub use mma_sync::mma_sync;
pub use operand::{Operand, Side};
pub use product::product;
pub use sub_byte::{add_bit_count, add_nibble_products};

use sweep::Sweep;

/// An operand with the scales of each of its rows or columns, in the order of K. Only the first
/// [`Scaling::scale_count`] of each four are read.
#[derive(Clone, Copy, Debug)]
pub struct Scaled<'a> {
    pub operand: &'a Operand,
    pub scales: &'a [[u8; 4]],
}

/// One instruction's step: `d[i * row_stride + j]` takes in row `i` of A times column `j` of B.
/// If the arithmetic is halved, the caller gives each half in turn, with zeros for the other.
///
/// # Panics
///
/// If `arithmetic` is illegal or expanded, the operands were decoded for other sides or types, or `d`
/// does not hold the rows side by side.
pub fn multiply_accumulate(
    arithmetic: Arithmetic,
    a: &Operand,
    b: &Operand,
    d: &mut [u32],
    row_stride: usize,
) {
    assert!(arithmetic.is_legal(), "no tensor core has {arithmetic:?}");
    assert!(!arithmetic.is_expanded(), "`mma_sync` expands {arithmetic:?}");
    assert_eq!((a.side, a.element, a.packed), (Side::A, arithmetic.a, false));
    assert_eq!((b.side, b.element, b.packed), (Side::B, arithmetic.b, false));
    step(Level::new(), arithmetic, a, b, d, row_stride);
}

/// [`multiply_accumulate`] for the block-scaled kinds. Where [`Scaling::is_packed`], the operands
/// come from [`Operand::decode_packed`].
///
/// # Panics
///
/// If the operands do not suit `scaling` or their sides, or the scales or `d` are short.
pub fn multiply_accumulate_scaled(
    scaling: Scaling,
    a: Scaled,
    b: Scaled,
    d: &mut [u32],
    row_stride: usize,
) {
    assert!(scaling.accepts(a.operand.element, b.operand.element), "wrong types for {scaling:?}");
    for (side, Scaled { operand, scales }) in [(Side::A, a), (Side::B, b)] {
        assert_eq!((operand.side, operand.packed), (side, scaling.is_packed()));
        assert!(scales.len() >= operand.count, "too few scales for {side:?}");
    }
    scaled_step(Level::new(), scaling, a, b, d, row_stride);
}

fn step(
    level: Level,
    arithmetic: Arithmetic,
    a: &Operand,
    b: &Operand,
    d: &mut [u32],
    row_stride: usize,
) {
    let reference = &|i, j, c| reference::step(arithmetic, a.line(i), b.line(j), c);
    let sweep = Sweep { rows: a.count, columns: b.count, d, row_stride, reference };
    if arithmetic.d == Accumulator::S32 {
        sweep.run(level, &integer::IntegerStep { a, b, saturate: arithmetic.saturate });
    } else {
        let (alignment, half) = (arithmetic.alignment(), arithmetic.d == Accumulator::F16);
        float::run(level, sweep, a, b, alignment, half);
    }
}

fn scaled_step(
    level: Level,
    scaling: Scaling,
    a: Scaled,
    b: Scaled,
    d: &mut [u32],
    row_stride: usize,
) {
    let line = |side: Scaled, index| (side.operand.line(index), side.scales[index]);
    let reference = &|i, j, c| reference::scaled_step(scaling, line(a, i), line(b, j), c);
    let sweep = Sweep { rows: a.operand.count, columns: b.operand.count, d, row_stride, reference };
    if scaling.is_packed() {
        sweep.run(level, &fp4::Fp4Step::new(scaling, a, b));
    } else {
        let [a, b] = &[a, b].map(|side| side.operand.times_e8m0(level, side.scales));
        float::run(level, sweep, a, b, scaling.alignment(), false);
    }
}
