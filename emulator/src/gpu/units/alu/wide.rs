//! Operations with an operand or a result of 64 bits.

use fearless_simd::{f64x8, mask32x16, prelude::*, u32x16};
use tilesim_isa::gpu::alu::{AluOp, Comparison, FloatOp, IntOp};
use tilesim_isa::number::{Float, low_mask};

use super::Action;
use super::narrow::{self, high_product, predicate, sign, signed};
use super::vectors::{Operands, Wide, vectors};

const SIGNED: u32 = 1 << 31;

pub fn action<S: Simd>(it: Operands<S>) -> Option<Action> {
    Some(match it.op {
        AluOp::Move => vectors!(it.wide(|a| a)),
        AluOp::Select => vectors!(it.wide(|a, b, c| select((a.low | a.high).simd_eq(0), c, b))),
        AluOp::Extract { offset: 0, bits: 32 } => vectors!(it.wide(|a| extended(a.low))),
        AluOp::Extract { offset: 32, bits: 32 } => vectors!(it.wide(|a| extended(a.high))),
        AluOp::Extract { offset, bits } => vectors!(it.wide(|a| {
            let rest = shift_right(a, u32x16::splat(a.low.simd, offset.into()));
            let kept = low_mask(bits.into());
            Wide { low: rest.low & kept as u32, high: rest.high & (kept >> 32) as u32 }
        })),
        AluOp::Concat { low_bits: 32 } => {
            vectors!(it.wide(|a, b| Wide { high: a.high | b.low, ..a }))
        }
        AluOp::Concat { low_bits } => vectors!(it.wide(|a, b| {
            let above = shift_left(b, u32x16::splat(a.low.simd, low_bits.into()));
            Wide { low: a.low | above.low, high: a.high | above.high }
        })),
        AluOp::Int(op, 64) => integer(it, op)?,
        AluOp::Compare(comparison @ (Comparison::Equal | Comparison::NotEqual), 64) => {
            let negation = u32::from(comparison == Comparison::NotEqual);
            vectors!(it.wide(|a, b| extended(predicate(is_equal(a, b)) ^ negation)))
        }
        AluOp::Compare(comparison, 64) => {
            use Comparison::{AtMostSigned, LessSigned, LessUnsigned};
            let sign = if matches!(comparison, LessSigned | AtMostSigned) { SIGNED } else { 0 };
            if matches!(comparison, LessSigned | LessUnsigned) {
                vectors!(it.wide(|a, b| extended(predicate(is_less(a, b, sign)))))
            } else {
                vectors!(it.wide(|a, b| extended(predicate(!is_less(b, a, sign)))))
            }
        }
        AluOp::Float(op, Float::F64) => double(it, op)?,
        _ => return None,
    })
}

fn integer<S: Simd>(it: Operands<S>, op: IntOp) -> Option<Action> {
    let sign_bit = if matches!(op, IntOp::MinSigned | IntOp::MaxSigned) { SIGNED } else { 0 };
    Some(match op {
        IntOp::Add => vectors!(it.wide(|a, b| {
            let low = a.low + b.low;
            Wide { low, high: a.high + b.high + predicate(low.simd_lt(a.low)) }
        })),
        IntOp::Sub => vectors!(it.wide(|a, b| {
            Wide { low: a.low - b.low, high: a.high - b.high - predicate(a.low.simd_lt(b.low)) }
        })),
        IntOp::Mul => vectors!(it.wide(|a, b| {
            let high = high_product(a.low, b.low) + a.low * b.high + a.high * b.low;
            Wide { low: a.low * b.low, high }
        })),
        IntOp::MinSigned | IntOp::MinUnsigned => {
            vectors!(it.wide(|a, b| select(is_less(a, b, sign_bit), a, b)))
        }
        IntOp::MaxSigned | IntOp::MaxUnsigned => {
            vectors!(it.wide(|a, b| select(is_less(a, b, sign_bit), b, a)))
        }
        IntOp::And => vectors!(it.wide(|a, b| Wide { low: a.low & b.low, high: a.high & b.high })),
        IntOp::Or => vectors!(it.wide(|a, b| Wide { low: a.low | b.low, high: a.high | b.high })),
        IntOp::Xor => vectors!(it.wide(|a, b| Wide { low: a.low ^ b.low, high: a.high ^ b.high })),
        IntOp::ShiftLeft => vectors!(it.wide(|a, b| shift_left(a, amount(b)))),
        IntOp::ShiftRightUnsigned => vectors!(it.wide(|a, b| shift_right(a, amount(b)))),
        IntOp::ShiftRightSigned => vectors!(it.wide(|a, b| {
            flipped(shift_right(flipped(a, sign(a.high)), amount(b)), sign(a.high))
        })),
        IntOp::SignExtend(from @ 1..=32) => vectors!(it.wide(|a| {
            let low = signed(a.low, from.into()).bitcast();
            Wide { low, high: sign(low) }
        })),
        _ => return None,
    })
}

/// Which NaN an f64 operation gives is left to its formula.
fn double<S: Simd>(it: Operands<S>, op: FloatOp) -> Option<Action> {
    macro_rules! doubles {
        (|$($name:ident),*| $result:expr) => {
            vectors!(it.wide(|$($name),*| {
                let first: f64x8<S> = { $(let $name = $name.low.zip_low($name.high).bitcast::<f64x8<S>>();)* $result };
                let second: f64x8<S> = { $(let $name = $name.low.zip_high($name.high).bitcast::<f64x8<S>>();)* $result };
                let (low, high) = first.bitcast::<u32x16<S>>().deinterleave(second.bitcast::<u32x16<S>>());
                (first.is_nan() | second.is_nan()).all_false().then_some(Wide { low, high })
            }))
        };
    }
    Some(match op {
        FloatOp::Add => doubles!(|a, b| a + b),
        FloatOp::Sub => doubles!(|a, b| a - b),
        FloatOp::Mul => doubles!(|a, b| a * b),
        FloatOp::Div => doubles!(|a, b| a / b),
        FloatOp::Fma => doubles!(|a, b, c| a.mul_add_precise(b, c)),
        FloatOp::Sqrt => doubles!(|a| a.sqrt()),
        FloatOp::Neg => doubles!(|a| -a),
        FloatOp::Abs => doubles!(|a| a.abs()),
        _ => return None,
    })
}

#[inline(always)]
fn extended<S: Simd>(low: u32x16<S>) -> Wide<S> {
    Wide { low, high: u32x16::splat(low.simd, 0) }
}

#[inline(always)]
fn select<S: Simd>(holds: mask32x16<S>, a: Wide<S>, b: Wide<S>) -> Wide<S> {
    Wide { low: holds.select(a.low, b.low), high: holds.select(a.high, b.high) }
}

#[inline(always)]
fn flipped<S: Simd>(a: Wide<S>, bits: u32x16<S>) -> Wide<S> {
    Wide { low: a.low ^ bits, high: a.high ^ bits }
}

#[inline(always)]
fn is_equal<S: Simd>(a: Wide<S>, b: Wide<S>) -> mask32x16<S> {
    ((a.low ^ b.low) | (a.high ^ b.high)).simd_eq(0)
}

#[inline(always)]
fn is_less<S: Simd>(a: Wide<S>, b: Wide<S>, sign_bit: u32) -> mask32x16<S> {
    (a.high ^ sign_bit).simd_lt(b.high ^ sign_bit) | (a.high.simd_eq(b.high) & a.low.simd_lt(b.low))
}

/// Of a shift, in one word.
#[inline(always)]
fn amount<S: Simd>(by: Wide<S>) -> u32x16<S> {
    by.low | (by.high.min(1) << 6u32)
}

/// Of the amounts `32 - by` and `by - 32`, a negative one wraps around and so leaves nothing.
#[inline(always)]
fn shift_left<S: Simd>(a: Wide<S>, by: u32x16<S>) -> Wide<S> {
    let carried = narrow::shift_right(a.low, !by + 33) | narrow::shift_left(a.low, by - 32);
    Wide { low: narrow::shift_left(a.low, by), high: narrow::shift_left(a.high, by) | carried }
}

#[inline(always)]
fn shift_right<S: Simd>(a: Wide<S>, by: u32x16<S>) -> Wide<S> {
    let carried = narrow::shift_left(a.high, !by + 33) | narrow::shift_right(a.high, by - 32);
    Wide { low: narrow::shift_right(a.low, by) | carried, high: narrow::shift_right(a.high, by) }
}
