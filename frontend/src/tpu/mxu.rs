//! A matrix unit that the kernel drives by itself, on the chips that have a result FIFO.

use tilesim_isa::tpu::{Matmul, MxuQueue, Op, Slot};

use super::Lowered;
use super::builder::Builder;
use crate::mlir::{Attribute, Operation};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn matrix_unit(&mut self, op: &Operation) -> Lowered<bool> {
        match op.name {
            "tpu.matmul_push_rhs" => self.push_rhs(op)?,
            "tpu.matmul_lhs_fifo" => self.multiply_lhs(op)?,
            "tpu.matmul_pop_fifo" => {
                let (unit, ty) = (self.natural(op, "mxu_index")?, self.result_type(op)?);
                let slot = self.pop(MxuQueue::Results { unit }, ty.lanes());
                self.bind(self.result(op)?, slot)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn pop(&mut self, queue: MxuQueue, lanes: usize) -> Slot {
        let result = self.new_slot(lanes);
        self.emit(Op::MxuPop { result, queue });
        result
    }

    fn push_rhs(&mut self, op: &Operation) -> Lowered {
        let [rhs] = self.operands(op)?;
        let transposes = op.attribute("transpose").is_some_and(Attribute::is_set);
        let value = self.transpose(op, &rhs, if transposes { &[1, 0] } else { &[0, 1] })?;
        let mut ty = rhs.ty;
        ty.shape.rotate_left(transposes.into());
        if *self.pushed_rhs.get_or_insert_with(|| ty.clone()) != ty {
            return Err(self.unsupported("right operands of several types for the matrix units"));
        }
        let (unit, register) =
            (self.natural(op, "mxu_index")?, self.natural(op, "staging_register")?);
        self.emit(Op::MxuPush { queue: MxuQueue::Staged { unit, register }, value });
        Ok(())
    }

    fn multiply_lhs(&mut self, op: &Operation) -> Lowered {
        let ([lhs], unit) = (self.operands(op)?, self.natural(op, "mxu_index")?);
        let Some(rhs) = self.pushed_rhs.clone().filter(|rhs| rhs.element == lhs.ty.element) else {
            return Err(self.unsupported("a left operand before any right one of its type"));
        };
        let (&[m, depth], &[k, n]) = (&lhs.ty.shape[..], &rhs.shape[..]) else {
            return Err(self.malformed(op));
        };
        self.require(op, depth == k && m.checked_mul(n).is_some())?;
        if op.attribute("load_staged_rhs").is_some() {
            let register = self.natural(op, "load_staged_rhs")?;
            let value = self.pop(MxuQueue::Staged { unit, register }, rhs.lanes());
            self.emit(Op::MxuPush { queue: MxuQueue::Loaded { unit }, value });
        }
        let loaded = self.pop(MxuQueue::Loaded { unit }, rhs.lanes());
        let matmul = Matmul { m, k, n, rhs_transposed: false, integer: !rhs.element.is_float() };
        let value =
            self.product(op, matmul, [lhs.slot, loaded].map(|slot| (slot, rhs.element)), m * n)?;
        self.emit(Op::MxuPush { queue: MxuQueue::Results { unit }, value });
        Ok(())
    }
}
