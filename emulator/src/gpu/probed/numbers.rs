//! Finds the NaNs and infinities that an instruction makes from finite inputs.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::alu::{AluOp, Conversion, Number};
use tilesim_isa::mma::{Accumulator, Arithmetic};
use tilesim_isa::number::Float;

use crate::gpu::members;
use crate::gpu::memory::Memory;
use crate::gpu::registers::Registers;
use crate::probe::NonFinite;
use crate::tensor_core::{Operand, multiply_accumulate};

/// Evaluates an instruction that is about to run, which may overwrite its own sources.
pub(super) fn made_by_alu(op: &Op, registers: &Registers, lanes: u32) -> Option<NonFinite> {
    let &Op::Alu { op, src, .. } = op else { return None };
    let (from, to) = match op {
        AluOp::Float(_, format)
        | AluOp::Rounded { format, .. }
        | AluOp::Approximate { format, .. } => (Number::Float(format), format),
        AluOp::Routine(_) | AluOp::ToTf32(..) => (Number::Float(Float::F32), Float::F32),
        AluOp::Convert(Conversion { from, to: Number::Float(to), .. }) => (from, to),
        _ => return None,
    };
    let decode = |bits: u64| match from {
        Number::Float(format) => format.decode(bits),
        Number::Signed(width) => tilesim_isa::number::sign_extend(bits, width.into()) as f64,
        Number::Unsigned(_) => bits as f64,
    };
    // Sources that are not used repeat the first.
    let count = src.iter().rposition(|&reg| reg != src[0]).map_or(1, |last| last + 1);
    members(lanes).find_map(|lane| {
        let bits @ [a, b, c] = src.map(|reg| registers.get(reg, lane));
        let (value, inputs) = (to.decode(op.eval(a, b, c)), bits.map(decode));
        (!value.is_finite() && inputs.iter().all(|input| input.is_finite()))
            .then(|| NonFinite { value, inputs: inputs[..count].to_vec() })
    })
}

/// [`multiply_accumulate`], which tells a probe that stops at overflows.
#[inline]
pub(in crate::gpu) fn multiply_watched(
    watches: bool,
    arithmetic: Arithmetic,
    [a, b]: [&Operand; 2],
    d: &mut [u32],
    row_stride: usize,
) -> Option<NonFinite> {
    let before = watches.then(|| d.to_vec());
    multiply_accumulate(arithmetic, a, b, d, row_stride);
    first_overflow(arithmetic.d, [a, b], [&before?, d], row_stride)
}

pub(in crate::gpu) fn first_overflow(
    accumulator: Accumulator,
    [a, b]: [&Operand; 2],
    [before, after]: [&[u32]; 2],
    row_stride: usize,
) -> Option<NonFinite> {
    let decode = match accumulator {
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

impl Memory<'_> {
    #[inline]
    pub fn note_overflow(&mut self, made: Option<NonFinite>) {
        if let (Some(made), Some(probed)) = (made, self.probed()) {
            probed.non_finite.get_or_insert(made);
        }
    }
}
