//! The rules of an async copy.

use super::ReductionOp;
use crate::config::spelling::{Mlir, Tuple};
use crate::config::{Class, Rule};
use tilesim_isa::number::Dtype;

/// A rule that an async copy breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AsyncCopyError {
    /// The target, named here, is not a GPU.
    #[error("Async copies need a GPU, but the target is {0}")]
    Target(&'static str),
    /// The target, named here, is a GPU from before Hopper.
    #[error("{0} has no TMA. It needs a Hopper GPU or a later one, such as h100.")]
    NoTma(&'static str),
    /// The fields do not describe one slice of one array.
    #[error("`{field}` {requirement}")]
    #[expect(missing_docs, reason = "the message explains the fields")]
    Malformed { field: &'static str, requirement: &'static str },
    /// The slice starts below 0 in a dimension that is not indexed.
    #[error("base must be non-negative, got {0}")]
    NegativeStart(i64),
    /// The buffer and its barrier do not fit in a block's shared memory.
    #[error(
        "Mosaic GPU kernel exceeds available shared memory: smem_bytes={bytes} > max_smem_bytes={limit}"
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    SmemLimit { bytes: u64, limit: u32 },
    /// TMA lacks this reduction for this type.
    #[error(
        "Reduction op {op} not supported by the TMA implementation for element type {}", Mlir(*dtype)
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    ReductionType { op: ReductionOp, dtype: Dtype },
    /// A store has a `collective_size` above 1.
    #[error("Only GMEM -> SMEM copies can be collective")]
    CollectiveStore,
    /// The slice does not hold whole tiles.
    #[error(
        "Expected GMEM slice shape {} suffix to be a multiple of tiling {}.\nIf you're using padded async copies, your slice might need to extend out of bounds of the GMEM buffer (OOB accesses will be skipped).",
        Tuple(slice),
        Tuple(tiling)
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    SliceTiling { slice: Vec<u64>, tiling: Vec<u64> },
    /// `smem_shape` is not that of the tiled and transposed slice.
    #[error(
        "Expected the SMEM reference to have the same shape as the transformed slice: {} != {}",
        Tuple(smem),
        Tuple(slice)
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    SmemShape { smem: Vec<u64>, slice: Vec<u64> },
    /// The array's rows are not a multiple of 16 bytes long.
    #[error(
        "async_copy requires all GMEM strides except the last one to be a multiple of 16 bytes"
    )]
    GmemStrides,
    /// A dimension of the array is larger than its tile, but no multiple of it.
    #[error(
        "When no rounding mode is specified, dimension {dimension} must have size smaller or a multiple of its tiling {tile}, but got {size}"
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    ArrayTiling { dimension: usize, tile: u64, size: u64 },
    /// The tensor map would have more than 5 dimensions.
    #[error("Async copies only support striding up to 5 dimensions")]
    Rank,
    /// The slice does not divide into equal, contiguous parts for the blocks.
    #[error(
        "None of the leading dimensions in the transformed slice shape {slice:?} is divisible by the collective size {blocks}"
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    CollectiveSplit { slice: Vec<u64>, blocks: u64 },
    /// A row of the box has this many bits, which is no multiple of 128.
    #[error(
        "Async copies require the number of bits copied along the last dimension to be divisible by 128, but got {0}"
    )]
    RowBits(u64),
    /// A row of the box is not exactly as wide as the swizzle.
    #[error(
        "Async copies with swizzle={swizzle} require the last dimension of the slice to be exactly {swizzle} bytes i.e.  {expected} elements, but got {actual} elements."
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    SwizzleWidth { swizzle: u64, expected: u64, actual: u64 },
    /// The box, given here, has more than 256 elements along a dimension.
    #[error(
        "Async copies only support copying <=256 elements along each dimension, got {}", Tuple(.0)
    )]
    BoxSize(Vec<u64>),
    /// Mosaic has no tensor map type for these elements.
    #[error("unsupported TMA dtype {}", Mlir(*.0))]
    Dtype(Dtype),
    /// The innermost dimension has this stride in elements, and not 1, as after a transpose.
    #[error(
        "TMA requires the stride of the last dimension after transforming the GMEM reference to be 1, but it is {0}."
    )]
    LastStride(u64),
    /// A load has a `reduction_op`.
    #[error("Only SMEM -> GMEM copies can have a reduction op")]
    ReducingLoad,
    /// No swizzle has this many bytes.
    #[error("The swizzle must be 16, 32, 64 or 128 bytes, but got {0}")]
    SwizzleSize(u64),
    /// `collective_size` is more blocks than a cluster can have.
    #[error("A cluster has at most {limit} blocks, but the collective size is {blocks}")]
    #[expect(missing_docs, reason = "the message explains the fields")]
    ClusterSize { blocks: u64, limit: u32 },
}

impl Rule for AsyncCopyError {
    fn class(&self) -> Class {
        match self {
            AsyncCopyError::ReducingLoad => Class::AssertionError,
            _ => Class::ValueError,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Target(_) => "copy-target",
            Self::NoTma(_) => "copy-needs-tma",
            Self::Malformed { .. } => "copy-malformed",
            Self::NegativeStart(_) => "negative-start",
            Self::SmemLimit { .. } => "copy-smem-limit",
            Self::ReductionType { .. } => "reduction-type",
            Self::CollectiveStore => "collective-store",
            Self::SliceTiling { .. } => "slice-tiling",
            Self::SmemShape { .. } => "smem-shape",
            Self::GmemStrides => "gmem-strides",
            Self::ArrayTiling { .. } => "array-tiling",
            Self::Rank => "copy-rank",
            Self::CollectiveSplit { .. } => "collective-split",
            Self::RowBits(_) => "row-bits",
            Self::SwizzleWidth { .. } => "swizzle-width",
            Self::BoxSize(_) => "box-size",
            Self::Dtype(_) => "copy-dtype",
            Self::LastStride(_) => "last-stride",
            Self::ReducingLoad => "reducing-load",
            Self::SwizzleSize(_) => "swizzle-size",
            Self::ClusterSize { .. } => "cluster-size",
        }
    }

    fn reason(&self) -> &'static str {
        match self {
            Self::Target(_) => "The TMA unit, which makes the copy, is part of NVIDIA's GPUs.",
            Self::NoTma(_) => "Before Hopper, a block's threads make such a copy with cp.async.",
            Self::Malformed { .. } => "The fields must describe one slice of one array.",
            Self::NegativeStart(_) => {
                "JAX takes a constant negative start for a slip. One that is computed at run time pads a load with zeros."
            }
            Self::SmemLimit { .. } => {
                "The buffer and the copy's 8-byte barrier must fit in one block's shared memory."
            }
            Self::ReductionType { .. } => {
                "TMA has each reduction for a few types only. Integers carry no sign in Mosaic, so their minimum and maximum are smin, smax, umin and umax."
            }
            Self::CollectiveStore => {
                "A collective copy multicasts one read to the shared memory of several blocks. Stores have no such mode."
            }
            Self::SliceTiling { .. } => {
                "Each tile is a pair of dimensions of the TMA box, so the slice holds whole tiles."
            }
            Self::SmemShape { .. } => {
                "TMA writes its box densely, so the buffer has the shape of the slice after tiling and transposing."
            }
            Self::GmemStrides => "A tensor map holds its strides in units of 16 bytes.",
            Self::ArrayTiling { .. } => {
                "The tensor map describes the array as whole tiles. A partial one would overlap the data that follows it."
            }
            Self::Rank => {
                "A tensor map has at most 5 dimensions. Tiling adds one for each dimension that it splits, and indexed dimensions count as one together."
            }
            Self::CollectiveSplit { .. } => {
                "Each block loads an equal part of the slice, and each part must be contiguous in shared memory."
            }
            Self::RowBits(_) => "TMA moves rows in chunks of 16 bytes.",
            Self::SwizzleWidth { .. } => {
                "A swizzle permutes 16-byte chunks within rows of exactly its width. A wider slice can be tiled into such rows."
            }
            Self::BoxSize(_) => "A tensor map's box has at most 256 elements along each dimension.",
            Self::Dtype(_) => {
                "Mosaic has no tensor map type for it. An integer of the same width moves the same bits."
            }
            Self::LastStride(_) => {
                "TMA can reorder the outer dimensions, but its innermost one is always contiguous in global memory."
            }
            Self::ReducingLoad => "TMA reduces a tensor's elements only into global memory.",
            Self::SwizzleSize(_) => "A tensor map has no other swizzle modes.",
            Self::ClusterSize { .. } => {
                "A multicast stays within one cluster, whose size the chip limits."
            }
        }
    }
}
