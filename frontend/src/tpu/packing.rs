//! Several narrow elements in one lane, stochastic rounding, and the random generator.

use tilesim_isa::tpu::{Binary, Op, Slot, Unary};

use super::Lowered;
use super::builder::Builder;
use super::types::Element;
use crate::mlir::{Attribute, Operation};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn packing(&mut self, op: &Operation) -> Lowered<bool> {
        let slot = match op.name {
            "tpu.pack_elementwise" => self.pack(op)?,
            "tpu.unpack_elementwise" => self.unpack(op)?,
            "tpu.stochastic_convert" => self.round_stochastically(op)?,
            "tpu.prng_random_bits" => {
                let ty = self.result_type(op)?;
                self.require(op, !ty.element.is_float())?;
                let result = self.new_slot(ty.lanes());
                self.emit(Op::RandomBits { result });
                self.unary(ty.element.narrower(), result)
            }
            "tpu.prng_set_seed_32" => {
                self.emit(Op::SeedRandom(self.indices(&op.operands)?));
                return Ok(true);
            }
            _ => return Ok(false),
        };
        self.bind(self.result(op)?, slot)?;
        Ok(true)
    }

    fn element_named(&self, op: &Operation, name: &str) -> Lowered<Element> {
        match op.attribute(name) {
            Some(Attribute::Type(ty)) => Element::of(self.module, ty, self.site),
            _ => Err(self.malformed(op)),
        }
    }

    /// The first operand goes into the lowest bits.
    fn pack(&mut self, op: &Operation) -> Lowered<Slot> {
        let (ty, narrow) = (self.result_type(op)?, self.element_named(op, "target_type")?);
        let parts = self.tiles(&op.operands)?;
        self.require(op, parts.len() * narrow.bits() as usize == ty.element.bits() as usize)?;
        let mut packed = None;
        for (part, shift) in parts.iter().zip((0..).step_by(narrow.bits() as usize)) {
            self.require(
                op,
                part.ty.shape == ty.shape && part.ty.element.is_float() == narrow.is_float(),
            )?;
            let steps =
                [narrow.narrower(), narrow.encoder(), Some(Unary::ZeroExtend(narrow.bits()))];
            let field = steps.into_iter().fold(part.slot, |slot, step| self.unary(step, slot));
            let field = self.binary_with(Binary::ShiftLeft, field, shift);
            packed = Some(packed.map_or(field, |low| self.binary(Binary::Or, low, field)));
        }
        Ok(self.unary(ty.element.decoder(), packed.ok_or_else(|| self.malformed(op))?))
    }

    fn unpack(&mut self, op: &Operation) -> Lowered<Slot> {
        let ([packed], narrow) = (self.operands(op)?, self.element_named(op, "source_type")?);
        let shift = self.natural(op, "index")?.saturating_mul(narrow.bits());
        self.require(op, shift < packed.ty.element.bits())?;
        self.require(op, self.result_type(op)?.element.is_float() == narrow.is_float())?;
        let bits = self.unary(packed.ty.element.encoder(), packed.slot);
        let field = self.binary_with(Binary::ShiftRightUnsigned, bits, shift);
        Ok(self.unary(narrow.decoder(), field))
    }

    fn round_stochastically(&mut self, op: &Operation) -> Lowered<Slot> {
        let ([value, random], target) = (self.operands(op)?, self.result_type(op)?.element);
        self.require(op, value.ty.element == Element::F32 && value.ty.shape == random.ty.shape)?;
        let (format, to_integer) = match target {
            Element::Float(format) => (Some(format), None),
            Element::Int(bits) => (None, Some(Unary::FloatToSigned(bits))),
        };
        let rounded = self.binary(Binary::RoundStochastically(format), value.slot, random.slot);
        Ok(self.unary(to_integer, rounded))
    }
}
