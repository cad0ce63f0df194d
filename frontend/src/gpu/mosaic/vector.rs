//! The `vector` dialect. A thread's vectors are short, and moving their elements emits nothing.

use tilesim_isa::gpu::alu::Comparison;

use super::{
    Lowered, Lowering, Scalar, attribute, exactly, invalid, operands, unknown, unsupported,
};
use crate::mlir::{Attribute, Operation, Type};

impl Lowering<'_, '_> {
    pub(super) fn vector(&mut self, name: &str, op: &Operation) -> Lowered<Vec<Scalar>> {
        match name {
            "load" => return self.memref_load(op),
            "store" => return self.memref_store(op),
            "bitcast" => return self.bitcast(op),
            "shape_cast" | "from_elements" | "to_elements" => return self.all_leaves(&op.operands),
            _ => {}
        }
        let mut types =
            op.operands.iter().chain(&op.results).map(|&value| self.module.type_of(value));
        if let Some(ty) = types.find(|ty| matches!(ty, Type::Vector(shape, _) if shape.len() > 1)) {
            return unsupported(format!("the operation `{}` on a {ty}", op.name));
        }
        let Some(&first) = op.operands.first() else { return unknown(op) };
        let source = self.leaves(first)?;
        let count = self.result_widths(op)?.len();
        let out_of_range = || invalid("a position is out of range");
        match name {
            "broadcast" | "splat" => Ok(source.iter().cycle().take(count).copied().collect()),
            "extract" => match self.position(op, 1)? {
                Some(index) => Ok(vec![self.element_at(&source, index)?]),
                None => Ok(source.to_vec()),
            },
            "insert" => match (self.position(op, 2)?, op.operands.get(1)) {
                (Some(index), Some(&into)) => {
                    Ok(self.with_element_at(&self.leaves(into)?, index, self.scalar(first)?))
                }
                _ => Ok(source.to_vec()),
            },
            "extract_strided_slice" => {
                let slice = source.get(slice_start(op)?..).and_then(|rest| rest.get(..count));
                slice.map_or_else(out_of_range, |slice| Ok(slice.to_vec()))
            }
            "insert_strided_slice" => {
                let mut result = self.leaves(operands::<2>(op)?[1])?.to_vec();
                let Some(slice) = result
                    .get_mut(slice_start(op)?..)
                    .and_then(|rest| rest.get_mut(..source.len()))
                else {
                    return out_of_range();
                };
                slice.copy_from_slice(&source);
                Ok(result)
            }
            "shuffle" => {
                let both = self.all_leaves(&op.operands)?;
                // A negative position asks for any value.
                let picked = attribute(op, "mask", Attribute::integers)?
                    .into_iter()
                    .map(|at| both.get(at.max(0) as usize).copied());
                picked.collect::<Option<_>>().map_or_else(out_of_range, Ok)
            }
            "interleave" => {
                let odd = self.leaves(operands::<2>(op)?[1])?;
                Ok(source.iter().zip(odd.iter()).flat_map(|(&even, &odd)| [even, odd]).collect())
            }
            _ => unknown(op),
        }
    }

    /// The index of an `extract` or an `insert`, whose dynamic one is operand number `dynamic`.
    fn position(&mut self, op: &Operation, dynamic: usize) -> Lowered<Option<Scalar>> {
        match (
            op.operands.get(dynamic),
            attribute(op, "static_position", Attribute::integers)?.first(),
        ) {
            (Some(&index), _) => self.scalar(index).map(Some),
            (None, index) => Ok(index.map(|&index| self.builder.constant(index as u64, 64))),
        }
    }

    pub(super) fn element_at(&mut self, elements: &[Scalar], index: Scalar) -> Lowered<Scalar> {
        let Some(&(mut result)) = elements.first() else { return invalid("the vector is empty") };
        if let Some(&element) = self.builder.known(index).and_then(|at| elements.get(at as usize)) {
            return Ok(element);
        }
        for (at, &element) in elements.iter().enumerate().skip(1) {
            let here = self.builder.compare_with(Comparison::Equal, index, at as u64);
            result = self.builder.select(here, element, result);
        }
        Ok(result)
    }

    pub(super) fn with_element_at(
        &mut self,
        elements: &[Scalar],
        index: Scalar,
        new: Scalar,
    ) -> Vec<Scalar> {
        let element = |(at, &old): (usize, &Scalar)| {
            let here = self.builder.compare_with(Comparison::Equal, index, at as u64);
            self.builder.select(here, new, old)
        };
        elements.iter().enumerate().map(element).collect()
    }
}

fn slice_start(op: &Operation) -> Lowered<usize> {
    Ok(exactly::<1, _>(&attribute(op, "offsets", Attribute::integers)?, "offset")?[0] as usize)
}
