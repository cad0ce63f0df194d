//! `cvt` with a float on at least one side (9.7.9.21), and the corners that an H100 shows.

use crate::number::{Float, Overflow, Rounding, low_mask, power_of_two, sign_extend};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Number {
    Signed(u8),
    Unsigned(u8),
    Float(Float),
}

impl Number {
    pub const fn bits(self) -> u32 {
        match self {
            Number::Signed(bits) | Number::Unsigned(bits) => bits as u32,
            Number::Float(format) => format.bits(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conversion {
    pub from: Number,
    pub to: Number,
    pub rounding: Rounding,
    /// For a float result. An integer one always saturates.
    pub overflow: Overflow,
}

impl Conversion {
    pub const fn nearest(from: Number, to: Number) -> Conversion {
        Conversion { from, to, rounding: Rounding::NearestEven, overflow: Overflow::Ieee }
    }

    #[inline(always)]
    pub(super) fn eval(self, source: u64) -> u64 {
        let value = match self.from {
            Number::Float(format) => format.decode(source),
            Number::Signed(bits) => self.widen(sign_extend(source, bits.into()).into()),
            Number::Unsigned(_) => self.widen(source.into()),
        };
        match (self.from, self.to) {
            (Number::Float(Float::Bf16), Number::Float(Float::F32)) => source << 16,
            (Number::Float(from), Number::Float(to))
                if value.is_nan() && (from == Float::F64 || to == Float::F64) =>
            {
                quiet_nan(source, from, to)
            }
            (_, Number::Float(format)) => format.round(value, self.rounding, self.overflow),
            (from, to) if value.is_nan() => {
                u64::from(from.bits() == 64 || to.bits() == 64) << (to.bits() - 1)
            }
            (_, Number::Unsigned(bits)) => {
                (self.rounding.to_integral(value) as u64).min(low_mask(bits.into()))
            }
            (_, Number::Signed(bits)) => {
                let largest = low_mask(u32::from(bits) - 1) as i64;
                let clamped = (self.rounding.to_integral(value) as i64).clamp(!largest, largest);
                clamped as u64 & low_mask(bits.into())
            }
        }
    }

    /// An integer as f64: rounded as asked if that is the result, and otherwise to odd.
    #[inline(always)]
    fn widen(self, integer: i128) -> f64 {
        if self.from.bits() <= 32 {
            return integer as i64 as f64;
        }
        let nearest = integer as f64;
        let error = integer - nearest as i128;
        let other = if error > 0 { nearest.next_up() } else { nearest.next_down() };
        let takes_other = match self.rounding {
            _ if self.to != Number::Float(Float::F64) => nearest.to_bits() & 1 == 0,
            Rounding::NearestEven | Rounding::NearestAway => false,
            Rounding::TowardZero => other.abs() < nearest.abs(),
            Rounding::Down => error < 0,
            Rounding::Up => error > 0,
        };
        if error != 0 && takes_other { other } else { nearest }
    }
}

/// To and from f64, a NaN keeps its sign and the leading bits of its payload.
fn quiet_nan(source: u64, from: Float, to: Float) -> u64 {
    let (from_fraction, to_fraction) = (from.fields().1, to.fields().1);
    let payload =
        ((source & low_mask(from_fraction)) << (52 - from_fraction)) >> (52 - to_fraction);
    let sign = if source & from.sign_bit() != 0 { to.sign_bit() } else { 0 };
    let special = to.infinity().map(|infinity| infinity | (1 << (to_fraction - 1)) | payload);
    sign | special.or(to.nan()).unwrap_or(to.max_finite())
}

pub(super) fn to_tf32(source: u64, rounding: Rounding, overflow: Overflow) -> u64 {
    const LAST_PLACE: u64 = 1 << 13;
    let value = Float::F32.decode(source);
    let carried = match rounding {
        // Ties away from zero are done with integer instructions, which know no NaN.
        Rounding::NearestAway if !value.is_finite() => source,
        Rounding::NearestAway => source + LAST_PLACE / 2,
        _ if value.is_nan() => Float::F32.encode(value),
        Rounding::NearestEven => source + LAST_PLACE / 2 - u64::from(source & LAST_PLACE == 0),
        _ => source,
    };
    let rounded = carried & !(LAST_PLACE - 1);
    let steps_back = overflow == Overflow::Saturate
        && !Float::F32.decode(rounded).is_finite()
        && (rounding == Rounding::NearestAway || !value.is_nan());
    rounded - u64::from(steps_back) * LAST_PLACE
}

/// The random bits are a fraction of the result's last place. They add to the magnitude, which is
/// then truncated.
#[inline(always)]
pub(super) fn stochastic(source: u64, random: u64, to: Float, overflow: Overflow) -> u64 {
    let value = Float::F32.decode(source);
    let exponent = (source >> 23 & 0xff) as i32 - Float::F32.bias();
    let last_place = exponent.max(1 - to.bias()) - to.fields().1 as i32;
    // The sum is inexact only if the value is far too small to cause a carry.
    let places = value.abs() * power_of_two(-last_place) + f64::from(random as u16) / 65536.0;
    let rounded = (places.floor() * power_of_two(last_place)).copysign(value);
    to.round(rounded, Rounding::NearestEven, overflow)
}
