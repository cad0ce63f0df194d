//! What `cp.reduce.async.bulk` and its tensor form make of two elements (9.7.9.25.4.2, 9.7.9.25.5.3).

use serde::{Deserialize, Serialize};

use super::TmaType;
use crate::gpu::alu::{AluOp, FloatOp, IntOp};
use crate::number::Float;

/// The `.redOp` of a copy. The type of its elements gives the sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    Add,
    Min,
    Max,
    Inc,
    Dec,
    And,
    Or,
    Xor,
}

/// A reduction on one type of element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reducer {
    op: AluOp,
    dtype: TmaType,
}

impl Reduction {
    /// Under PTX's names.
    #[doc(hidden)]
    pub const NAMED: [(&str, Reduction); 8] = [
        ("add", Reduction::Add),
        ("min", Reduction::Min),
        ("max", Reduction::Max),
        ("inc", Reduction::Inc),
        ("dec", Reduction::Dec),
        ("and", Reduction::And),
        ("or", Reduction::Or),
        ("xor", Reduction::Xor),
    ];

    /// `None` if the manual has no such pair.
    #[doc(hidden)]
    pub fn on(self, dtype: TmaType) -> Option<Reducer> {
        use {Reduction::*, TmaType::*};
        let integer = |op| AluOp::Int(op, dtype.bits() as u8);
        let half = |op| AluOp::Float(op, if dtype == F16 { Float::F16 } else { Float::Bf16 });
        let op = match (self, dtype) {
            (Add, U32 | S32 | U64) => integer(IntOp::Add),
            (Add, F32 | F32Ftz) => AluOp::Float(FloatOp::Add, Float::F32),
            (Add, F64) => AluOp::Float(FloatOp::Add, Float::F64),
            (Add, F16 | Bf16) => half(FloatOp::Add),
            (Min, U32 | U64) => integer(IntOp::MinUnsigned),
            (Min, S32 | S64) => integer(IntOp::MinSigned),
            (Min, F16 | Bf16) => half(FloatOp::Min { keeps_nan: false }),
            (Max, U32 | U64) => integer(IntOp::MaxUnsigned),
            (Max, S32 | S64) => integer(IntOp::MaxSigned),
            (Max, F16 | Bf16) => half(FloatOp::Max { keeps_nan: false }),
            (Inc, U32) => integer(IntOp::Increment),
            (Dec, U32) => integer(IntOp::Decrement),
            (And, U32 | S32 | U64 | S64) => integer(IntOp::And),
            (Or, U32 | S32 | U64 | S64) => integer(IntOp::Or),
            (Xor, U32 | S32 | U64 | S64) => integer(IntOp::Xor),
            _ => return None,
        };
        Some(Reducer { op, dtype })
    }
}

impl Reducer {
    /// Combines each element of `new` into that of `old`.
    pub fn apply(self, old: &mut [u8], new: &[u8]) {
        let width = self.dtype.bits() as usize / 8;
        let flush = |bits: u64| match self.dtype {
            TmaType::F32Ftz if f32::from_bits(bits as u32).is_subnormal() => bits & (1 << 31),
            _ => bits,
        };
        let read = |bytes: &[u8]| flush(bytes.iter().rfold(0, |all, &b| (all << 8) | u64::from(b)));
        for (old, new) in old.chunks_exact_mut(width).zip(new.chunks_exact(width)) {
            let result = flush(self.op.eval(read(old), read(new), 0));
            old.copy_from_slice(&result.to_le_bytes()[..width]);
        }
    }
}
