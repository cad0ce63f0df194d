//! Extended-precision integer arithmetic (9.7.2).

use tilesim_isa::gpu::alu::{Comparison, IntOp, Number};

use super::arithmetic::counted;
use super::{Lowered, Lowering, Modifiers, Scalar, unknown_form, unsupported};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    /// `add.cc`, `addc` and their like. The manual has a difference leave a borrow, but the machine
    /// code keeps the adder's carry, which is its opposite. That shows where sums and differences mix.
    pub(super) fn with_carry(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let (sets, ty, multiplies) = (m.take("cc"), m.ty()?, name.starts_with("mad"));
        if ty.count != 1 || !matches!(ty.bits(), 16 | 32 | 64) {
            return unknown_form();
        }
        let operands = counted(operands, 3 + usize::from(multiplies))?;
        let mut first = self.read(&operands[1], ty.bits())?;
        let second = self.read(&operands[operands.len() - 1], ty.bits())?;
        if multiplies {
            let high = if ty.is_signed() { IntOp::MulHighSigned } else { IntOp::MulHighUnsigned };
            let (op, factor) = (
                m.require(&[("lo", IntOp::Mul), ("hi", high)])?,
                self.read(&operands[2], ty.bits())?,
            );
            first = self.builder.int(op, first, factor);
        }
        let subtracts = name.starts_with("sub");
        let incoming = match name.ends_with('c').then(|| self.carry_flag()) {
            None => None,
            Some(None) => {
                return unsupported(
                    "a carry flag from another inline assembly, or from before a label in one",
                );
            }
            Some(Some(carry)) => {
                let owed = if subtracts { self.builder.not(carry) } else { carry };
                Some(self.builder.resize(owed, ty.bits()))
            }
        };
        let op = if subtracts { IntOp::Sub } else { IntOp::Add };
        // The manual has no `.sat` here. `ptxas` drops it from `madc`, and keeps it in the others.
        if !sets && ty.number == Number::Signed(32) && m.take("sat") && !multiplies {
            self.builder.stand_ins.mark(format!("{name}.sat"), self.builder.site);
            let mut exact = self.builder.resize_signed(first, 64);
            for term in std::iter::once(second).chain(incoming) {
                let term = self.builder.resize_signed(term, 64);
                exact = self.builder.int(op, exact, term);
            }
            let clamped = self.builder.convert_saturating(exact, Number::Signed(64), ty.number);
            return self.write(&operands[0], clamped);
        }
        let (mut result, mut carry) = (first, self.builder.constant(0, 1));
        for term in std::iter::once(second).chain(incoming) {
            let next = self.builder.int(op, result, term);
            let smaller = if subtracts { result } else { next };
            let wraps = self.builder.compare(Comparison::LessUnsigned, smaller, term);
            (result, carry) = (next, self.builder.int(IntOp::Or, carry, wraps));
        }
        if sets {
            let carry = if subtracts { self.builder.not(carry) } else { carry };
            let kept = self.guard.and_then(|guard| Some((guard, self.carry_flag()?)));
            self.carry =
                Some(kept.map_or(carry, |(guard, old)| self.builder.select(guard, carry, old)));
        }
        self.write(&operands[0], result)
    }

    fn carry_flag(&mut self) -> Option<Scalar> {
        self.carry.or_else(|| Some(self.builder.snapshot(self.carry_home?)))
    }
}
