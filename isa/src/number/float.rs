//! Binary floating-point formats from 4 to 64 bits.

use super::low_mask;

/// A binary floating-point format. `E4m3` has 4 bits of exponent and 3 of fraction, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Float {
    /// `float64`
    F64,
    /// `float32`
    F32,
    /// `float16`
    F16,
    /// `bfloat16`
    Bf16,
    /// `float8_e4m3fn`
    E4m3,
    /// `float8_e5m2`
    E5m2,
    /// `float8_e4m3fnuz`. In this and the next two, the only NaN takes the place of -0.
    E4m3Fnuz,
    /// `float8_e4m3b11fnuz`
    E4m3B11Fnuz,
    /// `float8_e5m2fnuz`
    E5m2Fnuz,
    /// `float8_e8m0fnu`: an unsigned power of two, with no zero.
    E8m0,
    /// `float6_e3m2fn`
    E3m2,
    /// `float6_e2m3fn`
    E2m3,
    /// `float4_e2m1fn`
    E2m1,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
}

/// What becomes of a value beyond the largest finite one.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Overflow {
    /// Infinity; in a format without one NaN, and without that the largest value.
    Ieee,
    /// The largest finite value, for infinities too (PTX's `.satfinite`).
    Saturate,
}

impl Float {
    /// The widths of the exponent and fraction fields.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn fields(self) -> (u32, u32) {
        match self {
            Float::F64 => (11, 52),
            Float::F32 => (8, 23),
            Float::F16 => (5, 10),
            Float::Bf16 => (8, 7),
            Float::E4m3 | Float::E4m3Fnuz | Float::E4m3B11Fnuz => (4, 3),
            Float::E5m2 | Float::E5m2Fnuz => (5, 2),
            Float::E8m0 => (8, 0),
            Float::E3m2 => (3, 2),
            Float::E2m3 => (2, 3),
            Float::E2m1 => (2, 1),
        }
    }

    /// The width of a value, with its sign: from 4 to 64.
    #[inline(always)]
    pub const fn bits(self) -> u32 {
        let (exponent, fraction) = self.fields();
        exponent + fraction + !matches!(self, Float::E8m0) as u32
    }

    #[doc(hidden)]
    #[inline(always)]
    pub const fn bias(self) -> i32 {
        match self {
            Float::E4m3B11Fnuz => 11,
            _ => (1 << (self.fields().0 - 1)) - self.has_negative_zero() as i32,
        }
    }

    #[doc(hidden)]
    #[inline(always)]
    pub const fn has_negative_zero(self) -> bool {
        !matches!(self, Float::E4m3Fnuz | Float::E4m3B11Fnuz | Float::E5m2Fnuz)
    }

    /// Zero for the unsigned format.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn sign_bit(self) -> u64 {
        if matches!(self, Float::E8m0) { 0 } else { 1 << (self.bits() - 1) }
    }

    /// Every bit but the sign.
    #[inline(always)]
    const fn magnitude_mask(self) -> u64 {
        low_mask(self.fields().0 + self.fields().1)
    }

    #[doc(hidden)]
    #[inline(always)]
    pub const fn infinity(self) -> Option<u64> {
        match self {
            Float::F64 | Float::F32 | Float::F16 | Float::Bf16 | Float::E5m2 => {
                Some(low_mask(self.fields().0) << self.fields().1)
            }
            _ => None,
        }
    }

    /// The NaN that NVIDIA's chips produce: positive, with every other bit set.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn nan(self) -> Option<u64> {
        match self {
            Float::E3m2 | Float::E2m3 | Float::E2m1 => None,
            _ if !self.has_negative_zero() => Some(self.sign_bit()),
            _ => Some(self.magnitude_mask()),
        }
    }

    #[doc(hidden)]
    #[inline(always)]
    pub const fn max_finite(self) -> u64 {
        match (self.infinity(), self.nan()) {
            (Some(first_special), _) | (None, Some(first_special)) => first_special - 1,
            (None, None) => self.magnitude_mask(),
        }
    }

    /// The exact value of `bits`. Bits above the format's width are ignored.
    #[inline(always)]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Float::F64 => return f64::from_bits(bits),
            Float::F32 => return f32::from_bits(bits as u32).into(),
            Float::Bf16 => return f32::from_bits((bits as u32) << 16).into(),
            _ => {}
        }
        let fraction_bits = self.fields().1;
        let magnitude = bits & self.magnitude_mask();
        let field = (magnitude >> fraction_bits) as i32;
        let value = if Some(magnitude) == self.infinity() {
            f64::INFINITY
        } else if magnitude > self.max_finite() || Some(bits & low_mask(self.bits())) == self.nan()
        {
            f64::NAN
        } else if self == Float::E8m0 {
            power_of_two(field - self.bias())
        } else {
            let implicit = u64::from(field != 0) << fraction_bits;
            let significand = implicit | (magnitude & low_mask(fraction_bits));
            significand as f64 * power_of_two(field.max(1) - self.bias() - fraction_bits as i32)
        };
        if bits & self.sign_bit() != 0 { -value } else { value }
    }

    /// `value` rounded to nearest even, overflowing as IEEE 754 does.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Float::F32 if !value.is_nan() => (value as f32).to_bits().into(),
            _ => self.round(value, Rounding::NearestEven, Overflow::Ieee),
        }
    }

    /// Rounds `value` once. A NaN becomes [`Float::nan`], or the largest value if there is none.
    #[doc(hidden)]
    #[inline(always)]
    pub fn round(self, value: f64, rounding: Rounding, overflow: Overflow) -> u64 {
        if value.is_nan() {
            return self.nan().unwrap_or(self.max_finite());
        }
        let negative = value.is_sign_negative();
        let sign = if negative { self.sign_bit() } else { 0 };
        let magnitude = self.round_magnitude(value.abs(), negative, rounding);
        if magnitude <= self.max_finite() {
            return if magnitude == 0 && !self.has_negative_zero() { 0 } else { sign | magnitude };
        }
        let stays_finite =
            overflow == Overflow::Saturate || (value.is_finite() && rounding.truncates(negative));
        match self.infinity().or(self.nan()) {
            Some(special) if !stays_finite => sign | special,
            _ => sign | self.max_finite(),
        }
    }

    /// The encoding that `magnitude` would have if the exponent field had no upper end.
    #[inline(always)]
    fn round_magnitude(self, magnitude: f64, negative: bool, rounding: Rounding) -> u64 {
        let bits = magnitude.to_bits();
        if self == Float::F64 {
            return bits;
        }
        let fraction_bits = self.fields().1;
        let field = (bits >> 52) as i32;
        let significand = (bits & low_mask(52)) | (u64::from(field != 0) << 52);
        let exponent = field.max(1) - 1023;
        // E8m0 has no subnormals: its field 0 is an ordinary power of two.
        let first_normal_field = i32::from(self != Float::E8m0);
        let kept_exponent = exponent.max(first_normal_field - self.bias());
        let dropped_bits = (52 - fraction_bits + (kept_exponent - exponent) as u32).min(63);
        let kept = significand >> dropped_bits;
        let dropped = significand & low_mask(dropped_bits);
        let half = 1 << (dropped_bits - 1);
        let round_up = match rounding {
            Rounding::NearestEven => dropped + (kept & 1) > half,
            Rounding::NearestAway => dropped >= half,
            directed => dropped != 0 && !directed.truncates(negative),
        };
        // The implicit bit of `kept` adds one to the exponent field, and so does a carry.
        let field_above = ((kept_exponent + self.bias()) as u64) << fraction_bits;
        (field_above + kept + u64::from(round_up)).saturating_sub(1 << fraction_bits)
    }
}

impl Rounding {
    /// Whether an inexact value of this sign always moves toward zero.
    #[inline(always)]
    fn truncates(self, negative: bool) -> bool {
        match self {
            Rounding::TowardZero => true,
            Rounding::Down => !negative,
            Rounding::Up => negative,
            Rounding::NearestEven | Rounding::NearestAway => false,
        }
    }

    /// `value` rounded to a whole number.
    #[inline(always)]
    pub fn to_integral(self, value: f64) -> f64 {
        match self {
            Rounding::NearestEven => value.round_ties_even(),
            Rounding::NearestAway => value.round(),
            Rounding::TowardZero => value.trunc(),
            Rounding::Down => value.floor(),
            Rounding::Up => value.ceil(),
        }
    }
}

/// For exponents in f64's normal range.
#[inline(always)]
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::Float::*;
    use super::*;

    const NARROW: [Float; 8] = [F16, Bf16, E4m3, E5m2, E8m0, E3m2, E2m3, E2m1];

    #[test]
    fn largest_values_are_those_of_the_ocp_specifications() {
        let largest = NARROW.map(|format| format.decode(format.max_finite()));
        let bf16 = half::bf16::MAX.to_f64();
        assert_eq!(largest, [65504.0, bf16, 448.0, 57344.0, 2f64.powi(127), 28.0, 7.5, 6.0]);
    }

    #[test]
    fn sixteen_bit_formats_agree_with_the_half_crate() {
        for bits in (0..=u32::MAX).step_by(4099).chain((0..=u32::MAX).step_by(1 << 12)) {
            let value = f32::from_bits(bits);
            if !value.is_nan() {
                assert_eq!(
                    F16.encode(value.into()),
                    u64::from(half::f16::from_f32(value).to_bits())
                );
                assert_eq!(
                    Bf16.encode(value.into()),
                    u64::from(half::bf16::from_f32(value).to_bits())
                );
            }
        }
    }

    #[test]
    fn a_value_between_neighbours_goes_where_its_rounding_says() {
        for format in NARROW {
            for low in 0..format.max_finite() {
                let middle = (format.decode(low) + format.decode(low + 1)) / 2.0;
                let round = |value, rounding| format.round(value, rounding, Overflow::Ieee);
                assert_eq!(round(format.decode(low), Rounding::Up), low);
                assert_eq!(round(middle, Rounding::TowardZero), low);
                assert_eq!(round(middle, Rounding::Down), low);
                assert_eq!(round(middle, Rounding::Up), low + 1);
                assert_eq!(round(middle, Rounding::NearestAway), low + 1);
                if format != E8m0 {
                    assert_eq!(round(middle, Rounding::NearestEven), low + (low & 1));
                    assert_eq!(round(-middle, Rounding::Down), format.sign_bit() | (low + 1));
                }
            }
        }
    }

    #[test]
    fn the_formats_with_one_zero_are_those_of_ml_dtypes() {
        for (format, largest, least) in
            [(E4m3Fnuz, 240.0, -10), (E4m3B11Fnuz, 30.0, -13), (E5m2Fnuz, 57344.0, -17)]
        {
            assert_eq!([0x7f, 0x81].map(|bits| format.decode(bits)), [largest, -2f64.powi(least)]);
            assert_eq!([-0.0, -1e-9, 1e9].map(|value| format.encode(value)), [0, 0, 0x80]);
            assert!(format.decode(0x80).is_nan());
            assert!((0..256).all(|bits| format.encode(format.decode(bits)) == bits));
        }
    }

    #[test]
    fn overflow_follows_the_format_and_the_policy() {
        assert_eq!(F16.encode(1e6), 0x7c00);
        assert_eq!(F16.round(1e6, Rounding::TowardZero, Overflow::Ieee), 0x7bff);
        assert_eq!(E4m3.encode(1e6), 0x7f);
        assert_eq!(E4m3.round(f64::NEG_INFINITY, Rounding::NearestEven, Overflow::Saturate), 0xfe);
        assert_eq!(E2m1.encode(-100.0), 0xf);
    }
}
