//! The mark that the JAX hook leaves where the lowering takes a value for a multiple of another.

use tilesim_isa::gpu::{Claim, Op};

use super::{Lowered, Lowering, attribute, flag, operands};
use crate::mlir::Operation;

/// Its value is the divisor, and the operation's one operand is the multiple.
pub(super) const MULTIPLE_MARK: &str = "tilesim.multiple_of";
/// Beside it, this says that the operand is the start of a tiled copy.
const TILED_COPY_MARK: &str = "tilesim.tiled_copy";

impl Lowering<'_, '_> {
    pub(super) fn require_multiple(&mut self, op: &Operation) -> Lowered {
        let of =
            attribute(op, MULTIPLE_MARK, |it| it.integer()?.try_into().ok().filter(|&of| of > 0))?;
        let claim = if flag(op, TILED_COPY_MARK) { Claim::TiledCopy } else { Claim::Promise };
        let value = self.scalar(operands::<1>(op)?[0])?;
        let value = self.builder.resize_signed(value, 64).reg;
        self.builder.emit(Op::RequireMultiple { value, of, claim });
        Ok(())
    }
}
