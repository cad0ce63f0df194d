//! The routines that the device compiler links in for `exp`, `tanh` and the like.
//!
//! Each takes the steps of CUDA 13.0's, with its coefficients, and so makes its rounding errors.
//! No step fuses with the code around it, which lets a whole routine be one operation.

mod angle;
pub(super) mod exponential;
mod logarithm;

use super::Function;
use crate::number::Float;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    Exp,
    ExpMinusOne,
    Tanh,
    Erf,
    Log,
    Log2,
    Log10,
    LogOnePlus,
    Power,
    Sin,
    Cos,
    Tan,
    Atan2,
    /// `sqrt.approx`, but not hidden from the compiler as it is in inline assembly.
    Root,
}

impl Routine {
    #[inline(always)]
    pub(super) fn eval(self, a: u64, b: u64) -> u64 {
        let (x, y) = (float(a as u32), float(b as u32));
        let exp2 = |x| Function::Exp2.flushing(x);
        let result = match self {
            Routine::Exp => exponential::exp(x, exp2),
            Routine::ExpMinusOne => exponential::exp_minus_one(x),
            Routine::Tanh => exponential::tanh(x, |x| Function::Reciprocal.flushing(exp2(x) + 1.0)),
            Routine::Erf => exponential::erf(x, exp2),
            Routine::Log => logarithm::log(x),
            Routine::Log2 => logarithm::log2(x),
            Routine::Log10 => logarithm::log(x) * std::f32::consts::LOG10_E,
            Routine::LogOnePlus => logarithm::log_one_plus(x),
            Routine::Power => logarithm::power(x, y),
            Routine::Sin => angle::sine(x, 0),
            Routine::Cos => angle::sine(x, 1),
            Routine::Tan => angle::tangent(x),
            Routine::Root => Function::Root.with_subnormals(x),
            Routine::Atan2 => angle::atan2(x, y),
        };
        Float::F32.encode(result.into())
    }
}

#[inline(always)]
const fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

/// Horner's rule in fused steps, from the highest power's coefficient down.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [u32; N]) -> f32 {
    let mut sum = float(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, float(coefficient));
    }
    sum
}
