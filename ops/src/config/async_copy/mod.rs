//! One `async_copy` of Mosaic GPU: a TMA copy between global and shared memory.

mod error;
mod plan;
mod repair;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::error::AsyncCopyError;
pub use self::plan::Plan;
use super::Check;
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;

/// A slice of a contiguous array in global memory, and its layout in shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AsyncCopy {
    /// Of the whole array, in elements and outermost first.
    pub gmem_shape: Vec<u64>,
    /// A number type whose width is a power of 2.
    pub dtype: Dtype,
    /// `None` indexes a dimension, which then is not in shared memory.
    pub slice_shape: Vec<Option<u64>>,
    /// Zeros by default. The slice may reach beyond the array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_start: Option<Vec<i64>>,
    /// In bytes. 16 means none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swizzle: Option<u64>,
    /// Tiles the last of the dimensions that are not indexed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiling: Option<Vec<u64>>,
    /// Permutes the dimensions after tiling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transpose: Option<Vec<usize>>,
    /// The tiled and transposed slice by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub smem_shape: Option<Vec<u64>>,
    /// By default, a load.
    #[serde(default)]
    pub direction: Direction,
    /// The blocks of the cluster. Each loads a part of the slice, for all of them.
    #[serde(default = "one_block")]
    pub collective_size: u64,
    /// Only for a store. Without it, the store overwrites.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reduction_op: Option<ReductionOp>,
}

fn one_block() -> u64 {
    1
}

/// Which way an [`AsyncCopy`] goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// A load. What lies outside the array reads as zeros.
    #[default]
    GmemToSmem,
    /// A store. What lies outside the array is skipped.
    SmemToGmem,
}

/// How a store combines with what global memory holds. `Min` and `Max` are for floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReductionOp {
    /// The sum, of `float32`, `float16`, `bfloat16`, or integers of 32 or 64 bits.
    Add,
    /// The smaller `float16` or `bfloat16`.
    Min,
    /// The larger `float16` or `bfloat16`.
    Max,
    /// The smaller integer of 32 or 64 bits, read as unsigned whatever its type.
    Umin,
    /// The larger integer of 32 or 64 bits, read as unsigned whatever its type.
    Umax,
    /// The smaller integer of 32 or 64 bits, read as signed whatever its type.
    Smin,
    /// The larger integer of 32 or 64 bits, read as signed whatever its type.
    Smax,
    /// `if old >= new { 0 } else { old + 1 }`, on 32 bits without a sign.
    Inc,
    /// `if old == 0 || old > new { new } else { old - 1 }`, on 32 bits without a sign.
    Dec,
    /// Bitwise, on integers of 32 or 64 bits.
    And,
    /// Bitwise, on integers of 32 or 64 bits.
    Or,
    /// Bitwise, on integers of 32 or 64 bits.
    Xor,
}

impl fmt::Display for ReductionOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl AsyncCopy {
    /// A plain load of the array's first corner.
    pub fn new(gmem_shape: &[u64], dtype: Dtype, slice_shape: &[u64]) -> AsyncCopy {
        AsyncCopy {
            gmem_shape: gmem_shape.to_vec(),
            dtype,
            slice_shape: slice_shape.iter().copied().map(Some).collect(),
            slice_start: None,
            swizzle: None,
            tiling: None,
            transpose: None,
            smem_shape: None,
            direction: Direction::GmemToSmem,
            collective_size: 1,
            reduction_op: None,
        }
    }

    /// The slice as it lies in shared memory: without indexed dimensions, tiled (rounding up) and
    /// transposed.
    pub fn transformed_shape(&self) -> Vec<u64> {
        let tiling = self.tiles();
        let mut shape = Vec::with_capacity(self.slice_shape.len() + tiling.len());
        shape.extend(self.slice_shape.iter().flatten());
        for (size, &tile) in shape.iter_mut().rev().zip(tiling.iter().rev()) {
            *size = u64::div_ceil(*size, tile.max(1));
        }
        shape.extend(tiling);
        match self.permutation() {
            [] => shape,
            order => order.iter().filter_map(|&axis| shape.get(axis).copied()).collect(),
        }
    }

    fn tiles(&self) -> &[u64] {
        self.tiling.as_deref().unwrap_or_default()
    }

    fn permutation(&self) -> &[usize] {
        self.transpose.as_deref().unwrap_or_default()
    }
}

impl Check for AsyncCopy {
    type Error = AsyncCopyError;

    fn check(&self, target: Target) -> Result<(), AsyncCopyError> {
        self.plan(target).map(drop)
    }

    fn repairs(&self, target: Target, error: &AsyncCopyError) -> Vec<AsyncCopy> {
        let mut repairs = self.candidates(error);
        repairs.retain(|repair| repair.check(target).as_ref() != Err(error));
        repairs
    }
}
