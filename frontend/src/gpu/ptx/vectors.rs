//! Registers of vector types (5.4.2, 6.4.3). Each element is a register of its own.

use super::operands::vector_of;
use super::scopes::Symbol;
use super::{Lowered, Lowering, Modifiers, operands_of};
use crate::gpu::builder::SPECIAL_VECTORS;
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    /// The operands with `{v.x, v.y}` for each vector `v`, if there may be one.
    pub(super) fn with_vectors_spelt_out(&self, operands: &[Operand]) -> Option<Vec<Operand>> {
        let is_special =
            |it: &Operand| matches!(it, Operand::Name(name) if is_special_vector(name));
        let may_have_any =
            self.scopes.has_vectors || (operands.len() == 2 && is_special(&operands[1]));
        may_have_any.then(|| self.spelt_out(operands))
    }

    fn spelt_out(&self, operands: &[Operand]) -> Vec<Operand> {
        let spell = |operand: &Operand| match operand {
            Operand::Name(name) => {
                let length = match self.scopes.find(name) {
                    Some(Symbol::Vector { length, .. }) => length,
                    None if is_special_vector(name) => 4,
                    _ => return operand.clone(),
                };
                let suffixes = "xyzw".chars().take(length);
                Operand::Vector(suffixes.map(|it| Operand::Name(format!("{name}.{it}"))).collect())
            }
            Operand::Vector(parts) => Operand::Vector(self.spelt_out(parts)),
            Operand::Address(parts) => Operand::Address(self.spelt_out(parts)),
            other => other.clone(),
        };
        operands.iter().map(spell).collect()
    }

    /// `mov.v2` and `mov.v4`. All elements are read before any is written.
    pub(super) fn move_vector(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (length, ty) = (m.count('v').unwrap_or(1), m.ty()?);
        let [dst, src] = operands_of(operands)?;
        vector_of(dst, length).and(vector_of(src, length))?;
        let parts = self.read_parts(src, ty)?;
        self.write_parts(dst, &parts, ty)
    }
}

fn is_special_vector(name: &str) -> bool {
    name.strip_prefix('%').is_some_and(|name| SPECIAL_VECTORS.contains(&name))
}
