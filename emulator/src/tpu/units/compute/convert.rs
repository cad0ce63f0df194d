//! Between a narrow float's encoding and the `f32` in a lane.
//!
//! A NaN keeps its sign and payload, so that a load and a store change no bit.

use tilesim_isa::number::{Float, Overflow, Rounding, low_mask};

pub(super) const SIGN: u32 = 1 << 31;
pub(super) const INFINITY: u32 = 0x7f80_0000;
const QUIET: u32 = 1 << 22;

pub(super) fn decode(format: Float, encoding: u32) -> u32 {
    let value = format.decode(encoding.into());
    if !value.is_nan() {
        return (value as f32).to_bits();
    }
    let fraction_bits = format.fields().1;
    let sign = if u64::from(encoding) & format.sign_bit() == 0 { 0 } else { SIGN };
    let payload = (encoding & low_mask(fraction_bits) as u32) << (23 - fraction_bits);
    sign | INFINITY | if payload == 0 { QUIET } else { payload }
}

pub(super) fn encode(format: Float, lane: u32) -> u32 {
    let value = f32::from_bits(lane);
    let (true, Some(nan)) = (value.is_nan(), format.nan()) else {
        return format.encode(value.into()) as u32;
    };
    let fraction_bits = format.fields().1;
    let sign = if lane & SIGN == 0 { 0 } else { format.sign_bit() };
    let payload = u64::from(lane >> (23 - fraction_bits)) & low_mask(fraction_bits);
    let magnitude = format.infinity().filter(|_| payload != 0).map_or(nan, |top| top | payload);
    (sign | magnitude) as u32
}

/// The same as `decode` after `encode`, in a form that vectorises.
#[inline(always)]
pub(super) fn round_to_bf16(lane: u32) -> u32 {
    let rounded = lane.wrapping_add(0x7fff + ((lane >> 16) & 1));
    (if f32::from_bits(lane).is_nan() { lane | QUIET } else { rounded }) & 0xffff_0000
}

pub(super) fn reduce_precision(exponent_bits: u32, fraction_bits: u32, mut lane: u32) -> u32 {
    if f32::from_bits(lane).is_nan() {
        return lane;
    }
    if let Some(dropped @ 1..) = 23u32.checked_sub(fraction_bits) {
        let below_half = (1 << (dropped - 1)) - 1;
        lane = (lane + below_half + ((lane >> dropped) & 1)) >> dropped << dropped;
    }
    if exponent_bits >= 8 {
        return lane;
    }
    let (bias, exponent) = ((1 << (exponent_bits - 1)) - 1, ((lane & INFINITY) >> 23) as i32 - 127);
    match exponent {
        _ if exponent > bias => (lane & SIGN) | INFINITY,
        _ if exponent <= -bias => lane & SIGN,
        _ => lane,
    }
}

/// With no format, to a whole number.
pub(super) fn round_stochastically(format: Option<Float>, lane: u32, random: u32) -> u32 {
    let value = f64::from(f32::from_bits(lane));
    let round = |rounding: Rounding| match format {
        Some(format) => format.decode(format.round(value, rounding, Overflow::Ieee)),
        None => rounding.to_integral(value),
    };
    let near = round(Rounding::TowardZero);
    let far = round(if value < 0.0 { Rounding::Down } else { Rounding::Up });
    let goes_far = f64::from(random) / 2f64.powi(32) < (value - near) / (far - near);
    (if goes_far { far } else { near } as f32).to_bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_survives_a_trip_through_a_lane() {
        for format in [
            Float::F16,
            Float::Bf16,
            Float::E4m3,
            Float::E5m2,
            Float::E4m3B11Fnuz,
            Float::E8m0,
            Float::E2m1,
        ] {
            for encoding in 0..1 << format.bits() {
                assert_eq!(encode(format, decode(format, encoding)), encoding, "{format:?}");
            }
        }
    }

    #[test]
    fn the_fast_bf16_rounding_equals_the_general_one() {
        for high in 0..1u32 << 16 {
            for lane in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low) {
                if f32::from_bits(lane).is_nan() {
                    assert!(f32::from_bits(round_to_bf16(lane)).is_nan());
                } else {
                    assert_eq!(round_to_bf16(lane), decode(Float::Bf16, encode(Float::Bf16, lane)));
                }
            }
        }
    }
}
