//! Which bits of an ALU result are undefined.

use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::number::low_mask;

use super::{Mark, Taint};

pub(super) fn propagate(op: AluOp, values: [u64; 3], taints: [Taint; 3]) -> Taint {
    let mark = Mark::of_any(taints.map(|taint| taint.mark));
    if mark.is_defined() {
        return Taint::default();
    }
    let undefined = taints.iter().fold(0, |all, taint| all | taint.bits);
    let computed = |bits| Taint::new(bits, mark.computed());
    let is_zero = |index: usize| values[index] == 0 && taints[index].bits == 0;
    match op {
        AluOp::Select if taints[0].bits == 0 => taints[if values[0] != 0 { 1 } else { 2 }],
        AluOp::Select => {
            let [_, b, c] = values;
            let unsure = taints[1].bits | taints[2].bits;
            // A select has no width of its own, and the bits above its operands' are zeros.
            let used = u64::MAX.checked_shr((b | c | unsure).leading_zeros()).unwrap_or(0);
            computed(if b == c { unsure } else { used })
        }
        AluOp::Move
        | AluOp::Extract { .. }
        | AluOp::Concat { .. }
        | AluOp::Int(
            IntOp::And
            | IntOp::Or
            | IntOp::Xor
            | IntOp::Lop3(_)
            | IntOp::Permute
            | IntOp::ReverseBits
            | IntOp::ShiftLeft
            | IntOp::ShiftRightSigned
            | IntOp::ShiftRightUnsigned
            | IntOp::SignExtend(_),
            _,
        ) => Taint::new(varying_bits(op, values, taints), mark),
        AluOp::Int(IntOp::Exchange, _) => taints[1],
        AluOp::Int(IntOp::Mul, _) if is_zero(0) || is_zero(1) => Taint::default(),
        // Carries only go upwards.
        AluOp::Int(IntOp::Add | IntOp::Sub | IntOp::Mul, bits) => {
            computed((undefined | undefined.wrapping_neg()) & low_mask(bits.into()))
        }
        AluOp::Int(_, bits) => computed(low_mask(bits.into())),
        AluOp::Compare(..) | AluOp::FloatCompare(..) => computed(1),
        AluOp::Float(_, format)
        | AluOp::Rounded { format, .. }
        | AluOp::Approximate { format, .. } => computed(low_mask(format.bits())),
        AluOp::Routine(_) => computed(low_mask(32)),
        AluOp::ToTf32(..) => Taint::new(low_mask(32), mark),
        AluOp::Stochastic(format, _) if taints[1].bits != 0 => computed(low_mask(format.bits())),
        AluOp::Stochastic(format, _) => Taint::new(low_mask(format.bits()), mark),
        AluOp::Convert(conversion) => Taint::new(low_mask(conversion.to.bits()), mark),
    }
}

/// For an operation that takes each bit of its result from at most one bit of each operand, it is
/// enough to try each operand's undefined bits as all zeros and as all ones.
fn varying_bits(op: AluOp, values: [u64; 3], taints: [Taint; 3]) -> u64 {
    let result = |choice: usize| {
        let [a, b, c] = std::array::from_fn(|index| {
            let (value, bits) = (values[index], taints[index].bits);
            if choice >> index & 1 != 0 { value | bits } else { value & !bits }
        });
        op.eval(a, b, c)
    };
    let first = result(0);
    (1..8).fold(0, |varying, choice| varying | (first ^ result(choice)))
}
