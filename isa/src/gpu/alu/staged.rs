//! The special function unit for a whole warp.
//!
//! A loop that looks up a table is not vectorised. So each formula runs twice, in loops that are:
//! first to learn what each lane will look up, and then with the answers. The compiler drops the
//! half that is not needed each time.

use super::routine::exponential;
use super::unit::{encode, interpolate, square};
use super::{AluOp, Function, Routine};
use crate::gpu::LANES;
use crate::number::Float;

type Lanes<T> = [T; LANES];

/// `$result` for each lane.
macro_rules! lanes {
    (|$lane:ident| $result:expr) => {{
        let mut results = [Default::default(); LANES];
        for $lane in 0..LANES {
            results[$lane] = $result;
        }
        results
    }};
}

/// `$formula(x, ask)` for each lane of `$x`, where `$answers` answers what all have asked.
macro_rules! staged {
    ($($formula:ident).+, $x:expr, |$asked:ident| $answers:expr) => {{
        let x = $x;
        let $asked = lanes!(|lane| {
            let mut asked = Default::default();
            $($formula).+(x[lane], |question| {
                asked = question;
                0.0
            });
            asked
        });
        let answers = $answers;
        lanes!(|lane| $($formula).+(x[lane], |_| answers[lane]))
    }};
}

impl AluOp {
    /// [`AluOp::eval`] of each lane, if the operation is built on the unit and has a staged form.
    #[inline(always)]
    pub fn eval_special(self, a: &Lanes<u32>) -> Option<Lanes<u32>> {
        use exponential::{erf, exp, tanh};
        let format = if let AluOp::Approximate { format, .. } = self { format } else { Float::F32 };
        let x = match format {
            Float::F32 => lanes!(|lane| f32::from_bits(a[lane])),
            Float::F16 => lanes!(|lane| Float::F16.decode(a[lane].into()) as f32),
            Float::Bf16 => lanes!(|lane| Float::Bf16.decode(a[lane].into()) as f32),
            _ => return None,
        };
        let y = match self {
            AluOp::Approximate { function, flushes, .. } => match function {
                Function::Exp2 => approximate(Function::Exp2, flushes, &x),
                Function::Log2 => approximate(Function::Log2, flushes, &x),
                Function::Reciprocal => approximate(Function::Reciprocal, flushes, &x),
                Function::ReciprocalRoot => approximate(Function::ReciprocalRoot, flushes, &x),
                Function::Root => approximate(Function::Root, flushes, &x),
                Function::Sin => unit(Function::Sin, &x),
                Function::Cos => unit(Function::Cos, &x),
                Function::Tanh => unit(Function::Tanh, &x),
            },
            AluOp::Routine(Routine::Exp) => staged!(exp, &x, |x| unit(Function::Exp2, &x)),
            AluOp::Routine(Routine::Erf) => staged!(erf, &x, |x| unit(Function::Exp2, &x)),
            AluOp::Routine(Routine::Tanh) => staged!(tanh, &x, |x| {
                let growth = unit(Function::Exp2, &x);
                unit(Function::Reciprocal, &lanes!(|lane| growth[lane] + 1.0))
            }),
            _ => return None,
        };
        Some(match format {
            Float::F16 => lanes!(|lane| encode(Float::F16, y[lane]) as u32),
            Float::Bf16 => lanes!(|lane| encode(Float::Bf16, y[lane]) as u32),
            _ => lanes!(|lane| encode(Float::F32, y[lane]) as u32),
        })
    }
}

#[inline(always)]
fn approximate(function: Function, flushes: bool, x: &Lanes<f32>) -> Lanes<f32> {
    if flushes { unit(function, x) } else { staged!(function.scaled, x, |x| unit(function, &x)) }
}

#[inline(always)]
fn unit(function: Function, x: &Lanes<f32>) -> Lanes<f32> {
    staged!(function.around, x, |positions| {
        let squares: Lanes<u16> = lanes!(|lane| square(positions[lane]));
        let sums: Lanes<f64> =
            lanes!(|lane| interpolate(function.table(), positions[lane], squares[lane]));
        sums
    })
}
