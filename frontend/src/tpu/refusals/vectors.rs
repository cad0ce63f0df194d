//! Matmuls, reductions and the operations that move elements within registers.

use tilesim_isa::number::Float;

use super::elements::spelt;
use super::layout::{LANES, SUBLANES};
use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::{Attribute, Operation, Type, Value};

impl Compiler<'_, '_> {
    pub(super) fn vector_operation(&self, op: &Operation) -> Verdict {
        let lacks = |what: &str, value: Value| {
            let message =
                format!("this chip cannot {what} a vector of {}", spelt(self.element(value)));
            refuse(Refusal::new(message, "convert it to a 32-bit type first"))
        };
        match (op.name, &op.operands[..], &op.results[..]) {
            ("tpu.matmul", &[lhs, rhs, sum], _) => self.matmul(op, lhs, rhs, sum),
            ("tpu.dynamic_gather", &[source, indices], _) => self.gather(op, source, indices),
            ("vector.multi_reduction", &[source, _], _) if matches!(self.element(source), Type::Float(format) if format.bits() < 16) => {
                lacks("reduce", source)
            }
            ("tpu.reduce_index", &[source], _)
                if self.bits(source) == 16 && self.chip.generation < 6 =>
            {
                lacks("take the argmax or argmin of", source)
            }
            ("tpu.dynamic_rotate", &[source, _], _) if self.bits(source) == 1 => {
                lacks("roll", source)
            }
            ("tpu.dynamic_rotate", &[source, _], _) if self.vector_shape(source).len() == 1 => {
                refuse(Refusal::new(
                    "a vector of rank 1 cannot be rolled",
                    "give it a leading axis of size 1",
                ))
            }
            ("vector.extract", &[source], &[element])
                if self.vector_shape(element).is_empty()
                    && (2..32).contains(&self.bits(source))
                    && !self.indices.folds(source) =>
            {
                lacks("take a scalar from", source)
            }
            ("tpu.iota", _, &[result]) if self.bits(result) < 8 => refuse(Refusal::new(
                format!("this chip has no iota of {}", spelt(self.element(result))),
                "count in int32, and convert the result",
            )),
            ("tpu.vector_store", [value, ..], _) if self.columns.contains(value) => refuse(
                Refusal::new(
                    "this chip cannot store a reduction of the last axis as a row",
                    "reduce with `keepdims=True`, and store the result as a column",
                )
                .because("turning a column into a row takes a gather across sublanes"),
            ),
            _ => Ok(()),
        }
    }

    /// Follows a reduction of the last axis through elementwise operations.
    pub(super) fn track_columns(&mut self, op: &Operation) {
        let (Some(&source), &[result]) = (op.operands.first(), &op.results[..]) else { return };
        let shape = self.vector_shape(source);
        let is_column = match op.name {
            _ if self.chip.has_sublane_gather => false,
            "vector.multi_reduction" | "tpu.reduce_index" => {
                let axes = op.attribute("reduction_dims").and_then(Attribute::integers);
                let axes = axes.or_else(|| Some(vec![op.attribute("axis")?.integer()?]));
                matches!(shape, [.., rows, _] if *rows > 1)
                    && axes == Some(vec![shape.len() as i64 - 1])
            }
            "vector.shape_cast" | "tpu.reshape" => {
                self.columns.contains(&source) && shape.last() == self.vector_shape(result).last()
            }
            name if name.starts_with("arith.") || name.starts_with("math.") => {
                op.operands.iter().any(|operand| self.columns.contains(operand))
            }
            _ => false,
        };
        if is_column {
            self.columns.insert(result);
        }
    }

    fn matmul(&self, op: &Operation, lhs: Value, rhs: Value, sum: Value) -> Verdict {
        let types = [lhs, rhs].map(|operand| self.element(operand));
        let lacks = |why: &str, help: &str| {
            let ([lhs, rhs], sum) = (types.map(spelt), spelt(self.element(sum)));
            let message = format!("the matrix unit cannot multiply {lhs} by {rhs} into {sum}");
            refuse(Refusal::new(message, help).because(why))
        };
        let to_bfloat16 = "convert the operands to bfloat16, and sum in float32";
        let integers = types.iter().filter(|ty| matches!(ty, Type::Int(_))).count();
        let has = |format| types.contains(&&Type::Float(format));
        let is_exact =
            op.attribute("precision").and_then(Attribute::case).is_some_and(|case| case != "bf16");
        if (integers == 2) != matches!(self.element(sum), Type::Int(_)) {
            let wanted = if integers == 2 { "int32" } else { "float32" };
            let why = "two integer operands are summed as integers, and any others as floats";
            lacks(why, &format!("pass `preferred_element_type=jnp.{wanted}`"))
        } else if integers == 2 && !self.chip.has_narrow_matmuls {
            lacks("this generation has no integer matmul", to_bfloat16)
        } else if integers == 2 && (types[0] != types[1] || !matches!(self.bits(lhs), 4 | 8)) {
            lacks("integer operands must both have 8 bits, or both 4", "convert both to int8")
        } else if has(Float::E2m1) || types.contains(&&Type::Int(1)) || has(Float::F16) {
            lacks("the matrix unit does not support this format", to_bfloat16)
        } else if (has(Float::E4m3) || has(Float::E5m2)) && !self.chip.has_narrow_matmuls {
            lacks("this generation has no 8-bit float matmul", to_bfloat16)
        } else if is_exact && integers != 1 && [lhs, rhs].iter().any(|&v| self.bits(v) != 32) {
            lacks(
                "a precision above the default needs float32 operands",
                "convert both, or drop `precision`",
            )
        } else {
            Ok(())
        }
    }

    fn gather(&self, op: &Operation, source: Value, indices: Value) -> Verdict {
        let shape = self.vector_shape(source);
        let axes = op.attribute("dimensions").and_then(Attribute::integers).unwrap_or_default();
        let [axis] = axes[..] else { return Ok(()) };
        let (size, most, along_rows) = match (shape, shape.len() as i64 - axis) {
            ([.., size], 1) => (*size, LANES, false),
            ([.., size, _], 2) => (*size, SUBLANES * self.packing(source), true),
            _ => return Ok(()),
        };
        let (message, help) = if self.bits(source) != self.bits(indices) {
            ("a gather's indices and elements differ in width".to_owned(), "convert one of them")
        } else if size > most {
            let message =
                format!("a gather along {size} elements spans registers, which hold {most}");
            (message, "gather from each part, and combine the results with `jnp.where`")
        } else if along_rows && !self.chip.has_sublane_gather {
            (
                "this chip cannot gather along rows".to_owned(),
                "transpose, and gather along the last axis",
            )
        } else {
            return Ok(());
        };
        refuse(Refusal::new(message, help))
    }
}
