//! The shortest vector path, for an f32 accumulator and factors of moderate size.
//!
//! It counts units as `float` does. But a product's exponent now fits a byte, so the largest is found
//! for four rows at once, and a tile is tested only once for whatever else `float` must redo.

use std::ops::RangeInclusive;

use fearless_simd::{Level, dispatch, f32x16, i32x16, prelude::*, u8x64, u32x16};
use tilesim_isa::mma::Alignment;

use super::operand::{LANES, Lanes, Operand, Side};
use super::sweep::{MAX_ROWS, Sweep};

/// Those of a moderate factor that is not zero.
pub const EXPONENTS: RangeInclusive<i32> = -50..=56;

/// The exponent field of an f32.
const FIELD: i32 = 0xff << 23;

/// The field of the least product.
const LEAST: u8 = (127 + 2 * *EXPONENTS.start()) as u8;

/// A byte for each exponent. That of A minus that of B, saturating, is the exponent field of their
/// product, or zero if a factor is. B has each four times. A's first words have one line to a byte.
#[inline(always)]
pub fn exponent_bytes<S: Simd>(side: Side, exponents: i32x16<S>, bytes: &mut Lanes<i32>) {
    let highest = *EXPONENTS.end();
    if side == Side::B {
        let byte = (i32x16::splat(exponents.simd, highest) - exponents).min(255);
        return (byte * 0x0101_0101).store_array(&mut bytes.0);
    }
    let (low, high) = (exponents + (127 + highest)).max(0).bitcast::<u32x16<S>>().split();
    let (low, high) = low.narrow(high).split();
    low.narrow(high).bitcast::<fearless_simd::i32x4<S>>().store_slice(&mut bytes.0[..4]);
}

/// Runs one step over whole tiles. Returns the first row and the panel of those that it has left.
pub fn run(
    level: Level,
    sweep: &mut Sweep,
    factors: [&Operand; 2],
    alignment: Alignment,
) -> Vec<(usize, usize)> {
    let mut left = Vec::new();
    match factors[0].depth {
        8 => dispatch!(level, simd => tiles::<_, 8>(simd, sweep, factors, alignment, &mut left)),
        16 => dispatch!(level, simd => tiles::<_, 16>(simd, sweep, factors, alignment, &mut left)),
        _ => dispatch!(level, simd => tiles::<_, 32>(simd, sweep, factors, alignment, &mut left)),
    }
    left
}

/// The values and the exponent bytes of sixteen lines.
type Panel<'a, const DEPTH: usize> = (&'a [Lanes<f32>; DEPTH], &'a [Lanes<i32>; DEPTH]);

#[inline(always)]
fn panels<const DEPTH: usize>(operand: &Operand) -> impl Iterator<Item = Panel<'_, DEPTH>> {
    operand.values.as_chunks().0.iter().zip(operand.exponent_bytes.as_chunks().0)
}

#[inline(always)]
fn tiles<S: Simd, const DEPTH: usize>(
    simd: S,
    sweep: &mut Sweep,
    [a, b]: [&Operand; 2],
    alignment: Alignment,
    left: &mut Vec<(usize, usize)>,
) {
    const QUADS: usize = LANES / MAX_ROWS;
    let stride = sweep.row_stride;
    for (top, a) in (0..).step_by(LANES).zip(panels::<DEPTH>(a)) {
        for (panel, b) in panels::<DEPTH>(b).enumerate() {
            let mut largest = [u8x64::splat(simd, 0); QUADS];
            for (a, b) in a.1.iter().zip(b.1) {
                let b: u8x64<S> = i32x16::load_array_ref(simd, &b.0).bitcast();
                for (largest, &a) in largest.iter_mut().zip(&a.0) {
                    let a: u8x64<S> = i32x16::splat(simd, a).bitcast();
                    *largest = largest.max(a.saturating_sub(b));
                }
            }
            for (quad, &largest) in
                largest.iter().enumerate().take((sweep.rows - top).div_ceil(MAX_ROWS))
            {
                let (lane, first) = (MAX_ROWS * quad, top + MAX_ROWS * quad);
                let d = &mut sweep.d[first * stride + panel * LANES..];
                if !tile(largest, [a.0, b.0], lane, d, stride, alignment) {
                    left.push((first, panel));
                }
            }
        }
    }
}

/// Updates four rows of `d`, for A's lines from `lane` on, unless it returns false.
#[inline(always)]
fn tile<S: Simd, const DEPTH: usize>(
    largest: u8x64<S>,
    [a, b]: [&[Lanes<f32>; DEPTH]; 2],
    lane: usize,
    d: &mut [u32],
    stride: usize,
    alignment: Alignment,
) -> bool {
    let simd = largest.simd;
    let zero = i32x16::splat(simd, 0);
    let mut rows = [zero; MAX_ROWS];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = u32x16::from_slice(simd, &d[r * stride..][..LANES]).bitcast();
    }
    // Where there is no product, C is cut by its own exponent, which must not be below the floor.
    if largest.simd_eq(0).any_true() {
        for row in rows {
            let magnitude = row & i32::MAX;
            if (magnitude.simd_gt(0) & magnitude.simd_lt(i32::from(LEAST) << 23)).any_true() {
                return false;
            }
        }
    }
    let largest: i32x16<S> = largest.max(LEAST).bitcast();
    let fields = [largest << 23, largest << 15, largest << 7, largest >> 1];
    let mut widest = u32x16::splat(simd, 0);
    let together = const { S::f32s::LEN * MAX_ROWS / LANES };
    for first in (0..MAX_ROWS / together).map(|part| part * together) {
        let (mut scales, mut sums) = ([zero; MAX_ROWS], [zero; MAX_ROWS]);
        for r in first..first + together {
            let field = (fields[r] & FIELD).max(rows[r] & FIELD);
            // Only x86 is sure to turn an infinity or a NaN into a sum that is too wide.
            if !cfg!(target_arch = "x86_64") {
                widest = widest.max(field.bitcast::<u32x16<S>>());
            }
            scales[r] = i32x16::splat(simd, (254 + alignment.term_bits).wrapping_shl(23)) - field;
            sums[r] = (rows[r].bitcast::<f32x16<S>>() * scales[r].bitcast::<f32x16<S>>()).to_int();
        }
        for run in 0..DEPTH.div_ceil(16) {
            for k in 16 * run..DEPTH.min(16 * run + 16) {
                let b = f32x16::load_array_ref(simd, &b[k].0);
                for r in first..first + together {
                    let units = b * a[k].0[lane % LANES / MAX_ROWS * MAX_ROWS + r];
                    sums[r] += (units * scales[r].bitcast::<f32x16<S>>()).to_int::<i32x16<S>>();
                }
            }
            for sum in &sums[first..first + together] {
                widest = widest.max(sum.abs().bitcast::<u32x16<S>>());
            }
        }
        for r in first..first + together {
            let unit = (i32x16::splat(simd, 254 << 23) - scales[r]) | (sums[r] & i32::MIN);
            rows[r] =
                (super::float::truncated(sums[r].abs()) * unit.bitcast::<f32x16<S>>()).bitcast();
            // Only fp8 can have a shorter result.
            if DEPTH == 32 {
                rows[r] &= -1 << (23 - alignment.result_bits);
            }
        }
    }
    // Sixteen products are less than 2^31 units, so from below 2^30 they cannot wrap to below it.
    if widest.simd_ge(if DEPTH == 32 { 1 << 30 } else { super::float::MAYBE_WRAPPED }).any_true() {
        return false;
    }
    for (r, row) in rows.iter().enumerate() {
        row.bitcast::<u32x16<S>>().store_slice(&mut d[r * stride..][..LANES]);
    }
    true
}
