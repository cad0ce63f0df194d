//! The special function unit for a whole warp.
//!
//! A loop that looks up a table is not vectorised. So each formula runs twice, in loops that are:
//! first to learn what each lane will look up, and then with the answers. The compiler drops the
//! half that is not needed each time.

use super::routine::exponential;
use super::unit::{Sum, encode, interpolate, square};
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

/// What `$formula(x, ask)` asks in each lane of `$x`.
macro_rules! asked {
    ($($formula:ident).+, $x:expr) => {
        lanes!(|lane| {
            let mut asked = Default::default();
            $($formula).+($x[lane], |question| {
                asked = question;
                Default::default()
            });
            asked
        })
    };
}

/// What it gives, where `$answers` answers all that the lanes have `$asked`.
macro_rules! staged {
    ($($formula:ident).+, $x:expr, |$asked:ident| $answers:expr) => {{
        let $asked = asked!($($formula).+, $x);
        let answers = $answers;
        lanes!(|lane| $($formula).+($x[lane], |_| answers[lane]))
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
            AluOp::Routine(Routine::Exp) => staged!(exp, x, |asked| unit(Function::Exp2, &asked)),
            AluOp::Routine(Routine::Erf) => staged!(erf, x, |asked| unit(Function::Exp2, &asked)),
            AluOp::Routine(Routine::Tanh) => staged!(tanh, x, |asked| {
                let growth = unit(Function::Exp2, &asked);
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
    if flushes {
        unit(function, x)
    } else {
        staged!(function.scaled, x, |asked| unit(function, &asked))
    }
}

#[inline(always)]
fn unit(function: Function, x: &Lanes<f32>) -> Lanes<f32> {
    let positions: Lanes<u32> = asked!(function.around, x);
    let squares: Lanes<u16> = lanes!(|lane| square(positions[lane]));
    let sums: Lanes<f64> =
        lanes!(|lane| interpolate(function.table(), positions[lane], squares[lane]));
    let cuts: Lanes<f32> = lanes!(|lane| Sum::of(sums[lane]).cut);
    lanes!(|lane| function.around(x[lane], |_| Sum { exact: sums[lane], cut: cuts[lane] }))
}
