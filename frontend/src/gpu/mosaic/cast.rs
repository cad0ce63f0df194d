//! `builtin.unrealized_conversion_cast`, with which Mosaic joins its dialects.

use super::{Lowered, Lowering, Scalar, layout};
use crate::mlir::{Operation, Type, Value};

impl<'m, 't> Lowering<'m, 't> {
    /// A cast that means nothing by itself leaves its results without a value. It is either never
    /// used or undone by a later one.
    pub(super) fn unrealized_cast(&mut self, op: &'m Operation<'t>) -> Lowered {
        self.casts.extend(op.results.iter().map(|&result| (result, op)));
        if let Some(originals) = self.undone_cast(op) {
            for (result, original) in op.results.iter().zip(originals) {
                self.values[result.index()] = self.values[original.index()].clone();
                match self.casts.get(original).copied() {
                    Some(earlier) => self.casts.insert(*result, earlier),
                    None => self.casts.remove(result),
                };
            }
        } else if let (&[source], &[result]) = (&op.operands[..], &op.results[..]) {
            self.values[result.index()] = self.reinterpret(source, result).map(Into::into);
        }
        Ok(())
    }

    /// The values of the result types from which a chain of casts led to `op`'s operands.
    fn undone_cast(&self, op: &'m Operation<'t>) -> Option<&'m [Value]> {
        let types = |values: &'m [Value]| values.iter().map(|&value| self.module.type_of(value));
        let mut values = &op.operands[..];
        while !types(values).eq(types(&op.results)) {
            let earlier = self.casts.get(values.first()?)?;
            if earlier.results.len() != values.len() {
                return None;
            }
            values = &earlier.operands;
        }
        Some(values)
    }

    fn reinterpret(&mut self, source: Value, result: Value) -> Option<Vec<Scalar>> {
        let (from, to) = (self.module.type_of(source), self.module.type_of(result));
        let leaves = self.leaves(source).ok()?;
        let leaves = match (from, to) {
            (Type::Array(..), Type::Pointer(0)) => return self.pass_by_value(&leaves),
            (_, Type::Other("!gpu.async.token")) => Vec::new(),
            (Type::MemRef(_), Type::Pointer(_)) => vec![self.first_element(source).ok()?],
            (Type::Pointer(_), Type::MemRef(_)) => {
                vec![leaves[0], leaves[0], self.builder.constant(0, 64)]
            }
            (Type::MemRef(from), Type::MemRef(to)) if from.shape == to.shape => leaves.to_vec(),
            (Type::MemRef(_), Type::Struct(_)) | (Type::Struct(_), Type::MemRef(_)) => {
                leaves.to_vec()
            }
            _ => return None,
        };
        leaves.iter().map(|leaf| leaf.bits).eq(layout::widths(to).ok()?).then_some(leaves)
    }
}
