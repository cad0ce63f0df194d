//! f32, f16 and bf16, computed in the host's f32.
//!
//! That has more than twice the precision of the other two, so that rounding their sums and
//! products a second time does no harm.

use fearless_simd::{f32x16, i32x16, mask32x16, prelude::*, u32x16};
use tilesim_isa::gpu::alu::{AluOp, Conversion, FloatOp, Number, Relations};
use tilesim_isa::number::{Float, Overflow, Rounding};

use super::Action;
use super::narrow::{predicate, signed};
use super::vectors::{Operands, vectors};

const SIGN: u32 = 1 << 31;
/// Between the exponent fields of f32 and f16.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal f16.
const F16_NORMAL: f32 = 1.0 / 16384.0;

pub fn action<S: Simd>(it: Operands<S>) -> Option<Action> {
    match it.op {
        AluOp::Float(op, Float::F32) => single(it, op),
        AluOp::Float(op, format @ (Float::F16 | Float::Bf16)) => any_format(it, op, format),
        AluOp::Rounded {
            op,
            format: Float::F32,
            rounding: Rounding::NearestEven,
            flushes: true,
        } => flushing(it, op),
        AluOp::FloatCompare(relations, format) if is_held(format) => {
            Some(vectors!(it.narrow(|a, b| hold(relations, decode(a, format), decode(b, format)))))
        }
        AluOp::Convert(conversion) => convert(it, conversion),
        _ => None,
    }
}

fn is_held(format: Float) -> bool {
    matches!(format, Float::F32 | Float::F16 | Float::Bf16)
}

/// The action of a formula on the values that its operands encode.
macro_rules! floats {
    ($it:ident, $format:expr, |$($name:ident),*| $result:expr) => {
        vectors!($it.narrow(|$($name),*| {
            $(let $name = decode($name, $format);)*
            encode($result, $format)
        }))
    };
}

fn single<S: Simd>(it: Operands<S>, op: FloatOp) -> Option<Action> {
    use Float::F32;
    Some(match op {
        FloatOp::Add => floats!(it, F32, |a, b| a + b),
        FloatOp::Sub => floats!(it, F32, |a, b| a - b),
        FloatOp::Mul => floats!(it, F32, |a, b| a * b),
        FloatOp::Div => floats!(it, F32, |a, b| a / b),
        FloatOp::Fma => floats!(it, F32, |a, b, c| a.mul_add_precise(b, c)),
        FloatOp::Sqrt => floats!(it, F32, |a| a.sqrt()),
        FloatOp::Min { keeps_nan } => floats!(it, F32, |a, b| min(a, b, keeps_nan)),
        FloatOp::Max { keeps_nan } => floats!(it, F32, |a, b| -min(-a, -b, keeps_nan)),
        FloatOp::Flush => floats!(it, F32, |a| flush(a)),
        _ => any_format(it, op, F32)?,
    })
}

/// For any of the three, apart from the `fma` of f32.
fn any_format<S: Simd>(it: Operands<S>, op: FloatOp, format: Float) -> Option<Action> {
    Some(match op {
        FloatOp::Add => floats!(it, format, |a, b| a + b),
        FloatOp::Sub => floats!(it, format, |a, b| a - b),
        FloatOp::Mul => floats!(it, format, |a, b| a * b),
        FloatOp::Fma => vectors!(it.narrow(|a, b, c| {
            let (a, b, c) = (decode(a, format), decode(b, format), decode(c, format));
            // Only a product of bf16 can leave the range in which f32 holds it exactly.
            let size = (a * b).abs();
            let is_tiny = size.simd_lt(f32::MIN_POSITIVE) & !(a.simd_eq(0.0) | b.simd_eq(0.0));
            let is_exact = (is_tiny | size.simd_eq(f32::INFINITY)).all_false();
            is_exact.then_some(encode(sum_rounded_to_odd(a * b, c), format))
        })),
        FloatOp::Neg => floats!(it, format, |a| -a),
        FloatOp::Abs => floats!(it, format, |a| a.abs()),
        FloatOp::Min { keeps_nan } => floats!(it, format, |a, b| min(a, b, keeps_nan)),
        FloatOp::Max { keeps_nan } => floats!(it, format, |a, b| -min(-a, -b, keeps_nan)),
        FloatOp::Saturate => {
            floats!(it, format, |a| a.simd_gt(0.0).select(a.min(1.0), f32x16::splat(a.simd, 0.0)))
        }
        FloatOp::ToIntegral(rounding) => floats!(it, format, |a| to_integral(a, rounding)),
        _ => return None,
    })
}

/// An operation with `.ftz`.
fn flushing<S: Simd>(it: Operands<S>, op: FloatOp) -> Option<Action> {
    Some(match op {
        FloatOp::Add => vectors!(it.narrow(|a, b| flushed(float(a) + float(b)))),
        FloatOp::Sub => vectors!(it.narrow(|a, b| flushed(float(a) - float(b)))),
        FloatOp::Mul => vectors!(it.narrow(|a, b| flushed(float(a) * float(b)))),
        FloatOp::Div => vectors!(it.narrow(|a, b| flushed(float(a) / float(b)))),
        FloatOp::Fma => {
            vectors!(it.narrow(|a, b, c| flushed(float(a).mul_add_precise(float(b), float(c)))))
        }
        FloatOp::Sqrt => vectors!(it.narrow(|a| flushed(float(a).sqrt()))),
        FloatOp::Neg => vectors!(it.narrow(|a| flushed(-float(a)))),
        FloatOp::Abs => vectors!(it.narrow(|a| flushed(float(a).abs()))),
        _ => return None,
    })
}

/// Only the exact value says whether one that has become the smallest normal number was tiny.
#[inline(always)]
fn flushed<S: Simd>(result: f32x16<S>) -> Option<u32x16<S>> {
    let is_clear = result.abs().simd_eq(f32::MIN_POSITIVE).all_false();
    is_clear.then_some(encode(flush(result), Float::F32))
}

fn convert<S: Simd>(it: Operands<S>, conversion: Conversion) -> Option<Action> {
    let Conversion { from, to, rounding, overflow } = conversion;
    let is_nearest = (rounding, overflow) == (Rounding::NearestEven, Overflow::Ieee);
    // f32 holds a narrow integer exactly, so that it is still rounded only once.
    let rounds_once = |to| is_nearest && is_held(to) && (from.bits() <= 24 || to == Float::F32);
    Some(match (from, to) {
        (Number::Float(Float::Bf16), Number::Float(Float::F32)) => {
            vectors!(it.narrow(|a| a << 16u32))
        }
        (Number::Float(from), Number::Float(to)) if is_nearest && is_held(from) && is_held(to) => {
            vectors!(it.narrow(|a| encode(decode(a, from), to)))
        }
        (Number::Signed(bits @ 1..=32), Number::Float(to)) if rounds_once(to) => {
            vectors!(it.narrow(|a| encode(signed(a, bits.into()).to_float(), to)))
        }
        (Number::Unsigned(1..=32), Number::Float(to)) if rounds_once(to) => {
            vectors!(it.narrow(|a| encode(a.to_float(), to)))
        }
        (Number::Float(from), Number::Signed(bits @ 1..=32)) if is_held(from) => {
            let kept = u32::MAX >> (32 - bits);
            let largest = (kept >> 1) as i32;
            vectors!(it.narrow(|a| {
                let whole: i32x16<S> = to_integral(decode(a, from), rounding).to_int_precise();
                whole.min(largest).max(!largest).cast_unsigned() & kept
            }))
        }
        (Number::Float(from), Number::Unsigned(bits @ 1..=32)) if is_held(from) => {
            vectors!(it.narrow(|a| {
                let whole: u32x16<S> = to_integral(decode(a, from), rounding).to_int_precise();
                whole.min(u32::MAX >> (32 - bits))
            }))
        }
        _ => return None,
    })
}

#[inline(always)]
fn hold<S: Simd>(relations: Relations, a: f32x16<S>, b: f32x16<S>) -> u32x16<S> {
    let simd = a.simd;
    let holds = (mask32x16::splat(simd, relations.less) & a.simd_lt(b))
        | (mask32x16::splat(simd, relations.equal) & a.simd_eq(b))
        | (mask32x16::splat(simd, relations.greater) & a.simd_gt(b))
        | (mask32x16::splat(simd, relations.unordered) & (a.is_nan() | b.is_nan()));
    predicate(holds)
}

#[inline(always)]
fn float<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    bits.bitcast()
}

#[inline(always)]
fn flush<S: Simd>(a: f32x16<S>) -> f32x16<S> {
    a.abs().simd_lt(f32::MIN_POSITIVE).select(float(a.to_bits() & SIGN), a)
}

#[inline(always)]
fn min<S: Simd>(a: f32x16<S>, b: f32x16<S>, keeps_nan: bool) -> f32x16<S> {
    // Of two zeros this is the negative one, and with a NaN it is a NaN.
    let either = float(a.to_bits() | b.to_bits());
    let least = a.simd_lt(b).select(a, b.simd_lt(a).select(b, either));
    if keeps_nan { least } else { a.is_nan().select(b, b.is_nan().select(a, least)) }
}

#[inline(always)]
fn to_integral<S: Simd>(a: f32x16<S>, rounding: Rounding) -> f32x16<S> {
    match rounding {
        Rounding::NearestEven => a.round_ties_even(),
        Rounding::NearestAway => a.round(),
        Rounding::TowardZero => a.trunc(),
        Rounding::Down => a.floor(),
        Rounding::Up => a.ceil(),
    }
}

/// `a + b` with an odd last bit if it is inexact, so that it can be rounded again.
#[inline(always)]
fn sum_rounded_to_odd<S: Simd>(a: f32x16<S>, b: f32x16<S>) -> f32x16<S> {
    let (sum, is_a_larger) = (a + b, a.abs().simd_ge(b.abs()));
    let error = is_a_larger.select(b - (sum - a), a - (sum - b));
    let truncated = sum.to_bits() - ((sum.to_bits() ^ error.to_bits()) >> 31u32);
    error.abs().simd_gt(0.0).select(float(truncated | 1), sum)
}

#[inline(always)]
fn decode<S: Simd>(bits: u32x16<S>, format: Float) -> f32x16<S> {
    match format {
        Float::Bf16 => float(bits << 16u32),
        Float::F16 => from_f16(bits),
        _ => float(bits),
    }
}

/// Rounds to nearest even. Every NaN becomes the chip's.
#[inline(always)]
fn encode<S: Simd>(value: f32x16<S>, format: Float) -> u32x16<S> {
    let (bits, nan) = match format {
        Float::Bf16 => (rounded(value.to_bits(), 16), 0x7fff),
        Float::F16 => (to_f16(value), 0x7fff),
        _ => (value.to_bits(), !SIGN),
    };
    value.is_nan().select(u32x16::splat(value.simd, nan), bits)
}

/// Without its `dropped` low bits, to nearest even.
#[inline(always)]
fn rounded<S: Simd>(bits: u32x16<S>, dropped: u32) -> u32x16<S> {
    (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
}

#[inline(always)]
fn from_f16<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    let (exponent, normal) = (bits & 0x7c00, ((bits & 0x7fff) << 13u32) + REBIAS);
    let subnormal = (float(normal + (1 << 23)) - F16_NORMAL).to_bits();
    let finite = exponent.simd_eq(0).select(subnormal, normal);
    float(exponent.simd_eq(0x7c00).select(normal + REBIAS, finite) | ((bits << 16u32) & SIGN))
}

#[inline(always)]
fn to_f16<S: Simd>(value: f32x16<S>) -> u32x16<S> {
    let size = value.abs();
    // The last place of a half is that of a subnormal f16, so the sum does the rounding.
    let subnormal = (size + 0.5).to_bits() - 0.5f32.to_bits();
    let normal = rounded(size.to_bits() - REBIAS, 13).min(0x7c00);
    size.simd_lt(F16_NORMAL).select(subnormal, normal) | ((value.to_bits() & SIGN) >> 16u32)
}
