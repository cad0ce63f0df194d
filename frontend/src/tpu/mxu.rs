//! A matrix unit that the kernel drives by itself: its results go to a FIFO, or to accumulators.

use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::tpu::{Matmul, MxuQueue, Op, Slot};

use super::Lowered;
use super::builder::Builder;
use super::types::Element;
use crate::mlir::{Attribute, Operation};

/// The unit multiplies `float32` as `bfloat16`.
fn operand_format(element: Element) -> Dtype {
    format(if element == Element::F32 { Element::Float(Float::Bf16) } else { element })
}

fn format(element: Element) -> Dtype {
    match element {
        Element::Int(bits) => Dtype::Int(bits as u8),
        Element::Float(format) => Dtype::Float(format),
    }
}

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn matrix_unit(&mut self, op: &Operation) -> Lowered<bool> {
        match op.name {
            "tpu.matmul_push_rhs" => self.push_rhs(op)?,
            "tpu.matmul_lhs_fifo" | "tpu.matmul_acc_lhs" => {
                let (queue, (mut value, element)) = (self.results(op)?, self.multiply_lhs(op)?);
                if let MxuQueue::Accumulator { .. } = queue {
                    let before = self.pop(queue, format(element), self.lanes(value));
                    value = self.add(element, value, before);
                }
                self.emit(Op::MxuPush { queue, value, format: format(element) });
            }
            "tpu.matmul_pop_fifo" | "tpu.matmul_pop" => {
                let (queue, ty) = (self.results(op)?, self.result_type(op)?);
                let slot = self.pop(queue, format(ty.element), ty.lanes());
                self.bind(self.result(op)?, slot)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn results(&self, op: &Operation) -> Lowered<MxuQueue> {
        let unit = self.natural(op, "mxu_index")?;
        if op.name.ends_with("_fifo") {
            return Ok(MxuQueue::Results { unit });
        }
        // Eight rows take two registers, and which columns each has is not published.
        match self.natural(op, "acc")? {
            address if address.is_multiple_of(2) => Ok(MxuQueue::Accumulator { unit, address }),
            _ => Err(self.unsupported("an accumulator at an odd address")),
        }
    }

    fn pop(&mut self, queue: MxuQueue, format: Dtype, lanes: usize) -> Slot {
        let result = self.new_slot(lanes);
        self.emit(Op::MxuPop { result, queue, format });
        result
    }

    fn push_rhs(&mut self, op: &Operation) -> Lowered {
        let [rhs] = self.operands(op)?;
        let transposes = op.attribute("transpose").is_some_and(Attribute::is_set);
        let value = self.transpose(op, &rhs, if transposes { &[1, 0] } else { &[0, 1] })?;
        let (unit, register) =
            (self.natural(op, "mxu_index")?, self.natural(op, "staging_register")?);
        let (queue, format) = (MxuQueue::Staged { unit, register }, operand_format(rhs.ty.element));
        self.emit(Op::MxuPush { queue, value, format });
        Ok(())
    }

    /// The left operand decides the type and the shape of the right one.
    fn multiply_lhs(&mut self, op: &Operation) -> Lowered<(Slot, Element)> {
        let ([lhs], unit) = (self.operands(op)?, self.natural(op, "mxu_index")?);
        let (&[m, k @ ..=0xffff], element) = (&lhs.ty.shape[..], lhs.ty.element) else {
            return Err(self.malformed(op));
        };
        let n = if element.bits() < 8 { k.div_ceil(2) } else { k };
        let (queue, format) = (MxuQueue::Loaded { unit }, operand_format(element));
        if op.attribute("load_staged_rhs").is_some() {
            let register = self.natural(op, "load_staged_rhs")?;
            let value = self.pop(MxuQueue::Staged { unit, register }, format, k * n);
            self.emit(Op::MxuPush { queue, value, format });
        }
        let loaded = self.pop(queue, format, k * n);
        let integer = !element.is_float();
        let pushed = if format == operand_format(Element::F32) { Element::F32 } else { element };
        let matmul = Matmul { m, k, n, rhs_transposed: false, integer };
        let product = self.product(op, matmul, [(lhs.slot, element), (loaded, pushed)], m * n)?;
        Ok((product, if integer { Element::Int(32) } else { Element::F32 }))
    }
}
