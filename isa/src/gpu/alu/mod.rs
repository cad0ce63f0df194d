//! What one lane computes. The same formulas serve constant folding and execution.

mod convert;
mod float;
mod integer;

pub use convert::{Conversion, Number};
pub use float::{FloatOp, Relations};
pub use integer::{Comparison, IntOp};

use crate::number::{Float, low_mask};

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
    FloatCompare(Relations, Float),
    Convert(Conversion),
}

impl AluOp {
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
            AluOp::FloatCompare(relations, format) => {
                relations.hold(format.decode(a), format.decode(b)).into()
            }
            AluOp::Convert(conversion) => conversion.eval(a),
        }
    }
}
