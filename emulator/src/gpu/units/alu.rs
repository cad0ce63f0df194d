//! Runs the ALU's formulas over a warp.

use multiversion::multiversion;
use tilesim_isa::gpu::alu::{
    AluOp, Comparison, Conversion, FloatOp, Function, IntOp, Number, Routine,
};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::number::Float;

use crate::gpu::machine::{Lanes, Registers, WriteMask};

/// Applies `$op` to every lane. Each listed operation gets a loop of its own, in which it is a
/// constant, so that the compiler can vectorise its formula. Any other goes lane by lane.
macro_rules! each_lane {
    ($op:ident, $a:ident, $b:ident, $c:ident, [$(($($hot:tt)*)),* $(,)?]) => {{
        let mut result = [0; LANES];
        match $op {
            $($($hot)* => for lane in 0..LANES {
                result[lane] = ($($hot)*).eval($a[lane].into(), $b[lane].into(), $c[lane].into()) as _;
            })*
            _ => for lane in 0..LANES {
                result[lane] = eval_once($op, $a[lane].into(), $b[lane].into(), $c[lane].into()) as _;
            },
        }
        result
    }};
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma", "x86_64+avx2+fma"))]
pub fn execute(op: AluOp, dst: Reg, src: [Reg; 3], registers: &mut Registers, mask: WriteMask) {
    let [a, b, c] = src;
    if (registers.is_uniform(a) & registers.is_uniform(b) & registers.is_uniform(c))
        || mask.lanes.is_power_of_two()
    {
        let lane = mask.lanes.trailing_zeros() as usize;
        let value =
            eval_once(op, registers.get(a, lane), registers.get(b, lane), registers.get(c, lane));
        registers.fill(dst, mask, value);
    } else if !(dst.is_wide() | a.is_wide() | b.is_wide() | c.is_wide()) {
        let result = narrow(op, registers.words(a), registers.words(b), registers.words(c));
        registers.set_words(dst, mask, &result);
        // This is how a warp's or a warpgroup's number comes from the thread's.
        if matches!(op, AluOp::Int(IntOp::ShiftRightUnsigned, _)) {
            registers.notice_uniform(dst);
        }
    } else {
        let result = wide(op, &registers.wide(a), &registers.wide(b), &registers.wide(c));
        registers.set_wide(dst, mask, &result);
    }
}

#[inline(never)]
fn eval_once(op: AluOp, a: u64, b: u64, c: u64) -> u64 {
    op.eval(a, b, c)
}

const fn conversion(from: Float, to: Float) -> AluOp {
    AluOp::Convert(Conversion::nearest(Number::Float(from), Number::Float(to)))
}

const fn approximate(function: Function, flushes: bool) -> AluOp {
    AluOp::Approximate { function, format: Float::F32, flushes }
}

const EXP2: AluOp = approximate(Function::Exp2, false);
const FLUSHING_EXP2: AluOp = approximate(Function::Exp2, true);
const RECIPROCAL: AluOp = approximate(Function::Reciprocal, true);
const TO_F16: AluOp = conversion(Float::F32, Float::F16);
const TO_BF16: AluOp = conversion(Float::F32, Float::Bf16);
const FROM_F16: AluOp = conversion(Float::F16, Float::F32);
const FROM_BF16: AluOp = conversion(Float::Bf16, Float::F32);

#[inline(always)]
fn narrow(op: AluOp, a: &Lanes, b: &Lanes, c: &Lanes) -> Lanes {
    use AluOp::{Compare, Concat, Extract, Int, Move, Select};
    each_lane!(
        op,
        a,
        b,
        c,
        [
            (Move),
            (Select),
            (Extract { offset, bits }),
            (Concat { low_bits }),
            (Int(IntOp::Add, 32)),
            (Int(IntOp::Sub, 32)),
            (Int(IntOp::Mul, 32)),
            (Int(IntOp::And, bits)),
            (Int(IntOp::Or, bits)),
            (Int(IntOp::Xor, bits)),
            (Int(IntOp::ShiftLeft, 32)),
            (Int(IntOp::ShiftRightUnsigned, 32)),
            (Int(IntOp::Lop3(table), 32)),
            (Int(IntOp::Permute, 32)),
            (Compare(Comparison::Equal, bits)),
            (Compare(Comparison::NotEqual, bits)),
            (Compare(Comparison::LessUnsigned, bits)),
            (Compare(Comparison::LessSigned, 32)),
            (AluOp::Float(FloatOp::Add, Float::F32)),
            (AluOp::Float(FloatOp::Sub, Float::F32)),
            (AluOp::Float(FloatOp::Mul, Float::F32)),
            (AluOp::Float(FloatOp::Fma, Float::F32)),
            (AluOp::Float(FloatOp::Max { keeps_nan: true }, Float::F32)),
            (AluOp::Float(FloatOp::Add, Float::Bf16)),
            (AluOp::Float(FloatOp::Sub, Float::Bf16)),
            (AluOp::Float(FloatOp::Mul, Float::Bf16)),
            (AluOp::Float(FloatOp::Add, Float::F16)),
            (AluOp::Float(FloatOp::Mul, Float::F16)),
            (AluOp::FloatCompare(relations, Float::F32)),
            (AluOp::Routine(Routine::Exp)),
            (EXP2),
            (FLUSHING_EXP2),
            (RECIPROCAL),
            (TO_F16),
            (TO_BF16),
            (FROM_F16),
            (FROM_BF16),
        ]
    )
}

#[inline(always)]
fn wide(op: AluOp, a: &Lanes<u64>, b: &Lanes<u64>, c: &Lanes<u64>) -> Lanes<u64> {
    use AluOp::{Extract, Int, Move};
    each_lane!(
        op,
        a,
        b,
        c,
        [
            (Move),
            (Extract { offset, bits }),
            (Int(IntOp::SignExtend(32), 64)),
            (Int(IntOp::Add, 64)),
            (Int(IntOp::Mul, 64)),
            (Int(IntOp::And, 64)),
            (Int(IntOp::ShiftRightUnsigned, 64)),
        ]
    )
}
