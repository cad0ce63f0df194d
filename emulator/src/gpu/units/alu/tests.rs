//! Holds every vector path to the operation's formula.

use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::{RngAlgorithm, TestRng};
use tilesim_isa::gpu::alu::{
    AluOp, Comparison, Conversion, FloatOp, Function, IntOp, Number, Relations, Routine,
};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::number::{Float, Overflow, Rounding, low_mask};

use super::action;
use crate::gpu::machine::{Registers, WriteMask, members};

const ROUNDS: usize = 24;
const FORMATS: [Float; 4] = [Float::F64, Float::F32, Float::F16, Float::Bf16];
const ROUNDINGS: [Rounding; 5] = [
    Rounding::NearestEven,
    Rounding::NearestAway,
    Rounding::TowardZero,
    Rounding::Down,
    Rounding::Up,
];

/// An operation, the bits of its operands, and those of its result.
type Case = (AluOp, u32, u32);

fn integer_cases(bits: u8) -> Vec<Case> {
    use Comparison::*;
    use IntOp::*;
    #[rustfmt::skip]
    let ops = [
        Add, Sub, Mul, MulHighSigned, MulHighUnsigned, DivSigned, DivUnsigned, RemSigned, RemUnsigned,
        MinSigned, MinUnsigned, MaxSigned, MaxUnsigned, Abs, And, Or, Xor, ShiftLeft, ShiftRightSigned,
        ShiftRightUnsigned, SignExtend(bits.div_ceil(2)), SignExtend(1), PopCount, Lop3(0xe8), Permute,
        CarrylessMul, CarrylessMulHigh,
    ];
    let comparisons = [Equal, NotEqual, LessSigned, LessUnsigned, AtMostSigned, AtMostUnsigned];
    let width = u32::from(bits);
    let mut cases = vec![(AluOp::Move, width, width), (AluOp::Select, width, width)];
    cases.extend(ops.map(|op| (AluOp::Int(op, bits), width, width)));
    cases.extend(comparisons.map(|it| (AluOp::Compare(it, bits), width, 1)));
    for part in [0, 1, 7, 16, 31, 32, 33].into_iter().filter(|&part| part < bits) {
        for kept in [1, bits.div_ceil(2), bits - part] {
            cases.push((AluOp::Extract { offset: part, bits: kept }, width, kept.into()));
        }
        cases.push((AluOp::Concat { low_bits: part }, width - u32::from(part), width));
    }
    cases
}

fn float_cases(format: Float) -> Vec<Case> {
    use FloatOp::*;
    let bits = format.bits();
    let mut ops = vec![Add, Sub, Mul, Div, Fma, Sqrt, Neg, Abs, Flush, Saturate];
    ops.extend([false, true].iter().flat_map(|&keeps_nan| [Min { keeps_nan }, Max { keeps_nan }]));
    ops.extend(ROUNDINGS.map(ToIntegral));
    let mut cases = Vec::from_iter(ops.iter().map(|&op| (AluOp::Float(op, format), bits, bits)));
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "neu", "leu", "num", "nan"] {
        cases.push((AluOp::FloatCompare(Relations::named(name).unwrap(), format), bits, 1));
    }
    if format == Float::F64 {
        let rounded = |op| AluOp::Rounded { op, format, rounding: Rounding::Up, flushes: false };
        cases.extend([Add, Sub, Mul, Div, Fma, Sqrt].map(|op| (rounded(op), bits, bits)));
    }
    let integers = [8, 16, 32, 64].map(|bits| [Number::Signed(bits), Number::Unsigned(bits)]);
    let floats = FORMATS.into_iter().chain([Float::E4m3, Float::E5m2]).map(Number::Float);
    for other in floats.chain(integers.concat()) {
        for (from, to) in [(other, Number::Float(format)), (Number::Float(format), other)] {
            for rounding in ROUNDINGS {
                cases.extend([Overflow::Ieee, Overflow::Saturate].map(|overflow| {
                    let op = AluOp::Convert(Conversion { from, to, rounding, overflow });
                    (op, from.bits(), to.bits())
                }));
            }
        }
    }
    cases
}

fn single_cases() -> Vec<Case> {
    use FloatOp::*;
    use Function::*;
    let routines = [Routine::Exp, Routine::Tanh, Routine::Erf, Routine::Log];
    let (format, mut ops) = (Float::F32, routines.map(AluOp::Routine).to_vec());
    for flushes in [false, true] {
        let functions = [Exp2, Log2, Reciprocal, ReciprocalRoot, Root, Sin, Cos, Tanh];
        ops.extend(functions.map(|function| AluOp::Approximate { function, format, flushes }));
        for rounding in ROUNDINGS {
            let rounded = |op| AluOp::Rounded { op, format, rounding, flushes };
            ops.extend([Add, Sub, Mul, Div, Fma, Sqrt, Neg, Abs].map(rounded));
        }
    }
    let mut cases = Vec::from_iter(ops.into_iter().map(|op| (op, 32, 32)));
    for to in [Float::F16, Float::Bf16, Float::E4m3] {
        cases.push((AluOp::Stochastic(to, Overflow::Saturate), 32, to.bits()));
    }
    for (format, flushes) in [(Float::F16, false), (Float::Bf16, false), (Float::Bf16, true)] {
        let case = |function| (AluOp::Approximate { function, format, flushes }, 16, 16);
        cases.extend([Exp2, Tanh].map(case));
    }
    cases
}

pub fn cases() -> Vec<Case> {
    let integers = [1, 8, 16, 32, 48, 64].into_iter().flat_map(integer_cases);
    integers.chain(FORMATS.into_iter().flat_map(float_cases)).chain(single_cases()).collect()
}

/// Most are near an edge: of a shift's range, a carry, a tie, or a format's exponents.
fn operand(rng: &mut TestRng, bits: u32) -> u64 {
    let format = match bits {
        64 => Float::F64,
        32 => Float::F32,
        _ => FORMATS[rng.random_range(2..4)],
    };
    let runs = (u64::MAX << rng.random_range(0..bits)) ^ (u64::MAX << rng.random_range(0..bits));
    let value = match rng.random_range(0..8) {
        0 => rng.random_range(0..70),
        1 => runs,
        2 => (rng.next_u64() << rng.random_range(0..bits)) ^ runs,
        3 => format.encode(rng.random_range(0.0..2.0) * 2f64.powi(rng.random_range(-26..18))),
        4 => {
            let edges = [0.0, 1.0, 126.0, 65520.0, f32::MIN_POSITIVE.into(), f64::INFINITY];
            format.encode(edges[rng.random_range(0..edges.len())])
        }
        5 => rng.next_u64() << rng.random_range(0..bits),
        _ => rng.next_u64(),
    };
    let nudge = [0, 0, 1, u64::MAX][rng.random_range(0..4)];
    (value.wrapping_add(nudge) ^ (rng.next_u64() << (bits - 1))) & low_mask(bits)
}

#[test]
fn every_lane_gets_what_the_formula_gives() {
    let rng = &mut TestRng::deterministic_rng(RngAlgorithm::XorShift);
    for (op, bits, result_bits) in cases() {
        for round in 0..ROUNDS {
            let mut registers = Registers::zeroed(8);
            // A value that fits may be in a narrow register, and the result may replace an operand.
            let src = [0, 2, 4].map(|slot| Reg::new(slot, bits > 32 && rng.random_ratio(3, 4)));
            let replaces = src[0].is_wide() == (result_bits > 32) && rng.random();
            let dst = Reg::new(if replaces { 0 } else { 6 }, result_bits > 32);
            let lanes = [u32::MAX, u32::MAX, rng.next_u32() | 1, 1 << 17][round % 4];
            let mask = WriteMask { lanes, is_whole: lanes == u32::MAX };
            for reg in src {
                (0..LANES).for_each(|lane| registers.set(reg, lane, operand(rng, bits)));
                if rng.random_ratio(1, 4) {
                    registers.fill(reg, mask, operand(rng, bits));
                }
            }
            let mut expected = registers.wide(dst);
            for lane in members(lanes) {
                let [a, b, c] = src.map(|reg| registers.get(reg, lane));
                expected[lane] = op.eval(a, b, c) & low_mask(if dst.is_wide() { 64 } else { 32 });
            }
            for level in crate::simd_levels() {
                let mut after = registers.clone();
                action(level, op, dst, src)(&mut after, mask);
                for (lane, value) in after.wide(dst).into_iter().enumerate() {
                    let operands = src.map(|reg| registers.get(reg, lane));
                    assert_eq!(value, expected[lane], "{op:?} of {operands:x?} on {level:?}");
                }
                let mut alike = members(after.alike(dst)).map(|lane| expected[lane]);
                assert!(alike.next().is_none_or(|first| alike.all(|it| it == first)), "{op:?}");
            }
        }
    }
}
