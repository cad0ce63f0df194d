//! The mark that the JAX hook leaves where a kernel enters a `run_scoped`.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::tcgen05::TMEM_COLUMNS;

use super::{Lowered, Lowering, attribute, invalid};
use crate::mlir::Operation;

/// Its value is the start and end of the scope's dynamic shared memory, then of its tensor memory.
pub(super) const SCOPE_MARK: &str = "tilesim.scope";

impl Lowering<'_, '_> {
    pub(super) fn enter_scope(&mut self, op: &Operation) -> Lowered {
        let bounds: [u32; 4] = attribute(op, SCOPE_MARK, |value| {
            let bounds = value.integers()?.into_iter().map(|bound| bound.try_into().ok());
            bounds.collect::<Option<Vec<u32>>>()?.try_into().ok()
        })?;
        let [start, end] = [bounds[0], bounds[1]].map(|at| DYNAMIC_SHARED_START.saturating_add(at));
        let (shape, tensor) = (self.builder.shape, bounds[2]..bounds[3]);
        if start > end || tensor.start > tensor.end || tensor.end > TMEM_COLUMNS {
            return invalid(format!("`{SCOPE_MARK}` is not a part of the block's memory"));
        }
        // A peer may rightly copy into a buffer before its owner has entered the scope.
        if shape.blocks_per_cluster() == 1 {
            self.builder.emit(Op::Barrier(BarrierOp::EnterScope { shared: start..end, tensor }));
        }
        Ok(())
    }
}
