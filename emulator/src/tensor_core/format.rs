//! Conversions between narrow floats and f32, sixteen at a time.

use fearless_simd::{f32x16, i32x16, prelude::*};
use tilesim_isa::number::Float;

use super::reference::ABSENT;

/// The exponent given to infinity and NaN: so high that even a product with zero stands out.
pub const SPECIAL: i32 = 4000;

/// A format of at most 8 exponent bits, and where it sits in an element.
#[derive(Clone, Copy)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    ignored_low_bits: u32,
    max_finite: i32,
}

impl Format {
    pub const TF32: Format = Format {
        exponent_bits: 8,
        fraction_bits: 10,
        ignored_low_bits: 13,
        max_finite: (0xff << 10) - 1,
    };

    #[inline(always)]
    pub const fn of(format: Float) -> Format {
        let (exponent_bits, fraction_bits) = format.fields();
        Format {
            exponent_bits,
            fraction_bits,
            ignored_low_bits: 0,
            max_finite: format.max_finite() as i32,
        }
    }

    #[inline(always)]
    pub const fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The values in the low bits of `bits`, and their exponents. Only finite values are right.
    #[inline(always)]
    pub fn unpack<S: Simd>(self, bits: i32x16<S>) -> (f32x16<S>, i32x16<S>) {
        let splat = |value| i32x16::splat(bits.simd, value);
        let width = self.exponent_bits + self.fraction_bits;
        let bias = (1 << (self.exponent_bits - 1)) - 1;
        let bits = bits >> self.ignored_low_bits;
        let magnitude = bits & ((1 << width) - 1);
        let field = magnitude >> self.fraction_bits;

        // A subnormal is read with a leading one, which is then taken away again.
        let smallest_normal = splat((128 - bias) << 23);
        let moved = (magnitude << (23 - self.fraction_bits)) + smallest_normal;
        let subnormal = moved.bitcast::<f32x16<S>>() - smallest_normal.bitcast::<f32x16<S>>();
        let value = field.simd_eq(0).select(subnormal.bitcast(), moved - (1 << 23));
        let sign = (bits << (31 - width)) & i32::MIN;

        let exponent = magnitude.simd_eq(0).select(splat(ABSENT), field.max(1) - bias);
        let exponent = magnitude.simd_gt(self.max_finite).select(splat(SPECIAL), exponent);
        ((value | sign).bitcast(), exponent)
    }
}

/// The f16 nearest to a finite `magnitude`, ties to even.
#[inline(always)]
pub fn round_to_f16<S: Simd>(magnitude: f32x16<S>) -> i32x16<S> {
    let bits: i32x16<S> = magnitude.bitcast();
    let normal = (bits + (0xfff - ((127 - 15) << 23)) + ((bits >> 13) & 1)) >> 13;
    // The last place of 0.5 is that of an f16 subnormal, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).bitcast::<i32x16<S>>() - 0.5f32.to_bits() as i32;
    bits.simd_lt((127 - 14) << 23).select(subnormal, normal.min(0x7c00))
}
