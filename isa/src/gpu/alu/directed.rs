//! f64 with `.rz`, `.rm` or `.rp`, which has no wider format to be rounded from.
//!
//! The result is the nearest one or a neighbour of that, and the sign of its error says which.

use std::cmp::{Ordering, Reverse};

use super::FloatOp;
use crate::number::{Float, Rounding, low_mask};

pub(super) fn eval(op: FloatOp, rounding: Rounding, [a, b, c]: [f64; 3]) -> f64 {
    let (op, b) = if op == FloatOp::Sub { (FloatOp::Add, -b) } else { (op, b) };
    let nearest = match (op, rounding) {
        // Terms that cancel give -0 when rounding down.
        (FloatOp::Add, Rounding::Down) => -(-a - b),
        (FloatOp::Fma, Rounding::Down) => -(-a).mul_add(b, -c),
        _ => op.in_f64(Float::F64, a, b, c),
    };
    let goes_down = match rounding {
        Rounding::NearestEven | Rounding::NearestAway => return nearest,
        Rounding::TowardZero => nearest.is_sign_positive(),
        directed => directed == Rounding::Down,
    };
    match exact_against(nearest, op, [a, b, c]) {
        Ordering::Less if goes_down => nearest.next_down(),
        Ordering::Greater if !goes_down => nearest.next_up(),
        _ => nearest,
    }
}

/// How the exact result compares with the `nearest`.
fn exact_against(nearest: f64, op: FloatOp, [a, b, c]: [f64; 3]) -> Ordering {
    let used: &[f64] = match op {
        FloatOp::Add | FloatOp::Mul => &[a, b],
        FloatOp::Div if b != 0.0 => &[a, b],
        FloatOp::Fma => &[a, b, c],
        FloatOp::Sqrt => &[a],
        _ => return Ordering::Equal,
    };
    match op {
        _ if nearest.is_nan() || !used.iter().all(|it| it.is_finite()) => Ordering::Equal,
        _ if nearest.is_infinite() => 0f64.total_cmp(&nearest),
        FloatOp::Add => {
            let (larger, smaller) = if a.abs() >= b.abs() { (a, b) } else { (b, a) };
            smaller.partial_cmp(&(nearest - larger)).unwrap_or(Ordering::Equal)
        }
        FloatOp::Mul => exact_sign([a, b], -nearest, 0.0),
        FloatOp::Fma => exact_sign([a, b], -nearest, c),
        FloatOp::Div => exact_sign([-nearest, b.abs()], a * b.signum(), 0.0),
        _ => exact_sign([-nearest, nearest], a, 0.0),
    }
}

/// `digits * 2^exponent`
#[derive(Clone, Copy)]
struct Term {
    digits: i128,
    exponent: i32,
}

impl Term {
    fn of(finite: f64) -> Term {
        let field = (finite.abs().to_bits() >> 52) as i32;
        let size = i128::from(finite.to_bits() & low_mask(52) | u64::from(field != 0) << 52);
        Term { digits: if finite < 0.0 { -size } else { size }, exponent: field.max(1) - 1075 }
    }

    /// The exponent of the leading bit, which a zero lacks.
    fn top(self) -> Option<i32> {
        Some(self.exponent + self.digits.unsigned_abs().checked_ilog2()? as i32)
    }
}

/// That of the product of `factors`, plus `c` and `d`.
fn exact_sign(factors: [f64; 2], c: f64, d: f64) -> Ordering {
    let [a, b] = factors.map(Term::of);
    let product = Term { digits: a.digits * b.digits, exponent: a.exponent + b.exponent };
    let mut terms = [product, Term::of(c), Term::of(d)];
    loop {
        terms.sort_unstable_by_key(|term| Reverse(term.top()));
        let [first, second, third] = terms;
        // Either the largest term outweighs the others, or the next is so near that their sum fits.
        if first.top().zip(second.top()).is_none_or(|(first, second)| first > second + 1) {
            return first.digits.cmp(&0);
        }
        let exponent = first.exponent.min(second.exponent);
        let aligned = |term: Term| term.digits << (term.exponent - exponent);
        terms = [Term { digits: aligned(first) + aligned(second), exponent }, third, Term::of(0.0)];
    }
}
