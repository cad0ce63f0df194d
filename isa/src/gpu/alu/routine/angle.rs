//! The circular functions.

use std::f32::consts::{FRAC_2_PI, FRAC_PI_4, PI};

use super::{float, polynomial};
use crate::gpu::alu::Function;

/// `x` as a number of quarter turns and an angle of at most an eighth of a turn.
fn reduce(x: f32) -> (i32, f32) {
    const QUARTER_TURN_PARTS: [u32; 3] = [0x3fc9_0fda, 0x33a2_2168, 0x27c2_34c5];
    if !x.is_finite() {
        return (0, f32::NAN);
    }
    if x.abs() >= 105_615.0 {
        let (quarters, angle) = reduce_large(x.abs());
        return if x < 0.0 { (-quarters, -angle) } else { (quarters, angle) };
    }
    let quarters = (x * FRAC_2_PI).round_ties_even() as i32;
    let take = |rest, part: &u32| (quarters as f32).mul_add(-float(*part), rest);
    (quarters, QUARTER_TURN_PARTS.iter().fold(x, take))
}

/// Payne and Hanek's method: of the product with 2/π, only the bits around the point matter.
fn reduce_large(x: f32) -> (i32, f32) {
    /// The first 192 bits of 2/π.
    const HIGH: u128 = 0xa2f9_836e_4e44_1529_fc27_57d1;
    const LOW: u128 = 0xf534_ddc0_db62_9599_3c43_9041;
    let significand = u128::from((x.to_bits() << 8) | (1 << 31));
    let (low, high) = (LOW * significand, HIGH * significand);
    // Two bits before the point, and 62 after it.
    let first = 288 - (x.to_bits() >> 23);
    let window = match first.checked_sub(96) {
        Some(above) => (high + (low >> 96)) >> above,
        None => (high << (96 - first)).wrapping_add(low >> first),
    } as u64;
    let fraction = (window << 2) as i64;
    let is_past_half = fraction < 0;
    let size = if is_past_half { !fraction } else { fraction };
    let angle = (size as f64 * (std::f64::consts::FRAC_PI_2 / 2f64.powi(64))) as f32;
    ((window >> 62) as i32 + i32::from(is_past_half), if is_past_half { -angle } else { angle })
}

/// The sine of `x` plus some quarters of a turn.
pub(super) fn sine(x: f32, ahead: i32) -> f32 {
    const SINE: [u32; 3] = [0xb94d_4153, 0x3c08_85e4, 0xbe2a_aaa8];
    const COSINE: [u32; 5] = [0x37cb_ac00, 0xbab6_07ed, 0x3d2a_aabb, 0xbeff_ffff, 0x3f80_0000];
    let (quarters, angle) = reduce(x);
    let (quarters, square) = (quarters + ahead, angle * angle);
    let value = match quarters & 1 {
        0 => polynomial(square, SINE).mul_add(square.mul_add(angle, 0.0), angle),
        _ => polynomial(square, COSINE),
    };
    if quarters & 2 == 0 { value } else { 0.0 - value }
}

pub(super) fn tangent(x: f32) -> f32 {
    const SERIES: [u32; 6] =
        [0x3c19_0000, 0x3b56_0000, 0x3cc7_0000, 0x3d5b_0000, 0x3e08_9438, 0x3eaa_aa88];
    /// At this angle the series would cost the reciprocal too much accuracy.
    const EXCEPTION: f32 = float(0x3a00_b43c);
    let (quarters, angle) = reduce(x);
    let value = match angle.abs() {
        EXCEPTION => angle,
        _ => polynomial(angle * angle, SERIES).mul_add(angle * angle * angle, angle),
    };
    if quarters & 1 == 0 { value } else { Function::Reciprocal.flushing(-value) }
}

pub(super) fn atan2(y: f32, x: f32) -> f32 {
    #[rustfmt::skip]
    const SERIES: [u32; 8] = [
        0x3b33_710b, 0xbc80_7748, 0x3d2c_dab2, 0xbd99_2d10, 0x3dd9_ea6c, 0xbe11_7cb1, 0x3e4c_bce0,
        0xbeaa_aa7d,
    ];
    /// Their product is π/2 to twice the precision of a float.
    const FACTORS: [f32; 2] = [float(0x3f6e_e581), float(0x3fd7_74eb)];
    let (smaller, larger) = (x.abs().min(y.abs()), x.abs().max(y.abs()));
    let ratio = smaller / larger;
    let slope = (ratio * ratio * polynomial(ratio * ratio, SERIES)).mul_add(ratio, ratio);
    let after = |quarters: f32, angle| (quarters * FACTORS[0]).mul_add(FACTORS[1], angle);
    let angle = match (x.is_sign_negative(), y.abs() > x.abs()) {
        _ if x.is_nan() || y.is_nan() => f32::NAN,
        (false, _) if larger == 0.0 => 0.0,
        (true, _) if larger == 0.0 => PI,
        (false, _) if smaller == larger => FRAC_PI_4,
        (true, _) if smaller == larger => float(0x4016_cbe4),
        (false, false) => slope,
        (false, true) => after(1.0, -slope),
        (true, true) => after(1.0, slope),
        (true, false) => after(2.0, -slope),
    };
    angle.copysign(y)
}
