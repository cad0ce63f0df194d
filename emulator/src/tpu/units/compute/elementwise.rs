//! Lane-by-lane operations. Each matches its operation once, outside a loop that vectorises.
//!
//! Nothing here calls the host's C library or fuses a multiply with an add, so every CPU gives
//! the same numbers.

use multiversion::multiversion;
use tilesim_isa::number::{Float, low_mask};
use tilesim_isa::tpu::{Binary, Relation, Unary};

use super::convert::{
    INFINITY, SIGN, decode, encode, reduce_precision, round_stochastically, round_to_bf16,
};

/// Adding this rounds to an integer, and leaves it in the low bits.
const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub(super) fn unary(op: Unary, lanes: &mut [u32]) {
    let float = f32::from_bits;
    match op {
        Unary::SignExtend(bits) => {
            map(lanes, |x| ((x << (32 - bits)) as i32 >> (32 - bits)) as u32)
        }
        Unary::ZeroExtend(bits) => map(lanes, |x| x & low_mask(bits) as u32),
        Unary::Decode(Float::Bf16) => map(lanes, |x| x << 16),
        Unary::Encode(Float::Bf16) => map(lanes, |x| x >> 16),
        Unary::RoundTo(Float::Bf16) => map(lanes, round_to_bf16),
        Unary::Decode(format) => map(lanes, |x| decode(format, x)),
        Unary::Encode(format) => map(lanes, |x| encode(format, x)),
        Unary::RoundTo(format) => map(lanes, |x| decode(format, encode(format, x))),
        Unary::ReducePrecision { exponent_bits, fraction_bits } => {
            map(lanes, |x| reduce_precision(exponent_bits, fraction_bits, x))
        }
        Unary::SignedToFloat => map(lanes, |x| (x as i32 as f32).to_bits()),
        Unary::UnsignedToFloat => map(lanes, |x| (x as f32).to_bits()),
        Unary::FloatToSigned(bits) => {
            let largest = low_mask(bits - 1) as i32;
            map(lanes, |x| (float(x) as i32).clamp(!largest, largest) as u32);
        }
        Unary::FloatToUnsigned(bits) => {
            map(lanes, |x| (float(x) as u32).min(low_mask(bits) as u32))
        }
        Unary::AbsInt => map(lanes, |x| (x as i32).unsigned_abs()),
        Unary::LeadingZeros => map(lanes, u32::leading_zeros),
        Unary::CountOnes => map(lanes, u32::count_ones),
        Unary::IsNotFinite => map(lanes, |x| mask(!float(x).is_finite())),
        Unary::Neg => map(lanes, |x| x ^ SIGN),
        Unary::Abs => map(lanes, |x| x & !SIGN),
        Unary::Ceil => map_floats(lanes, f32::ceil),
        Unary::Floor => map_floats(lanes, f32::floor),
        Unary::Trunc => map_floats(lanes, f32::trunc),
        Unary::RoundAway => map_floats(lanes, f32::round),
        Unary::RoundEven => map_floats(lanes, f32::round_ties_even),
        Unary::Reciprocal => map_floats(lanes, f32::recip),
        Unary::Sqrt => map_floats(lanes, f32::sqrt),
        Unary::Rsqrt => map_floats(lanes, |x| f64::from(x).sqrt().recip() as f32),
        Unary::Exp => map_floats(lanes, |x| exp2(f64::from(x) * std::f64::consts::LOG2_E) as f32),
        Unary::Exp2 => map_floats(lanes, |x| exp2(x.into()) as f32),
        Unary::Logistic => map_floats(lanes, |x| {
            (1.0 + exp2(f64::from(-x) * std::f64::consts::LOG2_E)).recip() as f32
        }),
        Unary::Expm1 => map_floats(lanes, libm::expm1f),
        Unary::Log => map_floats(lanes, libm::logf),
        Unary::Log2 => map_floats(lanes, libm::log2f),
        Unary::Log1p => map_floats(lanes, libm::log1pf),
        Unary::Sin => map_floats(lanes, libm::sinf),
        Unary::Cos => map_floats(lanes, libm::cosf),
        Unary::Tan => map_floats(lanes, libm::tanf),
        Unary::Tanh => map_floats(lanes, libm::tanhf),
        Unary::Erf => map_floats(lanes, libm::erff),
    }
}

/// `lanes` holds the left operand, and gets the result.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub(super) fn binary(op: Binary, lanes: &mut [u32], rhs: &[u32]) {
    match op {
        Binary::AddInt => zip(lanes, rhs, u32::wrapping_add),
        Binary::SubInt => zip(lanes, rhs, u32::wrapping_sub),
        Binary::MulInt => zip(lanes, rhs, u32::wrapping_mul),
        Binary::MulHighSigned => {
            zip_signed(lanes, rhs, |a, b| ((i64::from(a) * i64::from(b)) >> 32) as i32);
        }
        Binary::MulHighUnsigned => {
            zip(lanes, rhs, |a, b| ((u64::from(a) * u64::from(b)) >> 32) as u32)
        }
        // No CPU divides vectors of integers, but the quotient of two `f64`s has the same whole part.
        Binary::DivSigned | Binary::RemSigned
            if rhs.iter().fold(true, |all, &b| all & (b as i32 > 0)) =>
        {
            match op {
                Binary::DivSigned => zip_signed(lanes, rhs, quotient),
                _ => zip_signed(lanes, rhs, |a, b| a.wrapping_sub(quotient(a, b).wrapping_mul(b))),
            }
        }
        Binary::DivSigned => {
            zip_signed(lanes, rhs, |a, b| if b == 0 { -1 } else { a.wrapping_div(b) })
        }
        Binary::RemSigned => {
            zip_signed(lanes, rhs, |a, b| if b == 0 { a } else { a.wrapping_rem(b) })
        }
        Binary::DivUnsigned => zip(lanes, rhs, |a, b| a.checked_div(b).unwrap_or(u32::MAX)),
        Binary::RemUnsigned => zip(lanes, rhs, |a, b| a.checked_rem(b).unwrap_or(a)),
        Binary::MaxSigned => zip_signed(lanes, rhs, i32::max),
        Binary::MinSigned => zip_signed(lanes, rhs, i32::min),
        Binary::MaxUnsigned => zip(lanes, rhs, u32::max),
        Binary::MinUnsigned => zip(lanes, rhs, u32::min),
        Binary::And => zip(lanes, rhs, |a, b| a & b),
        Binary::Or => zip(lanes, rhs, |a, b| a | b),
        Binary::Xor => zip(lanes, rhs, |a, b| a ^ b),
        Binary::ShiftLeft => zip(lanes, rhs, |a, b| a.unbounded_shl(b)),
        Binary::ShiftRightUnsigned => zip(lanes, rhs, |a, b| a.unbounded_shr(b)),
        Binary::ShiftRightSigned => zip(lanes, rhs, |a, b| (a as i32).unbounded_shr(b) as u32),
        Binary::CompareSigned(holds) => zip(lanes, rhs, |a, b| compare(holds, a as i32, b as i32)),
        Binary::CompareUnsigned(holds) => zip(lanes, rhs, |a, b| compare(holds, a, b)),
        Binary::Compare(holds) => zip(lanes, rhs, |a, b| compare(holds, operand(a), operand(b))),
        Binary::Add => zip_floats(lanes, rhs, |a, b| a + b),
        Binary::Sub => zip_floats(lanes, rhs, |a, b| a - b),
        Binary::Mul => zip_floats(lanes, rhs, |a, b| a * b),
        Binary::Div => zip_floats(lanes, rhs, |a, b| a / b),
        Binary::Rem => zip_floats(lanes, rhs, libm::fmodf),
        Binary::Maximum => zip_floats(lanes, rhs, maximum),
        Binary::Minimum => zip_floats(lanes, rhs, |a, b| -maximum(-a, -b)),
        Binary::Pow => zip_floats(lanes, rhs, libm::powf),
        Binary::Atan2 => zip_floats(lanes, rhs, libm::atan2f),
        Binary::RoundStochastically(format) => {
            zip(lanes, rhs, |a, b| round_stochastically(format, a, b))
        }
        Binary::CopySign => zip(lanes, rhs, |a, b| (a & !SIGN) | (b & SIGN)),
    }
}

/// Replaces the lanes whose condition is false.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub(super) fn select(lanes: &mut [u32], if_false: &[u32], conditions: &[u32]) {
    for ((lane, other), condition) in lanes.iter_mut().zip(if_false).zip(conditions) {
        *lane = (*lane & condition) | (other & !condition);
    }
}

/// A TPU's arithmetic takes a subnormal operand or result for a zero of its sign.
#[inline(always)]
fn flush(lane: u32) -> u32 {
    if lane & INFINITY == 0 { lane & SIGN } else { lane }
}

#[inline(always)]
fn operand(lane: u32) -> f32 {
    f32::from_bits(flush(lane))
}

#[inline(always)]
fn map(lanes: &mut [u32], f: impl Fn(u32) -> u32) {
    for lane in lanes {
        *lane = f(*lane);
    }
}

#[inline(always)]
fn map_floats(lanes: &mut [u32], f: impl Fn(f32) -> f32) {
    map(lanes, |x| flush(f(operand(x)).to_bits()));
}

#[inline(always)]
fn zip(lanes: &mut [u32], rhs: &[u32], f: impl Fn(u32, u32) -> u32) {
    for (lane, &other) in lanes.iter_mut().zip(rhs) {
        *lane = f(*lane, other);
    }
}

#[inline(always)]
fn zip_signed(lanes: &mut [u32], rhs: &[u32], f: impl Fn(i32, i32) -> i32) {
    zip(lanes, rhs, |a, b| f(a as i32, b as i32) as u32);
}

#[inline(always)]
fn zip_floats(lanes: &mut [u32], rhs: &[u32], f: impl Fn(f32, f32) -> f32) {
    zip(lanes, rhs, |a, b| flush(f(operand(a), operand(b)).to_bits()));
}

/// For a positive `b`.
#[inline(always)]
fn quotient(a: i32, b: i32) -> i32 {
    ((f64::from(a) / f64::from(b)).trunc() + ROUNDER).to_bits() as i32
}

#[inline(always)]
fn mask(condition: bool) -> u32 {
    u32::from(condition).wrapping_neg()
}

#[inline(always)]
fn compare<T: PartialOrd>(holds: Relation, a: T, b: T) -> u32 {
    let (less, equal, greater) = (a < b, a == b, a > b);
    let ordered = (less & holds.less) | (equal & holds.equal) | (greater & holds.greater);
    mask(ordered | (!(less | equal | greater) & holds.unordered))
}

#[inline(always)]
fn maximum(a: f32, b: f32) -> f32 {
    let larger = if a > b || a.is_nan() { a } else { b };
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { larger }
}

/// Good to about 10^-11 over the range of `f32`, and free of branches and tables.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    let x = x.clamp(-200.0, 200.0);
    let whole = x + ROUNDER;
    let rest = (x - (whole - ROUNDER)) * std::f64::consts::LN_2;
    let mut series = 0.0;
    for factorial in [362880.0, 40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    series * f64::from_bits(whole.to_bits().wrapping_add(1023) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_a_last_place_of_the_true_value() {
        let specials = [f32::INFINITY, f32::NEG_INFINITY].map(f32::to_bits);
        let inputs: Vec<u32> = (0..=u32::MAX).step_by(20011).chain(specials).collect();
        let mut lanes = inputs.clone();
        unary(Unary::Exp, &mut lanes);
        for (x, lane) in inputs.into_iter().map(f32::from_bits).zip(lanes) {
            let exact = operand((libm::exp(x.into()) as f32).to_bits());
            assert_eq!(f32::from_bits(lane).is_nan(), x.is_nan());
            assert!(x.is_nan() || lane.abs_diff(exact.to_bits()) <= 1, "exp({x})");
        }
    }

    #[test]
    fn division_through_floats_is_exact() {
        let edges = [1, 2, 3, 7, 65535, 65536, 46341, i32::MAX - 1, i32::MAX];
        let dividends = edges.map(|a| [a, -a, !a]).concat();
        for b in edges {
            for (op, exact) in [
                (Binary::DivSigned, i32::wrapping_div as fn(_, _) -> _),
                (Binary::RemSigned, i32::wrapping_rem),
            ] {
                let mut lanes: Vec<u32> = dividends.iter().map(|&a| a as u32).collect();
                binary(op, &mut lanes, &vec![b as u32; dividends.len()]);
                assert!(lanes.iter().zip(&dividends).all(|(&got, &a)| got as i32 == exact(a, b)));
            }
        }
    }

    #[test]
    fn extremes_order_the_zeros_and_keep_nans() {
        let lanes = |floats: [f32; 4]| floats.map(f32::to_bits);
        for (op, zero) in [(Binary::Maximum, 0.0), (Binary::Minimum, -0.0)] {
            let mut out = lanes([0.0, -0.0, f32::NAN, 1.0]);
            binary(op, &mut out, &lanes([-0.0, 0.0, 1.0, f32::NAN]));
            assert_eq!(out, lanes([zero, zero, f32::NAN, f32::NAN]));
        }
    }
}
