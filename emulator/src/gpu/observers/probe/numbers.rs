//! Finds the NaNs and infinities that an instruction makes from finite inputs.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::alu::{AluOp, Conversion, Number};
use tilesim_isa::mma::{Accumulator, Arithmetic};
use tilesim_isa::number::Float;

use crate::check::NonFinite;
use crate::gpu::events::Factors;
use crate::gpu::machine::{Registers, members};
use crate::tensor_core::{Operand, Side};

/// Evaluates an instruction that is about to run, which may overwrite its own sources.
pub(super) fn made_by_alu(op: &Op, registers: &Registers, lanes: u32) -> Option<NonFinite> {
    let &Op::Alu { op, src, .. } = op else { return None };
    let (from, to) = match op {
        AluOp::Float(_, format)
        | AluOp::Rounded { format, .. }
        | AluOp::Approximate { format, .. } => (Number::Float(format), format),
        AluOp::Routine(_) | AluOp::ToTf32(..) => (Number::Float(Float::F32), Float::F32),
        AluOp::Stochastic(to, _) => (Number::Float(Float::F32), to),
        AluOp::Convert(Conversion { from, to: Number::Float(to), .. }) => (from, to),
        _ => return None,
    };
    let decode = |bits: u64| match from {
        Number::Float(format) => format.decode(bits),
        Number::Signed(width) => tilesim_isa::number::sign_extend(bits, width.into()) as f64,
        Number::Unsigned(_) => bits as f64,
    };
    // Sources that are not used repeat the first.
    let count = match op {
        AluOp::Stochastic(..) => 1,
        _ => src.iter().rposition(|&reg| reg != src[0]).map_or(1, |last| last + 1),
    };
    members(lanes).find_map(|lane| {
        let bits @ [a, b, c] = src.map(|reg| registers.get(reg, lane));
        let (value, inputs) = (to.decode(op.eval(a, b, c)), bits.map(decode));
        (!value.is_finite() && inputs.iter().all(|input| input.is_finite()))
            .then(|| NonFinite { value, inputs: inputs[..count].to_vec() })
    })
}

#[cold]
pub(super) fn made_by_mma(
    arithmetic: Arithmetic,
    factors: &Factors,
    [before, after]: [&[u32]; 2],
    row_stride: usize,
) -> Option<NonFinite> {
    let (mut rows, mut columns) = (Operand::default(), Operand::default());
    let [a, b] = match *factors {
        Factors::Decoded(operands) => operands,
        Factors::Encoded([a, b]) => {
            rows.decode(Side::A, arithmetic.a, false, a);
            columns.decode(Side::B, arithmetic.b, false, b);
            [&rows, &columns]
        }
    };
    let decode = match arithmetic.d {
        Accumulator::F32 => |cell: u32| f64::from(f32::from_bits(cell)),
        Accumulator::F16 => |cell: u32| Float::F16.decode((cell & 0xffff).into()),
        Accumulator::S32 => return None,
    };
    let mut cells = (0..a.lines()).flat_map(|row| (0..b.lines()).map(move |column| (row, column)));
    cells.find_map(|(row, column)| {
        let [old, value] = [before, after].map(|cells| decode(cells[row * row_stride + column]));
        (!value.is_finite() && old.is_finite() && a.is_finite(row) && b.is_finite(column))
            .then(|| NonFinite { value, inputs: Vec::new() })
    })
}
