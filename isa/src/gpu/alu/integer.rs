//! Integer arithmetic and logic (9.7.1 and 9.7.8), with the corners that an H100 shows.

use crate::number::sign_extend;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IntOp {
    Add,
    Sub,
    Mul,
    MulHighSigned,
    MulHighUnsigned,
    /// The halves of `clmad`'s product, whose partial products are added without carries.
    CarrylessMul,
    CarrylessMulHigh,
    DivSigned,
    DivUnsigned,
    RemSigned,
    RemUnsigned,
    MinSigned,
    MinUnsigned,
    MaxSigned,
    MaxUnsigned,
    Abs,
    And,
    Or,
    Xor,
    /// Shifts by the width or more shift every bit out.
    ShiftLeft,
    ShiftRightSigned,
    ShiftRightUnsigned,
    /// Widens `a` from this many bits.
    SignExtend(u8),
    PopCount,
    LeadingZeros,
    ReverseBits,
    /// `fns`: the position of the `c`-th set bit of `a`, counting from bit `b` up or down.
    FindNthSet,
    /// `lop3`, with its truth table.
    Lop3(u8),
    /// `prmt` in its default mode: `c` selects four bytes of `a` and `b`.
    Permute,
    /// `atom.inc`: counts `a` up, wrapping to 0 after `b`.
    Increment,
    /// `atom.dec`: counts `a` down, wrapping to `b` after 0.
    Decrement,
    /// `atom.exch`
    Exchange,
    /// `atom.cas`
    CompareAndSwap,
}

impl IntOp {
    /// The bits of the result above `bits` are arbitrary.
    #[inline(always)]
    pub(super) fn eval(self, bits: u32, a: u64, b: u64, c: u64) -> u64 {
        let (signed_a, signed_b) = (sign_extend(a, bits), sign_extend(b, bits));
        match self {
            IntOp::Add => a.wrapping_add(b),
            IntOp::Sub => a.wrapping_sub(b),
            IntOp::Mul => a.wrapping_mul(b),
            IntOp::MulHighSigned => ((i128::from(signed_a) * i128::from(signed_b)) >> bits) as u64,
            IntOp::MulHighUnsigned => ((u128::from(a) * u128::from(b)) >> bits) as u64,
            IntOp::CarrylessMul => carryless_product(a, b) as u64,
            IntOp::CarrylessMulHigh => (carryless_product(a, b) >> bits) as u64,
            IntOp::DivSigned | IntOp::DivUnsigned | IntOp::RemSigned | IntOp::RemUnsigned
                if b == 0 =>
            {
                u64::MAX
            }
            IntOp::DivSigned => signed_a.wrapping_div(signed_b) as u64,
            IntOp::DivUnsigned => a / b,
            IntOp::RemSigned => signed_a.wrapping_rem(signed_b) as u64,
            IntOp::RemUnsigned => a % b,
            IntOp::MinSigned => signed_a.min(signed_b) as u64,
            IntOp::MinUnsigned => a.min(b),
            IntOp::MaxSigned => signed_a.max(signed_b) as u64,
            IntOp::MaxUnsigned => a.max(b),
            IntOp::Abs => signed_a.unsigned_abs(),
            IntOp::And => a & b,
            IntOp::Or => a | b,
            IntOp::Xor => a ^ b,
            IntOp::ShiftLeft | IntOp::ShiftRightUnsigned if b >= u64::from(bits) => 0,
            IntOp::ShiftLeft => a << b,
            IntOp::ShiftRightUnsigned => a >> b,
            IntOp::ShiftRightSigned => (signed_a >> b.min(63)) as u64,
            IntOp::SignExtend(from) => sign_extend(a, from.into()) as u64,
            IntOp::PopCount => a.count_ones().into(),
            IntOp::LeadingZeros => (a.leading_zeros() - (64 - bits)).into(),
            IntOp::ReverseBits => a.reverse_bits() >> (64 - bits),
            IntOp::FindNthSet => find_nth_set(a, b, c as i32).unwrap_or(u64::MAX),
            IntOp::Lop3(table) => lop3(table, a, b, c),
            IntOp::Permute => permute((b << 32) | a, c),
            IntOp::Increment => {
                if a >= b {
                    0
                } else {
                    a + 1
                }
            }
            IntOp::Decrement => {
                if a == 0 || a > b {
                    b
                } else {
                    a - 1
                }
            }
            IntOp::Exchange => b,
            IntOp::CompareAndSwap => {
                if a == b {
                    c
                } else {
                    a
                }
            }
        }
    }
}

fn carryless_product(a: u64, b: u64) -> u128 {
    (0..64).fold(0, |sum, bit| sum ^ u128::from(a * (b >> bit & 1)) << bit)
}

/// 9.7.1.17, which leaves a `base` over 31 undefined.
fn find_nth_set(mask: u64, base: u64, offset: i32) -> Option<u64> {
    let (base, skipped) = (base.min(32), offset.unsigned_abs().saturating_sub(1) as usize);
    let is_set = |bit: &u64| mask >> bit & 1 == 1;
    match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base).rev().filter(is_set).nth(skipped),
    }
}

#[inline(always)]
fn lop3(table: u8, a: u64, b: u64, c: u64) -> u64 {
    let row = |row: u8| u64::from(table >> row & 1).wrapping_neg();
    let pick = |by: u64, if_set: u64, if_clear: u64| (by & if_set) | (!by & if_clear);
    let of_b_and_c = |first| {
        pick(b, pick(c, row(first + 3), row(first + 2)), pick(c, row(first + 1), row(first)))
    };
    pick(a, of_b_and_c(4), of_b_and_c(0))
}

#[inline(always)]
fn permute(bytes: u64, selectors: u64) -> u64 {
    (0..4).fold(0, |result, position| {
        let selector = selectors >> (4 * position);
        let byte = (bytes >> (8 * (selector & 7))) as u8;
        let byte = if selector & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte };
        result | (u64::from(byte) << (8 * position))
    })
}

/// The greater-than comparisons are these with their operands swapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equal,
    NotEqual,
    LessSigned,
    LessUnsigned,
    AtMostSigned,
    AtMostUnsigned,
}

impl Comparison {
    #[inline(always)]
    pub(super) fn holds(self, bits: u32, a: u64, b: u64) -> bool {
        match self {
            Comparison::Equal => a == b,
            Comparison::NotEqual => a != b,
            Comparison::LessSigned => sign_extend(a, bits) < sign_extend(b, bits),
            Comparison::LessUnsigned => a < b,
            Comparison::AtMostSigned => sign_extend(a, bits) <= sign_extend(b, bits),
            Comparison::AtMostUnsigned => a <= b,
        }
    }
}
