//! `atom` and `red` (9.7.13.5 and 9.7.13.6).

use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp, Number};
use tilesim_isa::gpu::memory::{MemoryOp, Swap, Transfer};
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};
use tilesim_isa::gpu::{Address, Op, Reg, Space};
use tilesim_isa::number::Float;

use super::arithmetic::counted;
use super::operands::{inside_brackets, vector_of};
use super::{Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, unknown_form};
use crate::ptx::Operand;

/// The widest vector that one instruction updates.
const MAX_BYTES: usize = 16;

impl Lowering<'_, '_> {
    /// Packed and vector forms are atomic only element by element, so each element is an instruction.
    pub(super) fn atomic(
        &mut self,
        returns: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let space = m.space();
        let semantics = m.semantics(Semantics::new(Ordering::Relaxed, Scope::Device));
        let operands = m.without_cache_hints(operands);
        let (length, ty) = (m.count('v').unwrap_or(1), m.ty()?);
        if returns && length == 1 && ty.bits() == 128 {
            return self.wide_atomic(m, operands, space, semantics, ty);
        }
        let update = update(m, ty, length > 1)?;
        let (bits, bytes) = (ty.number.bits(), length * ty.bits() as usize / 8);
        if length > 1 && (!bytes.is_power_of_two() || bytes > MAX_BYTES || space != Space::Generic)
        {
            return invalid("a vector atomic updates up to 16 bytes of global memory");
        }

        let compares = matches!(update, AluOp::Int(IntOp::CompareAndSwap, _));
        let count = usize::from(returns) + 2 + usize::from(compares);
        let (result, sources) = counted(operands, count)?.split_at(returns.into());
        let space = self.space_of(inside_brackets(&sources[0])?, space);
        let address_bits = self.address_bits(inside_brackets(&sources[0])?, space);
        let start = self.read(inside_brackets(&sources[0])?, address_bits)?;
        let mut first = self.elements_of(&sources[1], ty, length)?;
        if let AluOp::Float(FloatOp::Sub, format) = update {
            first.iter_mut().for_each(|value| *value = self.builder.flip_sign(format, *value));
        }
        let second = self.elements_of(&operands[count - 1], ty, length)?;

        let mut olds = Vec::new();
        for (index, (first, second)) in first.iter().zip(second).enumerate() {
            let offset = index as u64 * u64::from(bits / 8);
            let Scalar { reg, origin, .. } = self.builder.int_with(IntOp::Add, start, offset);
            let (old, size) = (self.builder.fresh(bits), (bits / 8) as u8);
            let alignment = if index == 0 { bytes as u8 } else { size };
            self.emit(Op::Memory(MemoryOp::Atomic {
                dst: old.reg,
                address: Address::new(space, reg, origin),
                transfer: Transfer { bytes: size, alignment, element: size, semantics },
                update,
                operands: [first.reg, second.reg],
                returns,
            }))?;
            olds.push(old);
        }
        result.iter().try_for_each(|result| self.write_parts(result, &olds, ty))
    }

    fn wide_atomic(
        &mut self,
        m: &mut Modifiers,
        operands: &[Operand],
        space: Space,
        semantics: Semantics,
        ty: PtxType,
    ) -> Lowered {
        let compares = m.require(&[("exch", false), ("cas", true)])?;
        let operands = counted(operands, 3 + usize::from(compares))?;
        let address = self.address(&operands[1], space)?;
        let mut words_of = |operand| -> Lowered<[Reg; 4]> {
            let halves = self.read_parts(operand, ty)?;
            let words = self.builder.words(&halves);
            Ok(std::array::from_fn(|at| words[at].reg))
        };
        let expected = compares.then(|| words_of(&operands[2])).transpose()?;
        let new = words_of(&operands[operands.len() - 1])?;
        let old = [(); 4].map(|()| self.builder.fresh(32));
        let words = Box::new(Swap { old: old.map(|word| word.reg), new, expected });
        let transfer = Transfer { semantics, ..Transfer::weak(16, 16) };
        self.emit(Op::Memory(MemoryOp::WideAtomic { words, address, transfer }))?;
        self.write_parts(&operands[0], &old, ty)
    }

    /// The single numbers in a vector of `length` registers.
    fn elements_of(
        &mut self,
        vector: &Operand,
        ty: PtxType,
        length: usize,
    ) -> Lowered<Vec<Scalar>> {
        vector_of(vector, length)?;
        let parts = self.read_parts(vector, ty)?;
        let widths = std::iter::repeat_n(ty.number.bits(), length * ty.count as usize);
        Ok(self.builder.regroup(&parts, widths))
    }
}

/// What the instruction makes of one number in memory and its operands.
pub(super) fn update(m: &mut Modifiers, ty: PtxType, is_vector: bool) -> Lowered<AluOp> {
    match ty.number {
        Number::Signed(bits @ 16..=64) | Number::Unsigned(bits @ 16..=64)
            if ty.count == 1 && !is_vector =>
        {
            let op = m.require(&[
                ("add", IntOp::Add),
                ("and", IntOp::And),
                ("or", IntOp::Or),
                ("xor", IntOp::Xor),
                ("inc", IntOp::Increment),
                ("dec", IntOp::Decrement),
                ("exch", IntOp::Exchange),
                ("cas", IntOp::CompareAndSwap),
                ("min", if ty.is_signed() { IntOp::MinSigned } else { IntOp::MinUnsigned }),
                ("max", if ty.is_signed() { IntOp::MaxSigned } else { IntOp::MaxUnsigned }),
            ])?;
            Ok(AluOp::Int(op, bits))
        }
        Number::Float(format @ (Float::F16 | Float::Bf16)) if m.take("noftz") => {
            let ops = [
                ("add", FloatOp::Add),
                ("min", FloatOp::Min { keeps_nan: false }),
                ("max", FloatOp::Max { keeps_nan: false }),
            ];
            Ok(AluOp::Float(m.require(if is_vector { &ops } else { &ops[..1] })?, format))
        }
        // Global memory flushes the subnormals of an f32 sum, so this one subtracts the negative.
        Number::Float(Float::F32) if ty.count == 1 && m.take("noftz") => {
            Ok(AluOp::Float(m.require(&[("add", FloatOp::Sub)])?, Float::F32))
        }
        Number::Float(format @ (Float::F32 | Float::F64)) if ty.count == 1 && m.take("add") => {
            Ok(AluOp::Float(FloatOp::Add, format))
        }
        _ => unknown_form(),
    }
}
