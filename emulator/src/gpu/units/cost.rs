//! How many steps an instruction counts for besides its own, so that the step limit comes after about
//! the same time whatever a loop does. A step takes up to about 100 ns.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::wgmma::{Variant, WgmmaOp};

use crate::gpu::events::Extent;
use crate::gpu::machine::{Access, Route};

#[inline(always)]
pub fn of_access(by: Access, extent: &Extent) -> u64 {
    let steps = match extent {
        Extent::Bytes { count, .. } if by.atomic => 3 + count / 32,
        Extent::Bytes { count, .. } if by.route == Route::Generic => 1 + count / 32,
        Extent::Bytes { count, .. } => 1 + count / 256,
        Extent::Rows { places, .. } => {
            let bytes = places.lanes.count_ones() as usize * places.bytes;
            places.count() + if by.route == Route::Generic { bytes / 32 } else { bytes / 256 }
        }
        Extent::Scattered { lanes, .. } => lanes.count_ones() as usize / 2,
        Extent::MatrixRows { rows, .. } => rows.count_ones() as usize,
        Extent::Pieces(pieces) => pieces.lanes.count_ones() as usize,
        // These two stand for an MMA's arithmetic as well.
        Extent::Chunks { footprint, .. } => footprint.chunks().len() / 8,
        Extent::Tmem { lanes, columns, .. } => lanes.len() * columns.len() / 64,
    };
    steps as u64
}

/// Apart from its accesses.
#[inline]
pub fn of_instruction(op: &Op, lanes: u32) -> u64 {
    match op {
        // A sparse one is a step for each row.
        Op::MmaSync(mma) if mma.sparsity.is_some() => 256,
        Op::MmaSync(_) => 32,
        Op::Wgmma(WgmmaOp::Mma(mma)) if mma.variant != Variant::Dense => 16 * u64::from(mma.n),
        Op::Print { .. } | Op::PrintFromMemory(_) => 4 * u64::from(lanes.count_ones()),
        _ => 0,
    }
}
