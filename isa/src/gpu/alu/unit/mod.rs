//! The special function unit, and the `.approx` instructions that the assembler builds on it.
//!
//! The unit is the quadratic interpolator of Oberman and Siu (ARITH 2005). Its sums are integers
//! below 2^53, so f64 holds them exactly.

mod double;
mod tables;

use crate::number::{Float, Overflow, Rounding, power_of_two};

const FRACTION: u32 = (1 << 23) - 1;
/// 2^24, which makes any subnormal number a normal one.
const LIFT: f32 = 16_777_216.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Exp2,
    Log2,
    Reciprocal,
    ReciprocalRoot,
    Root,
    Sin,
    Cos,
    Tanh,
}

impl Function {
    /// What the assembler puts in the unit's place if the operand is a constant.
    pub fn of_constant(self, x: f64) -> Option<f64> {
        Some(match self {
            Function::Exp2 => x.exp2(),
            Function::Log2 => x.log2(),
            Function::Reciprocal => x.recip(),
            Function::ReciprocalRoot => x.sqrt().recip(),
            Function::Root => x.sqrt(),
            Function::Sin => x.sin(),
            Function::Cos => x.cos(),
            Function::Tanh => return None,
        })
    }

    #[inline(always)]
    pub(super) fn eval(self, format: Float, flushes: bool, a: u64) -> u64 {
        if format == Float::F64 {
            return double::eval(self, flushes, a);
        }
        let x = format.decode(a) as f32;
        encode(format, if flushes { self.flushing(x) } else { self.with_subnormals(x) })
    }

    #[inline(always)]
    pub(super) fn table(self) -> &'static [[f64; 3]] {
        match self {
            Function::Exp2 => &tables::EX2,
            Function::Log2 => &tables::LG2,
            Function::Reciprocal => &tables::RCP,
            Function::ReciprocalRoot => &tables::RSQRT,
            Function::Root => &tables::SQRT,
            Function::Sin | Function::Cos => &tables::SIN,
            Function::Tanh => &tables::TANH,
        }
    }

    /// The unit on its own.
    #[inline(always)]
    pub(super) fn flushing(self, x: f32) -> f32 {
        self.around(x, |position| Sum::of(interpolate(self.table(), position, square(position))))
    }

    /// What the unit does before and after it has looked up a position in its table.
    #[inline(always)]
    pub(super) fn around(self, x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
        let y = match self {
            Function::Exp2 => exp2(x, lookup),
            Function::Log2 => log2(x, lookup),
            Function::Reciprocal => reciprocal(x, lookup),
            Function::ReciprocalRoot => reciprocal_root(x, lookup),
            Function::Root => root(x, lookup),
            Function::Sin => wave(x, 0, lookup) * 1f32.copysign(x),
            Function::Cos => wave(x, 1, lookup),
            Function::Tanh => tanh(x, lookup),
        };
        if x.is_nan() { x } else { y }
    }

    #[inline(always)]
    pub(super) fn with_subnormals(self, x: f32) -> f32 {
        self.scaled(x, |x| self.flushing(x))
    }

    /// Moves an operand or a result that would be subnormal into the range of the `unit`, and back.
    #[inline(always)]
    pub(super) fn scaled(self, x: f32, unit: impl FnOnce(f32) -> f32) -> f32 {
        let (is_outside, scale) = match self {
            Function::Exp2 => (x < -126.0, 0.5),
            Function::Reciprocal if x.abs() > f32::MIN_POSITIVE.recip() => (true, 0.25),
            Function::Sin | Function::Cos | Function::Tanh => (false, 1.0),
            _ => (is_tiny(x), LIFT),
        };
        let y = unit(if is_outside { x * scale } else { x });
        match self {
            _ if !is_outside => y,
            Function::Exp2 => y * y,
            Function::Log2 => y - 24.0,
            Function::ReciprocalRoot => y * 4096.0,
            Function::Root => y / 4096.0,
            _ => y * scale,
        }
    }
}

#[inline(always)]
fn is_tiny(x: f32) -> bool {
    x.abs() < f32::MIN_POSITIVE
}

/// The exponent and the fraction bits.
#[inline(always)]
fn fields(x: f32) -> (i32, u32) {
    ((x.abs().to_bits() >> 23) as i32 - 127, x.to_bits() & FRACTION)
}

/// Of the offset in a `position`, which is a row and then 17 bits of offset. The squarer drops its
/// low partial products.
#[inline(always)]
pub(super) fn square(position: u32) -> u16 {
    let (offset, mut sum) = ((position >> 2) as u16 & 0x7fff, 0);
    for bit in 0..15 {
        sum += (offset >> (14 - bit)) & ((offset >> bit) & 1).wrapping_neg();
    }
    sum >> 1
}

#[inline(always)]
pub(super) fn interpolate(table: &[[f64; 3]], position: u32, square: u16) -> f64 {
    let [constant, slope, curvature] = table[(position as usize >> 17).min(table.len() - 1)];
    constant + slope * f64::from(position & 0x1ffff) + curvature * f64::from(square)
}

/// A result as an instruction on `format` gives it.
#[inline(always)]
pub(super) fn encode(format: Float, y: f32) -> u64 {
    match format {
        Float::F16 if y >= 65536.0 => format.encode(f64::INFINITY),
        Float::F32 => format.encode(y.into()),
        _ => format.round(y.into(), Rounding::TowardZero, Overflow::Ieee),
    }
}

/// What the interpolator gives, and its first 24 bits.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub exact: f64,
    pub cut: f32,
}

impl Sum {
    #[inline(always)]
    pub fn of(exact: f64) -> Sum {
        Sum { exact, cut: f64::from_bits(exact.to_bits() & !((1 << 29) - 1)) as f32 }
    }

    /// Its first 24 bits times `2^scale`. The unit gives no subnormal numbers.
    #[inline(always)]
    fn chop(self, scale: i32) -> f32 {
        let field = (self.cut.to_bits() >> 23) as i32 + scale;
        let scaled = f32::from_bits(self.cut.to_bits().wrapping_add((scale << 23) as u32));
        match field {
            ..=0 => 0.0,
            255.. => f32::INFINITY,
            _ => scaled,
        }
    }
}

/// A number from 0 to 128 with 23 bits after the point. Adding 2^23 to a whole number leaves that
/// in the low bits, which unlike a cast can be vectorised.
#[inline(always)]
fn fixed_point(x: f32) -> u32 {
    const ONE: f32 = 8_388_608.0;
    let fraction = ((x - x.floor()) * ONE).floor();
    ((x.floor() + ONE).to_bits() << 23) | ((fraction + ONE).to_bits() & FRACTION)
}

#[inline(always)]
fn exp2(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    let magnitude = fixed_point(x.abs().min(128.0)) as i32;
    // The unit negates by inverting the bits, except for whole numbers.
    let negative = -magnitude - i32::from(magnitude as u32 & FRACTION != 0);
    let fixed = if x < 0.0 { negative } else { magnitude };
    lookup(fixed as u32 & FRACTION).chop((fixed >> 23) - 38)
}

#[inline(always)]
fn reciprocal(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    let (exponent, fraction) = fields(x);
    let magnitude = lookup(fraction << 1).chop(-exponent - 40);
    if is_tiny(x) { f32::INFINITY } else { magnitude }.copysign(x)
}

/// Half the exponent, and a position in a table that spans two binades.
#[inline(always)]
fn root_fields(x: f32) -> (i32, u32) {
    let (exponent, fraction) = fields(x);
    (exponent >> 1, ((exponent as u32 & 1) << 23) | fraction)
}

#[inline(always)]
fn reciprocal_root(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    match root_fields(x) {
        _ if is_tiny(x) => f32::INFINITY.copysign(x),
        _ if x < 0.0 => f32::NAN,
        _ if x == f32::INFINITY => 0.0,
        (half, 0) => Sum::of(1.0).chop(-half),
        (half, position) => lookup(position).chop(-half - 40),
    }
}

#[inline(always)]
fn root(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    match root_fields(x) {
        _ if is_tiny(x) => 0f32.copysign(x),
        _ if x < 0.0 => f32::NAN,
        _ if x == f32::INFINITY => x,
        (half, position) => lookup(position).chop(half - 40),
    }
}

#[inline(always)]
fn log2(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    let (exponent, fraction) = fields(x);
    let fixed = f64::from(exponent) * power_of_two(36) + (lookup(fraction).exact / 4.0).floor();
    match x {
        _ if is_tiny(x) => f32::NEG_INFINITY,
        ..0.0 => f32::NAN,
        1.0 => 0.0,
        f32::INFINITY => x,
        _ if fixed < 0.0 => -Sum::of(-fixed - 1.0).chop(-36),
        _ => Sum::of(fixed).chop(-36),
    }
}

#[inline(always)]
fn tanh(x: f32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    /// For each binade from 2^-8 up, its first row and the base-2 logarithm of its number of rows.
    const FIRST_ROW: [u32; 11] = [0, 1, 2, 3, 5, 7, 11, 15, 19, 27, 43];
    const ROW_BITS: [u32; 11] = [0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3];
    let (exponent, fraction) = fields(x);
    let binade = (exponent + 8).clamp(0, 10) as usize;
    let position = (FIRST_ROW[binade] << 17) + (fraction >> (6 - ROW_BITS[binade]));
    match exponent {
        ..-8 => x,
        3.. => 1f32.copysign(x),
        _ => lookup(position).chop(-39).copysign(x),
    }
}

/// The sine of `|x|` plus some quarters of a turn.
#[inline(always)]
fn wave(x: f32, quarters: u32, lookup: impl FnOnce(u32) -> Sum) -> f32 {
    const TURNS_PER_RADIAN: f32 = f32::from_bits(0x3e22_f983);
    let turns = Sum::of(f64::from(x.abs()) * f64::from(TURNS_PER_RADIAN)).chop(0);
    let phase = fixed_point(turns.fract() * 4.0).wrapping_add(quarters << 23);
    let mirrored = if phase & (1 << 23) != 0 { !phase } else { phase };
    let magnitude = lookup(mirrored & FRACTION).chop(-37);
    match phase & (1 << 24) {
        _ if !x.is_finite() => f32::NAN,
        0 => magnitude,
        _ => -magnitude,
    }
}
