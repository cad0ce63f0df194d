//! Number formats, and the one rounding routine that they share.

mod dtype;
mod float;
mod mlir;

pub use dtype::{Dtype, UnknownDtype};
pub(crate) use float::power_of_two;
pub use float::{Float, Overflow, Rounding};

/// In each 16-bit half of an element that is out of bounds, if a tensor map asks for NaN.
pub const OOB_NAN: u16 = 0x7ff7;

/// The low `bits` bits set, for `bits` up to 64.
#[inline(always)]
pub const fn low_mask(bits: u32) -> u64 {
    if bits >= 64 { u64::MAX } else { (1 << bits) - 1 }
}

/// The runs of set bits, in order.
#[inline]
pub fn runs_of(mut bits: u128) -> impl Iterator<Item = std::ops::Range<usize>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u128::MAX.unbounded_shl(end);
        Some(start as usize..end as usize)
    })
}

/// Reads the low `bits` bits of `value`, 1 to 64 of them, as two's complement.
#[inline(always)]
pub const fn sign_extend(value: u64, bits: u32) -> i64 {
    ((value << (64 - bits)) as i64) >> (64 - bits)
}
