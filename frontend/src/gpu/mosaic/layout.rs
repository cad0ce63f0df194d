//! How a type is spread over scalars, and over memory.
//!
//! A vector is its elements and an aggregate its fields. A memref is the fields of LLVM's
//! descriptor: two pointers, the offset, the sizes and the strides.

use tilesim_isa::gpu::Space;

use super::{Lowered, unsupported};
use crate::mlir::{MemRef, Type};

const MAX_LEAVES: usize = 1 << 18;

pub(super) fn pointer_space(address_space: u32) -> Lowered<Space> {
    match address_space {
        0 | 1 | 4 => Ok(Space::Generic),
        3 | 7 => Ok(Space::Shared),
        5 => Ok(Space::Local),
        _ => unsupported(format!("accesses to LLVM's address space {address_space}")),
    }
}

pub(super) fn memref_space(memref: &MemRef) -> Lowered<Space> {
    match memref.attributes[..] {
        [] | ["#gpu.address_space<global>"] => Ok(Space::Generic),
        ["#gpu.address_space<workgroup>" | "#mosaic_gpu.smem_cluster"] => Ok(Space::Shared),
        _ => unsupported(format!("memrefs with {}", memref.attributes.join(", "))),
    }
}

pub(super) fn pointer_bits(space: Space) -> u32 {
    if space == Space::Generic { 64 } else { 32 }
}

/// The width of a type that is one scalar.
pub(super) fn scalar_bits(ty: &Type) -> Lowered<u32> {
    Ok(match ty {
        Type::Int(bits @ ..=64) => *bits,
        Type::Index => 64,
        Type::Float(format) => format.bits(),
        // Address space 6 is tensor memory.
        Type::Pointer(6) => 32,
        Type::Pointer(space) => pointer_bits(pointer_space(*space)?),
        Type::Other(name) if name.starts_with("!mosaic_gpu.barrier") => 64,
        other => return unsupported(format!("values of type {other}")),
    })
}

/// The width of each of a value's scalars.
pub(super) fn widths(ty: &Type) -> Lowered<Vec<u32>> {
    let repeated = |count: u64, once: Vec<u32>| match usize::try_from(count) {
        Ok(count) if count.saturating_mul(once.len()) <= MAX_LEAVES => Ok(once.repeat(count)),
        _ => unsupported(format!("values as large as {ty}")),
    };
    match ty {
        Type::Vector(shape, element) => repeated(element_count(shape), vec![scalar_bits(element)?]),
        Type::Array(length, element) => repeated(*length, widths(element)?),
        Type::Struct(fields) => fields
            .iter()
            .try_fold(Vec::new(), |all, field| repeated(1, [all, widths(field)?].concat())),
        Type::MemRef(memref) => {
            let pointers = [pointer_bits(memref_space(memref)?); 2];
            Ok(pointers
                .into_iter()
                .chain(std::iter::repeat_n(64, 1 + 2 * memref.shape.len()))
                .collect())
        }
        Type::Other("!llvm.void" | "!gpu.async.token") => Ok(Vec::new()),
        scalar => Ok(vec![scalar_bits(scalar)?]),
    }
}

pub(super) fn element_count(shape: &[u64]) -> u64 {
    shape.iter().copied().fold(1, u64::saturating_mul)
}

/// The distance between neighbours in an array of `ty`, as LLVM lays it out.
pub(super) fn stride_bytes(ty: &Type) -> Lowered<u64> {
    match ty {
        Type::Array(length, element) => Ok(length.saturating_mul(stride_bytes(element)?)),
        Type::Struct(_) | Type::MemRef(_) | Type::Pointer(3..) => {
            unsupported(format!("{ty} in memory"))
        }
        _ => {
            Ok(widths(ty)?.into_iter().map(u64::from).sum::<u64>().div_ceil(8).next_power_of_two())
        }
    }
}
