//! `rcp.approx` and `rsqrt.approx` in f64 (9.7.3.14, 9.7.3.16, 9.7.3.17).
//!
//! meta-pytorch/ptxv found on a GB300 that the forms with `.ftz` use the f32 unit.

use super::Function;
use crate::number::power_of_two;

const UPPER_WORD: u64 = !0 << 32;
const NAN: u64 = 0x7fff_ffff << 32;

#[inline(never)]
pub(super) fn eval(function: Function, flushes: bool, a: u64) -> u64 {
    if flushes { upper_word(function, a) } else { reciprocal_root(f64::from_bits(a)).to_bits() }
}

/// The f32 unit gets the operand's upper word, scaled into its range, and gives that of the result.
fn upper_word(function: Function, a: u64) -> u64 {
    let x = f64::from_bits(a & UPPER_WORD);
    let half = if x.is_normal() { ((a >> 52 & 0x7ff) as i32 - 1023) >> 1 } else { 0 };
    let scale = if function == Function::Reciprocal { -2 * half } else { -half };
    let reduced = (x * power_of_two(-2 * half)) as f32;
    match f64::from(function.flushing(reduced)) * power_of_two(scale) {
        y if y.is_nan() => NAN,
        y if y.is_subnormal() => 0f64.copysign(y).to_bits(),
        y => y.to_bits() & UPPER_WORD,
    }
}

/// A stand-in: the unit's estimate, and one step of the third order.
fn reciprocal_root(x: f64) -> f64 {
    let y = f64::from_bits(upper_word(Function::ReciprocalRoot, x.to_bits()));
    match x {
        _ if x.is_nan() => f64::from_bits(x.to_bits() | 1 << 51),
        ..0.0 => f64::from_bits(0xfff8 << 48),
        _ if x.is_subnormal() => reciprocal_root(x * power_of_two(54)) * power_of_two(27),
        _ if !x.is_normal() => y,
        _ => {
            let error = x.mul_add(-(y * y), 1.0);
            error.mul_add(0.375, 0.5).mul_add(y * error, y)
        }
    }
}
