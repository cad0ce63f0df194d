//! What one lane computes. The same formulas serve constant folding and execution.

mod convert;
mod directed;
mod float;
mod integer;
mod routine;
mod staged;
mod unit;

pub use convert::{Conversion, Number};
pub use float::{FloatOp, Relations};
pub use integer::{Comparison, IntOp};
pub use routine::Routine;
pub use unit::Function;

use crate::number::{Float, Overflow, Rounding, low_mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AluOp {
    Move,
    /// `b` if the predicate `a` holds, else `c`.
    Select,
    /// `bits` bits of `a`, from bit `offset` up.
    Extract {
        offset: u8,
        bits: u8,
    },
    /// `b` above the `low_bits` bits of `a`.
    Concat {
        low_bits: u8,
    },
    /// On integers of this many bits.
    Int(IntOp, u8),
    Compare(Comparison, u8),
    Float(FloatOp, Float),
    /// With a rounding of its own. If it `flushes`, which f64 never does, a subnormal result becomes zero.
    Rounded {
        op: FloatOp,
        format: Float,
        rounding: Rounding,
        flushes: bool,
    },
    /// An `.approx` instruction.
    Approximate {
        function: Function,
        format: Float,
        flushes: bool,
    },
    /// On f32.
    Routine(Routine),
    FloatCompare(Relations, Float),
    Convert(Conversion),
    /// Rounds an f32 to 10 fraction bits.
    ToTf32(Rounding, Overflow),
    /// `cvt.rs`: narrows the f32 `a`, with the 16 random bits `b`.
    Stochastic(Float, Overflow),
}

impl AluOp {
    /// Whether a predicate among its sources can make another source count for nothing.
    #[inline(always)]
    pub fn chooses(self) -> bool {
        matches!(self, AluOp::Select | AluOp::Int(IntOp::And | IntOp::Or, 1))
    }

    /// Operands and result are zero-extended from their widths.
    #[inline(always)]
    pub fn eval(self, a: u64, b: u64, c: u64) -> u64 {
        match self {
            AluOp::Move => a,
            AluOp::Select => {
                if a != 0 {
                    b
                } else {
                    c
                }
            }
            AluOp::Extract { offset, bits } => (a >> offset) & low_mask(bits.into()),
            AluOp::Concat { low_bits } => a | (b << low_bits),
            AluOp::Int(op, bits) => op.eval(bits.into(), a, b, c) & low_mask(bits.into()),
            AluOp::Compare(comparison, bits) => comparison.holds(bits.into(), a, b).into(),
            AluOp::Float(op, format) => op.eval(format, a, b, c),
            AluOp::Rounded { op, format, rounding, flushes } => {
                op.eval_rounded(format, rounding, flushes, [a, b, c])
            }
            AluOp::Approximate { function, format, flushes } => function.eval(format, flushes, a),
            AluOp::Routine(routine) => routine.eval(a, b),
            AluOp::FloatCompare(relations, format) => {
                relations.hold(format.decode(a), format.decode(b)).into()
            }
            AluOp::Convert(conversion) => conversion.eval(a),
            AluOp::ToTf32(rounding, overflow) => convert::to_tf32(a, rounding, overflow),
            AluOp::Stochastic(format, overflow) => convert::stochastic(a, b, format, overflow),
        }
    }
}
