//! `exp`, and the functions that are built on a power of two.

use std::f32::consts::LOG2_E;

use super::{float, polynomial};
use crate::gpu::alu::Function;

#[inline(always)]
pub fn exp(x: f32, exp2: impl FnOnce(f32) -> f32) -> f32 {
    const LOG2_E_REST: f32 = float(0x32a5_7060);
    /// Adding 2^23 to a small whole number leaves it in the low bits.
    const SHIFTER: f32 = 8_388_608.0;
    // The exponents from -126 to 126, as a share of that range.
    let share = x.mul_add(float(0x3bbb_989d), 0.5).clamp(0.0, 1.0);
    let field = (f64::from(share) * 252.0).floor() as f32 + 1.0;
    let rest = x.mul_add(LOG2_E_REST, x.mul_add(LOG2_E, 127.0 - field));
    exp2(rest) * float((field + SHIFTER).to_bits() << 23)
}

pub(super) fn exp_minus_one(x: f32) -> f32 {
    const SERIES: [u32; 5] = [0x3ab5_ebe6, 0x3c09_5663, 0x3d2a_abe3, 0x3e2a_a9f6, 0x3eff_fffe];
    let whole = if x.abs() < 0.41 { 0.0 } else { (x * LOG2_E).round_ties_even() };
    let rest = whole.mul_add(float(0xb5bf_be8e), whole.mul_add(float(0xbf31_7200), x));
    let small = (rest * polynomial(rest, SERIES)).mul_add(rest, rest);
    let scaled = |exponent| {
        let scale = Function::Exp2.with_subnormals(exponent);
        small.mul_add(scale, scale - 1.0)
    };
    match whole {
        _ if x == 0.0 => x,
        ..-25.0 => -1.0,
        128.0 => 2.0 * scaled(127.0),
        129.0.. => f32::INFINITY,
        _ => scaled(whole),
    }
}

/// `logistic` gives `1 / (2^x + 1)`.
#[inline(always)]
pub fn tanh(x: f32, logistic: impl FnOnce(f32) -> f32) -> f32 {
    const SERIES: [u32; 5] = [0x3c80_f082, 0xbd56_3cae, 0x3e08_5941, 0xbeaa_a9ed, 0];
    const ROUNDS_TO_ONE: f32 = float(0x4110_2cb4);
    let far = logistic(x.abs() * (2.0 * LOG2_E)).mul_add(-2.0, 1.0);
    let near = polynomial(x * x, SERIES).mul_add(x, x);
    match x.abs() {
        ROUNDS_TO_ONE.. => 1f32.copysign(x),
        0.6.. => far.copysign(x),
        _ => near,
    }
}

#[inline(always)]
pub fn erf(x: f32, exp2: impl FnOnce(f32) -> f32) -> f32 {
    const NEAR: [u32; 7] =
        [0x38b1_e96a, 0xba57_4d20, 0x3baa_d5ea, 0xbcdc_1be7, 0x3de7_18af, 0xbec0_93ac, 0x3e03_75d3];
    const FAR: [u32; 7] =
        [0x38eb_4c3a, 0xbaae_005b, 0x3c09_919f, 0xbd24_d99a, 0x3e23_5519, 0x3f69_b4f9, 0x3f21_0a14];
    let size = x.abs();
    if size >= float(0x3f80_60fe) {
        let complement = exp2(polynomial(size, FAR).mul_add(-size, -size));
        (1.0 - complement).copysign(x)
    } else {
        polynomial(x * x, NEAR).mul_add(x, x)
    }
}
