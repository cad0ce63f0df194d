//! The arithmetic of `wgmma.mma_async` and `tcgen05.mma`, bit for bit. See `docs/numbers.md`.

mod operand;
mod reference;

use tilesim_isa::mma::Arithmetic;

pub use operand::{Operand, Side};

/// One instruction's step: `d[i * row_stride + j]` takes in row `i` of A times column `j` of B.
///
/// # Panics
///
/// If `arithmetic` is illegal, the operands were decoded for other sides or types, or `d` is short.
pub fn multiply_accumulate(
    arithmetic: Arithmetic,
    a: &Operand,
    b: &Operand,
    d: &mut [u32],
    row_stride: usize,
) {
    assert!(arithmetic.is_legal(), "no tensor core has {arithmetic:?}");
    assert_eq!(
        (a.side, a.element, b.side, b.element),
        (Side::A, arithmetic.a, Side::B, arithmetic.b)
    );
    for i in 0..a.lines.len() {
        for (j, c) in d[i * row_stride..][..b.lines.len()].iter_mut().enumerate() {
            *c = reference::step(arithmetic, a.line(i), b.line(j), *c);
        }
    }
}
