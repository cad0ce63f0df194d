//! Loads, stores and stack allocations of any type, on the device or the host.

use tilesim_isa::gpu::address::LOCAL_WINDOW;
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::semantics::Semantics;
use tilesim_isa::gpu::{Address, LocalArray, Space};

use super::host::Stage;
use super::{Lowered, Lowering, Scalar, layout, unsupported};
use crate::mlir::{Region, Type, Value};

/// The widest access that the device compiler makes of a longer one.
const PIECE_BYTES: usize = 16;
use crate::gpu::MAX_LOCAL_BYTES;

#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub space: Space,
    pub address: Scalar,
}

impl Lowering<'_, '_> {
    pub(super) fn load(
        &mut self,
        pointer: Pointer,
        ty: &Type,
        alignment: u64,
        semantics: Semantics,
    ) -> Lowered<Vec<Scalar>> {
        let (widths, bytes) = (layout::widths(ty)?, stored_bytes(ty)?);
        let mut parts = Vec::new();
        if self.host.stage == Stage::Kernel {
            for (address, transfer) in self.pieces(pointer, bytes, alignment, semantics) {
                parts.extend(self.builder.load(None, address, transfer));
            }
        } else {
            let address = self.host_value(pointer.address)?;
            parts.extend(
                self.host
                    .bytes(address, bytes)?
                    .iter()
                    .map(|&byte| self.builder.constant(byte.into(), 8)),
            );
        }
        Ok(self.builder.regroup(&parts, widths))
    }

    /// Returns the operation's results, of which there are none.
    pub(super) fn store(
        &mut self,
        pointer: Pointer,
        value: Value,
        alignment: u64,
        semantics: Semantics,
    ) -> Lowered<Vec<Scalar>> {
        let (leaves, bytes) = (self.leaves(value)?, stored_bytes(self.module.type_of(value))?);
        if self.host.stage == Stage::Kernel {
            let words = self.builder.words(&leaves);
            for ((address, transfer), words) in self
                .pieces(pointer, bytes, alignment, semantics)
                .into_iter()
                .zip(words.chunks(PIECE_BYTES / 4))
            {
                self.builder.store(None, address, transfer, words);
            }
        } else {
            let address = self.host_value(pointer.address)?;
            for (offset, byte) in
                self.builder.regroup(&leaves, (0..bytes).map(|_| 8)).into_iter().enumerate()
            {
                self.host.bytes(address.wrapping_add(offset as u64), 1)?[0] =
                    self.host_value(byte)? as u8;
            }
        }
        Ok(Vec::new())
    }

    fn pieces(
        &mut self,
        pointer: Pointer,
        bytes: usize,
        alignment: u64,
        semantics: Semantics,
    ) -> Vec<(Address, Transfer)> {
        let piece = |offset: usize| {
            let Scalar { reg, origin, .. } =
                self.builder.int_with(IntOp::Add, pointer.address, offset as u64);
            let bytes = (bytes - offset).min(PIECE_BYTES) as u8;
            let alignment = 1 << bytes.ilog2().min(alignment.trailing_zeros());
            (
                Address::new(pointer.space, reg, origin),
                Transfer { semantics, ..Transfer::weak(bytes, alignment) },
            )
        };
        (0..bytes).step_by(PIECE_BYTES).map(piece).collect()
    }

    /// Returns a generic address.
    pub(super) fn allocate_on_stack(&mut self, bytes: u64) -> Lowered<Scalar> {
        let address = if self.host.stage == Stage::Kernel {
            let start = u64::from(self.local_bytes).next_multiple_of(PIECE_BYTES as u64);
            if start.saturating_add(bytes) > MAX_LOCAL_BYTES {
                return unsupported(format!(
                    "more than {MAX_LOCAL_BYTES} bytes of stack per thread"
                ));
            }
            self.local_bytes = (start + bytes) as u32;
            let name = format!("the local array at byte {start} of the stack");
            let array = LocalArray { name, start: start as u32, bytes: bytes as u32 };
            LOCAL_WINDOW + u64::from(self.builder.local_arrays.address_of(array))
        } else {
            self.host.allocate(bytes)?
        };
        Ok(self.builder.constant(address, 64))
    }

    /// Mosaic keeps barrier phases in such allocations, and touches them at every wait.
    pub(super) fn find_register_allocas(&mut self, region: &Region) {
        for op in &region.operations {
            if let ("memref.alloca", &[result]) = (op.name, &op.results[..])
                && matches!(self.module.type_of(result), Type::MemRef(memref) if memref.shape.is_empty())
            {
                self.register_allocas.insert(result, None);
            }
            for (position, operand) in op.operands.iter().enumerate() {
                if !matches!((op.name, position), ("memref.load", 0) | ("memref.store", 1)) {
                    self.register_allocas.remove(operand);
                }
            }
            op.regions.iter().for_each(|inner| self.find_register_allocas(inner));
        }
    }
}

fn stored_bytes(ty: &Type) -> Lowered<usize> {
    // This refuses the types whose layout has padding.
    layout::stride_bytes(ty)?;
    Ok(layout::widths(ty)?.into_iter().sum::<u32>().div_ceil(8) as usize)
}
