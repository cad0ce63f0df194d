//! Logarithms, and the power that is built on one.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::{float, polynomial};
use crate::gpu::alu::{FloatOp, Function};
use crate::number::{Float, Rounding};

const EXPONENT_FIELD: u32 = 0xff80_0000;

/// A positive `x` as an exponent and a factor between `least` and twice that.
#[inline(always)]
fn split(x: f32, least: f32) -> (f32, f32) {
    let (x, lifted) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23) } else { (x, 0) };
    let field = x.to_bits().wrapping_sub(least.to_bits()) & EXPONENT_FIELD;
    (((field as i32 >> 23) - lifted) as f32, float(x.to_bits().wrapping_sub(field)))
}

/// `logarithm`, unless `x` has no finite one.
#[inline(always)]
fn in_domain(x: f32, logarithm: f32) -> f32 {
    match x {
        0.0 => f32::NEG_INFINITY,
        f32::INFINITY => x,
        0.0.. => logarithm,
        _ => f32::NAN,
    }
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    #[rustfmt::skip]
    const SERIES: [u32; 9] = [
        0xbe05_5027, 0x3e10_39f6, 0xbdf8_cdcc, 0x3e0f_2955, 0xbe2a_d8b9, 0x3e4c_ed0b, 0xbe7f_ff22,
        0x3eaa_aa78, 0xbf00_0000,
    ];
    let (exponent, factor) = split(x, 2.0 / 3.0);
    let t = factor - 1.0;
    in_domain(x, exponent.mul_add(LN_2, (t * polynomial(t, SERIES)).mul_add(t, t)))
}

pub(super) fn log2(x: f32) -> f32 {
    #[rustfmt::skip]
    const SERIES: [u32; 10] = [
        0x3dc6_b27f, 0xbe2c_7f30, 0x3e2f_cf2a, 0xbe37_4e43, 0x3e52_0bf4, 0xbe76_3c8b, 0x3e93_bf99,
        0xbeb8_aa49, 0x3ef6_384a, 0xbf38_aa3b,
    ];
    let (exponent, factor) = split(x, FRAC_1_SQRT_2);
    let t = factor - 1.0;
    in_domain(x, exponent + t.mul_add(LOG2_E, t * (t * polynomial(t, SERIES))))
}

pub(super) fn log_one_plus(x: f32) -> f32 {
    #[rustfmt::skip]
    const SERIES: [u32; 9] = [
        0xbd39_bf78, 0x3dd8_0012, 0xbe07_78e0, 0x3e14_6475, 0xbe2a_68dd, 0x3e4c_af9e, 0xbe80_0042,
        0x3eaa_aae6, 0xbf00_0000,
    ];
    let operands = [x, 1.0, 0.0].map(|value| value.to_bits().into());
    let sum = FloatOp::Add.eval_rounded(Float::F32, Rounding::TowardZero, false, operands) as u32;
    let field = sum.wrapping_sub(0.75f32.to_bits()) & EXPONENT_FIELD;
    let scaled = |value: f32| float(value.to_bits().wrapping_sub(field));
    let t = scaled(4.0).mul_add(0.25, -1.0) + scaled(x);
    let small = (t * polynomial(t, SERIES)).mul_add(t, t);
    if x == 0.0 {
        x
    } else {
        in_domain(1.0 + x, ((field as i32 >> 23) as f32).mul_add(LN_2, small))
    }
}

pub(super) fn power(x: f32, y: f32) -> f32 {
    if x == 1.0 || y == 0.0 || (x == -1.0 && y.is_infinite()) {
        return 1.0;
    }
    let magnitude = if x.is_nan() || y.is_nan() {
        f32::NAN
    } else if x == 0.0 || x.is_infinite() {
        if y < 0.0 { x.abs().recip() } else { x.abs() }
    } else if x < 0.0 && y.trunc() != y {
        f32::NAN
    } else {
        let (high, low) = long_log2(x.abs());
        let product = high * y;
        long_exp2(product, low.mul_add(y, high.mul_add(y, -product)))
    };
    if (y % 2.0).abs() == 1.0 { magnitude.copysign(x) } else { magnitude }
}

/// The logarithm as the sum of two floats, from the series of artanh.
fn long_log2(x: f32) -> (f32, f32) {
    const SERIES: [u32; 4] = [0x3a2c_32e4, 0x3b52_e7db, 0x3c93_bb73, 0x3df6_384f];
    let (exponent, factor) = split(x, FRAC_1_SQRT_2);
    let (t, inverse) = (factor - 1.0, Function::Reciprocal.flushing(factor + 1.0));
    let ratio = inverse * (2.0 * t);
    let ratio_rest = inverse * (-ratio).mul_add(t, 2.0 * (t - ratio));
    let curve = polynomial(ratio * ratio, SERIES) * (ratio * ratio);
    let high = ratio.mul_add(LOG2_E, exponent);
    let corrections = [
        (ratio, LOG2_E),
        (ratio_rest, LOG2_E),
        (ratio, float(0x32a5_5e34)),
        (curve * 3.0, ratio_rest),
        (curve, ratio),
    ];
    let low = corrections.iter().fold(exponent - high, |sum, (a, b)| a.mul_add(*b, sum));
    let sum = high + low;
    (sum, low - (sum - high))
}

fn long_exp2(high: f32, low: f32) -> f32 {
    const SERIES: [u32; 7] =
        [0x391f_cb8e, 0x3aaf_85ed, 0x3c1d_9856, 0x3d63_57bb, 0x3e75_fdec, 0x3f31_7218, 0x3f80_0000];
    if high.abs() > 152.0 {
        return if high < 0.0 { 0.0 } else { f32::INFINITY };
    }
    let whole = high.round_ties_even();
    let factor = polynomial(high - whole + low, SERIES);
    (f64::from(factor) * crate::number::power_of_two(whole as i32)) as f32
}
