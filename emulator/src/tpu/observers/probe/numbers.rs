//! Finds the NaNs and infinities that a tile operation makes from finite inputs.

use tilesim_isa::tpu::{Binary, Compute, Dimension, Matmul, Unary};

use crate::check::NonFinite;

/// Whether it takes floats, and can give one that is not finite.
pub(super) fn may_overflow(function: &Compute) -> bool {
    use Unary::*;
    match function {
        Compute::Unary(op) => matches!(
            op,
            RoundTo(_)
                | ReducePrecision { .. }
                | Reciprocal
                | Sqrt
                | Rsqrt
                | Exp
                | Exp2
                | Expm1
                | Log
                | Log2
                | Log1p
                | Tan
        ),
        Compute::Binary(op) | Compute::Reduce { op, .. } => {
            use Binary::*;
            matches!(op, Add | Sub | Mul | Div | Rem | Pow)
        }
        Compute::Matmul(matmul) => !matmul.integer,
        _ => false,
    }
}

pub(super) fn made_by(
    function: &Compute,
    operands: &[Vec<u32>],
    result: &[u32],
) -> Option<NonFinite> {
    let value = |lane: u32| f64::from(f32::from_bits(lane));
    let is_finite = |operand: usize, first: usize, Dimension { size, stride }| {
        (0..size).all(|at| value(operands[operand][first + at * stride]).is_finite())
    };
    let mut suspects = result.iter().enumerate().filter(|lane| !value(*lane.1).is_finite());
    suspects.find_map(|(at, &lane)| {
        let mut inputs = Vec::new();
        let is_new = match *function {
            Compute::Reduce { axis, .. } => {
                is_finite(0, at / axis.stride * axis.stride * axis.size + at % axis.stride, axis)
            }
            Compute::Matmul(Matmul { m, k, n, rhs_transposed, .. }) => {
                let (row, column, matrix) = (at / n, at % n, at / (m * n) * k * n);
                let (first, stride) = if rhs_transposed { (column * k, 1) } else { (column, n) };
                is_finite(0, row * k, Dimension { size: k, stride: 1 })
                    && is_finite(1, matrix + first, Dimension { size: k, stride })
            }
            _ => {
                inputs.extend(operands.iter().map(|operand| value(operand[at])));
                inputs.iter().all(|input| input.is_finite())
            }
        };
        is_new.then(|| NonFinite { value: value(lane), inputs })
    })
}
