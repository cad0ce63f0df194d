//! The rules that a block spec can break, in JAX's words.

use std::fmt;

use serde::Serialize;

use super::vector_tile;
use crate::config::spelling::Tuple;
use crate::config::{Class, Rule};
use tilesim_isa::number::Dtype;

/// Which operand of the call a block spec belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// Counted from 0. It displays as `args[0]`.
    Input(usize),
    /// Counted from 0. It displays as `outputs[0]`.
    Output(usize),
}

/// The block spec that a refusal is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// For a lone block spec, input 0.
    pub origin: Origin,
    /// In elements.
    pub array_shape: Vec<u64>,
    /// A dimension that is `None` is squeezed.
    pub block_shape: Vec<Option<u64>>,
}

/// A rule that a block spec breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlockSpecError {
    /// The target, named here, is a GPU.
    #[error("Block specs are checked for TPUs only, and {0} is a GPU.")]
    NotATpu(&'static str),
    /// The block and the array have different numbers of dimensions.
    #[error(
        "Block shape for {} (= {}) must have the same number of dimensions as the array shape {}.",
        .0.origin, .0.block(), .0.array()
    )]
    RankMismatch(Subject),
    /// The block or the array is empty, or too large to address.
    #[error("Every size must be at least 1, and a shape must hold fewer than 2**64 bits. {0}")]
    Size(Subject),
    /// The block is a scalar, and not in SMEM.
    #[error("The Pallas TPU lowering currently supports only blocks of rank >= 1. {0}")]
    RankZero(Subject),
    /// An operand that stays in HBM has a partial block, or an index map other than zeros.
    #[error(
        "The Pallas TPU lowering currently supports in memory space ANY only blocks having the \
         same block shape as the array shape and a trivial index_map (returning all 0s).{0}"
    )]
    WindowInHbm(Subject),
    /// The block's last two sizes are neither multiples of 8 and 128, nor the array's own.
    #[error(
        "The Pallas TPU lowering currently requires that the last two dimensions of your block \
         shape are divisible by 8 and 128 respectively, or be equal to the respective dimensions \
         of the overall array. {}{subject}",
        if *.dynamic_shapes { DYNAMIC_SHAPES } else { "" }
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    LastTwoDimensions { subject: Subject, dynamic_shapes: bool },
    /// A block of rank 1 is not the array, whole tiles, or whole rows that divide a tile.
    #[error(
        "The Pallas TPU lowering currently requires that rank 1 block shapes, either 1) the first \
         (and only) dimension of the block shape is equal to the first (and only) dimension of the \
         array shape, or 2) the first (and only) dimension of the block shape is a multiple of \
         1024, or 3) the first (and only) dimension of the block shape is a power of 2 and at \
         least the tiling size ({} = 128 * (32 // {})) of the array shape. {subject}",
        vector_tile(*.dtype), .dtype.bits()
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    RankOne { subject: Subject, dtype: Dtype },
}

const DYNAMIC_SHAPES: &str = " In dynamic shape export - your kernel symbolic args must be \
    annotated with constraints where the computation *after* applying any grid mapping is \
    divisible by 8 and 128 respectively. Ex: (mod(floordiv(m_dim, grid_size), 8) == 0))";

impl BlockSpecError {
    /// The block spec at fault; `None` if the target is.
    pub fn subject(&self) -> Option<&Subject> {
        match self {
            Self::NotATpu(_) => None,
            Self::RankMismatch(subject)
            | Self::Size(subject)
            | Self::RankZero(subject)
            | Self::WindowInHbm(subject)
            | Self::LastTwoDimensions { subject, .. }
            | Self::RankOne { subject, .. } => Some(subject),
        }
    }
}

impl Rule for BlockSpecError {
    fn class(&self) -> Class {
        Class::ValueError
    }

    fn name(&self) -> &'static str {
        match self {
            Self::NotATpu(_) => "needs-tpu",
            Self::RankMismatch(_) => "block-rank",
            Self::Size(_) => "block-size",
            Self::RankZero(_) => "scalar-block",
            Self::WindowInHbm(_) => "window-in-hbm",
            Self::LastTwoDimensions { .. } => "last-two-dimensions",
            Self::RankOne { .. } => "vector-block",
        }
    }

    fn reason(&self) -> &'static str {
        match self {
            Self::NotATpu(_) => "These rules come from a TPU's tiled memory, which a GPU lacks.",
            Self::RankMismatch(_) => {
                "A block has a size for each dimension of its array. To hide a dimension from the \
                 kernel, give it the size null."
            }
            Self::Size(_) => "An empty block moves nothing, and no address reaches past 64 bits.",
            Self::RankZero(_) => "VMEM holds vectors. A lone scalar belongs in SMEM.",
            Self::WindowInHbm(_) => {
                "An operand that stays in HBM has no window: the kernel sees all of it, and copies \
                 what it needs by itself."
            }
            Self::LastTwoDimensions { .. } => {
                "Arrays are stored in tiles of 8 sublanes by 128 lanes, and the pipeline's DMAs \
                 move whole tiles, so each block must start on a tile's corner."
            }
            Self::RankOne { .. } => {
                "A vector is stored in rows of 128 words, and in tiles of 1024 elements. A block \
                 must be whole tiles, or whole rows that divide a tile."
            }
        }
    }
}

impl Subject {
    pub(in crate::config) fn nonempty_array(&self) -> Vec<u64> {
        self.array_shape.iter().map(|&size| size.max(1)).collect()
    }

    fn array(&self) -> Tuple<'_> {
        Tuple(&self.array_shape)
    }

    fn block(&self) -> String {
        let dimension = |size: &Option<u64>| match size {
            Some(size) => format!("Blocked(block_size={size})"),
            None => "Squeezed()".to_owned(),
        };
        Tuple(&self.block_shape.iter().map(dimension).collect::<Vec<_>>()).to_string()
    }
}

/// JAX's details, less the kernel's path and the index map's jaxpr.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (origin, block, array) = (self.origin, self.block(), self.array());
        write!(f, "Block spec for {origin} has block shape {block}, array shape {array}.")
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Origin::Input(index) => write!(f, "args[{index}]"),
            Origin::Output(index) => write!(f, "outputs[{index}]"),
        }
    }
}
