//! Inline PTX: its constraints, and its operands as registers.

use std::rc::Rc;

use super::{Lowered, Lowering, Refusal, Scalar, attribute, invalid, layout, unsupported};
use crate::gpu::ptx::{Argument, lower_inline};
use crate::legality::Reason;
use crate::mlir::{Attribute, Operation, Type};
use crate::ptx::{Statement, parse_statements};

impl Lowering<'_, '_> {
    pub(super) fn inline_asm(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let text = attribute(op, "asm_string", Attribute::string)?;
        let constraints = attribute(op, "constraints", Attribute::string)?;
        let result_types = match op.results.first().map(|&result| self.module.type_of(result)) {
            None | Some(Type::Other("!llvm.void")) => &[],
            Some(Type::Struct(fields)) => &fields[..],
            Some(single) => std::slice::from_ref(single),
        };
        let result_widths: Vec<Vec<u32>> =
            result_types.iter().map(layout::widths).collect::<Lowered<_>>()?;
        let mut arguments = Vec::new();
        for widths in &result_widths {
            arguments.push(Argument::Output { bits: register_bits(widths.iter().copied())? });
        }
        let (outputs, inputs): (Vec<&str>, Vec<&str>) = constraints
            .split(',')
            .map(str::trim)
            .filter(|constraint| !constraint.is_empty() && !constraint.starts_with('~'))
            .partition(|constraint| constraint.starts_with('='));
        if (outputs.len(), inputs.len()) != (result_widths.len(), op.operands.len()) {
            return invalid("the constraints do not fit the operands and results");
        }
        for (constraint, &operand) in inputs.into_iter().zip(&op.operands) {
            let leaves = self.leaves(operand)?;
            let value = self
                .builder
                .regroup(&leaves, [register_bits(leaves.iter().map(|leaf| leaf.bits))?])[0];
            match constraint.parse::<usize>() {
                Ok(output) if output < outputs.len() => arguments[output] = Argument::Tied(value),
                Ok(output) => {
                    return invalid(format!(
                        "an operand is tied to output {output}, which does not exist"
                    ));
                }
                Err(_) => {}
            }
            arguments.push(Argument::Input(value));
        }
        let statements = self.parse_assembly(&text, true)?;
        let outputs = lower_inline(&mut self.builder, &statements, &arguments)?;
        self.builder.note_assembled(&outputs);
        Ok(outputs
            .into_iter()
            .zip(result_widths)
            .flat_map(|(output, widths)| self.builder.regroup(&[output], widths))
            .collect())
    }

    /// For PTX that stands for another operation.
    pub(super) fn assemble(&mut self, text: &str, arguments: &[Argument]) -> Lowered<Vec<Scalar>> {
        let statements = self.parse_assembly(text, false)?;
        lower_inline(&mut self.builder, &statements, arguments)
    }

    fn parse_assembly(&mut self, text: &str, reaches_ptxas: bool) -> Lowered<Rc<[Statement]>> {
        if let Some(statements) = self.assemblies.get(text) {
            return Ok(statements.clone());
        }
        // A label's scope is its own assembly here, so LLVM's unique suffix can be anything.
        let parsed = parse_statements(&text.replace("${:uid}", "0"))
            .or_else(|error| invalid(error.to_string()))?;
        if reaches_ptxas {
            self.judge.assembly(&parsed).map_err(|reason| match reason {
                Reason::Malformed(cause) => Refusal::Invalid(cause),
                Reason::Lacked(cause) => Refusal::Assembler(cause),
            })?;
        }
        Ok(self.assemblies.entry(text.to_owned()).or_insert(Rc::from(parsed)).clone())
    }
}

fn register_bits(widths: impl Iterator<Item = u32>) -> Lowered<u32> {
    match widths.sum() {
        bits @ 1..=64 => Ok(bits),
        bits => unsupported(format!("an operand of inline assembly with {bits} bits")),
    }
}
