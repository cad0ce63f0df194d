//! Floating-point arithmetic that rounds once (9.7.3, 9.7.4).

use super::directed;
use crate::number::{Float, Overflow, Rounding, power_of_two};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatOp {
    Add,
    Sub,
    Mul,
    Div,
    Fma,
    Sqrt,
    Neg,
    Abs,
    /// Orders -0 below +0, and prefers a number to a NaN unless `keeps_nan`.
    Min {
        keeps_nan: bool,
    },
    Max {
        keeps_nan: bool,
    },
    ToIntegral(Rounding),
    /// Makes a subnormal number a zero of its sign.
    Flush,
    /// `.sat`: clamps to between +0 and 1. A NaN gives +0.
    Saturate,
}

impl FloatOp {
    /// f64 has more than twice the precision of every other format, so that rounding its sums,
    /// products, quotients and roots a second time does no harm. A fused multiply-add needs care.
    #[inline(always)]
    pub(super) fn eval(self, format: Float, a: u64, b: u64, c: u64) -> u64 {
        let value = self.in_f64(format, format.decode(a), format.decode(b), format.decode(c));
        if format == Float::F64 && value.is_nan() {
            return self.wide_nan([a, b, c]);
        }
        format.encode(value)
    }

    /// `abs` passes a NaN on unchanged (9.7.3.9). The rest follows the machine code of `min` and `sqrt`.
    #[cold]
    fn wide_nan(self, operands: [u64; 3]) -> u64 {
        const QUIET: u64 = 1 << 51;
        let count = match self {
            FloatOp::Abs => return operands[0],
            FloatOp::Fma => 3,
            FloatOp::Sqrt | FloatOp::Neg | FloatOp::ToIntegral(_) | FloatOp::Flush => 1,
            _ => 2,
        };
        let given = operands[..count].iter().rfind(|&&bits| f64::from_bits(bits).is_nan());
        given.map_or(f64::NEG_INFINITY.to_bits(), |&bits| bits) | QUIET
    }

    pub(super) fn eval_rounded(
        self,
        format: Float,
        rounding: Rounding,
        flushes: bool,
        operands: [u64; 3],
    ) -> u64 {
        if format == Float::F64 {
            let value = directed::eval(self, rounding, operands.map(f64::from_bits));
            return if value.is_nan() { self.wide_nan(operands) } else { value.to_bits() };
        }
        let [a, b, c] = operands.map(|operand| format.decode(operand));
        // Terms that cancel give -0 when rounding down, and +0 otherwise.
        let sum = |a: f64, b: f64| match rounding {
            Rounding::Down => -sum_rounded_to_odd(-a, -b),
            _ => sum_rounded_to_odd(a, b),
        };
        let value = match self {
            FloatOp::Add => sum(a, b),
            FloatOp::Sub => sum(a, -b),
            FloatOp::Fma => sum(a * b, c),
            _ => self.in_f64(format, a, b, c),
        };
        let round = |value| format.round(value, rounding, Overflow::Ieee);
        // A result is tiny if it would be so with no lower limit on the exponent.
        let is_tiny = format.decode(round(2.0 * value)).abs() < 2.0 * smallest_normal(format);
        round(if flushes && is_tiny { 0f64.copysign(value) } else { value })
    }

    #[inline(always)]
    pub(super) fn in_f64(self, format: Float, a: f64, b: f64, c: f64) -> f64 {
        match self {
            FloatOp::Add => a + b,
            FloatOp::Sub => a - b,
            FloatOp::Mul => a * b,
            FloatOp::Div => a / b,
            FloatOp::Fma => match format {
                Float::F64 => a.mul_add(b, c),
                Float::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
                _ => sum_rounded_to_odd(a * b, c),
            },
            FloatOp::Sqrt => a.sqrt(),
            FloatOp::Neg => -a,
            FloatOp::Abs => a.abs(),
            FloatOp::Min { keeps_nan } => minimum(a, b, keeps_nan),
            FloatOp::Max { keeps_nan } => -minimum(-a, -b, keeps_nan),
            FloatOp::ToIntegral(rounding) => rounding.to_integral(a),
            FloatOp::Flush if a.abs() < smallest_normal(format) => 0f64.copysign(a),
            FloatOp::Flush => a,
            FloatOp::Saturate if a > 0.0 => a.min(1.0),
            FloatOp::Saturate => 0.0,
        }
    }
}

#[inline(always)]
fn smallest_normal(format: Float) -> f64 {
    power_of_two(1 - format.bias())
}

#[inline(always)]
fn minimum(a: f64, b: f64, keeps_nan: bool) -> f64 {
    let takes_a = if a.is_nan() || b.is_nan() {
        a.is_nan() == keeps_nan
    } else {
        a < b || (a == b && a.is_sign_negative())
    };
    if takes_a { a } else { b }
}

/// `a + b` with an odd last bit if it is inexact, so that it can be rounded again.
#[inline(always)]
fn sum_rounded_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    match error {
        _ if sum.to_bits() & 1 != 0 => sum,
        _ if error > 0.0 => sum.next_up(),
        _ if error < 0.0 => sum.next_down(),
        _ => sum,
    }
}

/// The outcomes of a comparison that make it true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Relations {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub unordered: bool,
}

impl Relations {
    pub const LESS: Relations =
        Relations { less: true, equal: false, greater: false, unordered: false };
    pub const GREATER: Relations = Relations { less: false, greater: true, ..Relations::LESS };

    /// From one of `setp`'s names, such as `lt`, `geu` or `nan`.
    pub fn named(name: &str) -> Option<Relations> {
        let (ordered, unordered) = match name.strip_suffix('u') {
            Some(ordered) => (ordered, true),
            None => (name, name == "nan"),
        };
        let (less, equal, greater) = match ordered {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" => (true, false, false),
            "le" => (true, true, false),
            "gt" => (false, false, true),
            "ge" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Relations { less, equal, greater, unordered })
    }

    #[inline(always)]
    pub(super) fn hold(self, a: f64, b: f64) -> bool {
        (self.less & (a < b))
            | (self.equal & (a == b))
            | (self.greater & (a > b))
            | (self.unordered & (a.is_nan() | b.is_nan()))
    }
}
