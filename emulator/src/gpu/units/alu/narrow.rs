//! Operations whose operands and results have at most 32 bits.

use fearless_simd::{i32x16, mask32x16, prelude::*, u32x16};
use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp};
use tilesim_isa::number::low_mask;

use super::vectors::{Operands, vectors};
use super::{Action, float};

pub fn action<S: Simd>(it: Operands<S>) -> Option<Action> {
    Some(match it.op {
        AluOp::Move => vectors!(it.narrow(|a| a)),
        AluOp::Select => vectors!(it.narrow(|a, b, c| a.simd_eq(0).select(c, b))),
        AluOp::Extract { offset: offset @ ..32, bits } => {
            let kept = low_mask(bits.into()) as u32;
            vectors!(it.narrow(|a| (a >> u32::from(offset)) & kept))
        }
        AluOp::Concat { low_bits: low_bits @ ..32 } => {
            vectors!(it.narrow(|a, b| a | (b << u32::from(low_bits))))
        }
        AluOp::Int(op, bits @ 1..=32) => integer(it, op, bits.into())?,
        AluOp::Compare(comparison, bits @ 1..=32) => compare(it, comparison, bits.into()),
        _ => float::action(it)?,
    })
}

fn integer<S: Simd>(it: Operands<S>, op: IntOp, bits: u32) -> Option<Action> {
    let kept = u32::MAX >> (32 - bits);
    macro_rules! cut {
        (|$($name:ident),*| $result:expr) => {
            vectors!(it.narrow(|$($name),*| $result.bitcast::<u32x16<S>>() & kept))
        };
    }
    Some(match op {
        IntOp::Add => cut!(|a, b| a + b),
        IntOp::Sub => cut!(|a, b| a - b),
        IntOp::Mul => cut!(|a, b| a * b),
        IntOp::MulHighUnsigned if bits == 32 => cut!(|a, b| high_product(a, b)),
        IntOp::MulHighSigned if bits == 32 => {
            cut!(|a, b| high_product(a, b) - (sign(a) & b) - (sign(b) & a))
        }
        IntOp::MinUnsigned => cut!(|a, b| a.min(b)),
        IntOp::MaxUnsigned => cut!(|a, b| a.max(b)),
        IntOp::MinSigned => cut!(|a, b| signed(a, bits).min(signed(b, bits))),
        IntOp::MaxSigned => cut!(|a, b| signed(a, bits).max(signed(b, bits))),
        IntOp::Abs => cut!(|a| signed(a, bits).unsigned_abs()),
        IntOp::And => cut!(|a, b| a & b),
        IntOp::Or => cut!(|a, b| a | b),
        IntOp::Xor => cut!(|a, b| a ^ b),
        IntOp::ShiftLeft => cut!(|a, b| shift_left(a, b)),
        IntOp::ShiftRightUnsigned => cut!(|a, b| shift_right(a, b)),
        IntOp::ShiftRightSigned => cut!(|a, b| signed(a, bits) >> b.min(31).cast_signed()),
        IntOp::SignExtend(from @ 1..=32) => cut!(|a| signed(a, from.into())),
        IntOp::Permute => cut!(|a, b, c| permute(a, b, c)),
        IntOp::Lop3(table) => {
            let rows = std::array::from_fn(|row| u32::from(table >> row & 1).wrapping_neg());
            cut!(|a, b, c| lop3(&rows, a, b, c))
        }
        _ => return None,
    })
}

fn compare<S: Simd>(it: Operands<S>, comparison: Comparison, bits: u32) -> Action {
    match comparison {
        Comparison::Equal => vectors!(it.narrow(|a, b| predicate(a.simd_eq(b)))),
        Comparison::NotEqual => vectors!(it.narrow(|a, b| predicate(!a.simd_eq(b)))),
        Comparison::LessUnsigned => vectors!(it.narrow(|a, b| predicate(a.simd_lt(b)))),
        Comparison::AtMostUnsigned => vectors!(it.narrow(|a, b| predicate(a.simd_le(b)))),
        Comparison::LessSigned => {
            vectors!(it.narrow(|a, b| predicate(signed(a, bits).simd_lt(signed(b, bits)))))
        }
        Comparison::AtMostSigned => {
            vectors!(it.narrow(|a, b| predicate(signed(a, bits).simd_le(signed(b, bits)))))
        }
    }
}

#[inline(always)]
pub fn predicate<S: Simd>(holds: mask32x16<S>) -> u32x16<S> {
    holds.to_vector().cast_unsigned() & 1
}

/// The low `bits` bits, as two's complement.
#[inline(always)]
pub fn signed<S: Simd>(a: u32x16<S>, bits: u32) -> i32x16<S> {
    (a.cast_signed() << (32 - bits)) >> (32 - bits)
}

/// All ones where the top bit is set.
#[inline(always)]
pub fn sign<S: Simd>(a: u32x16<S>) -> u32x16<S> {
    (a.cast_signed() >> 31u32).bitcast()
}

/// By 32 or more, it leaves nothing.
#[inline(always)]
pub fn shift_left<S: Simd>(a: u32x16<S>, by: u32x16<S>) -> u32x16<S> {
    (by >> 5u32).simd_eq(0).select(a << (by & 31), u32x16::splat(a.simd, 0))
}

/// Likewise.
#[inline(always)]
pub fn shift_right<S: Simd>(a: u32x16<S>, by: u32x16<S>) -> u32x16<S> {
    (by >> 5u32).simd_eq(0).select(a >> (by & 31), u32x16::splat(a.simd, 0))
}

/// The upper word of an unsigned product, by long multiplication in digits of 16 bits.
#[inline(always)]
pub fn high_product<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
    let (a_low, a_high, b_low, b_high) = (a & 0xffff, a >> 16u32, b & 0xffff, b >> 16u32);
    let first = a_high * b_low + ((a_low * b_low) >> 16u32);
    let second = a_low * b_high + (first & 0xffff);
    a_high * b_high + (first >> 16u32) + (second >> 16u32)
}

#[inline(always)]
fn permute<S: Simd>(a: u32x16<S>, b: u32x16<S>, selectors: u32x16<S>) -> u32x16<S> {
    let mut result = u32x16::splat(a.simd, 0);
    for position in 0..4u32 {
        let selector = selectors >> (4 * position);
        let at_top = (selector & 4).simd_eq(0).select(a, b) << ((!selector & 3) << 3u32);
        let at_top = (selector & 8).simd_eq(0).select(at_top, sign(at_top));
        result = (result >> 8u32) | (at_top & 0xff00_0000);
    }
    result
}

#[inline(always)]
fn lop3<S: Simd>(rows: &[u32; 8], a: u32x16<S>, b: u32x16<S>, c: u32x16<S>) -> u32x16<S> {
    let mut by_c = [c; 4];
    for (at, picked) in by_c.iter_mut().enumerate() {
        *picked = (c & rows[2 * at + 1]) | (!c & rows[2 * at]);
    }
    (a & ((b & by_c[3]) | (!b & by_c[2]))) | (!a & ((b & by_c[1]) | (!b & by_c[0])))
}
