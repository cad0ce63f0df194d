//! `alloca`, `stacksave` and `stackrestore` (9.7.17).

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::stack::StackOp;

use super::{Builder, Lowered, Lowering, Modifiers, Scalar, invalid};
use crate::ptx::Operand;

const LEAST_ALIGNMENT: u32 = 8;

impl Lowering<'_, '_> {
    pub(super) fn stack(&mut self, name: &str, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let bits = m.require(&[("u32", 32), ("u64", 64)])?;
        match (name, operands) {
            ("alloca", [dst, bytes, rest @ ..]) if rest.len() < 2 => {
                let alignment: u32 = rest.first().map_or(Ok(1), |it| self.small_immediate(it))?;
                if !alignment.is_power_of_two() {
                    return invalid("an alignment must be a power of two");
                }
                let bytes = self.read(bytes, bits)?;
                let address = self.builder.allocate(self.guard, bytes, alignment, true);
                self.write(dst, address)
            }
            ("stacksave", [dst]) => {
                let pointer = self.builder.save_stack();
                self.write(dst, pointer)
            }
            ("stackrestore", [pointer]) => {
                let pointer = self.reg(pointer, bits)?;
                self.emit(Op::Stack(StackOp::Restore { pointer }))
            }
            _ => invalid("wrong number of operands"),
        }
    }
}

impl Builder {
    /// Returns the local address.
    pub fn allocate(
        &mut self,
        guard: Option<Scalar>,
        bytes: Scalar,
        alignment: u32,
        is_unwritten: bool,
    ) -> Scalar {
        let (address, alignment) = (self.fresh(32), alignment.max(LEAST_ALIGNMENT));
        let (dst, bytes) = (address.reg, bytes.reg);
        self.emit_if(guard, Op::Stack(StackOp::Allocate { dst, bytes, alignment, is_unwritten }));
        address
    }

    pub fn save_stack(&mut self) -> Scalar {
        let pointer = self.fresh(32);
        self.emit(Op::Stack(StackOp::Save { dst: pointer.reg }));
        pointer
    }

    pub fn restore_stack(&mut self, pointer: Scalar) {
        self.emit(Op::Stack(StackOp::Restore { pointer: pointer.reg }));
    }
}
