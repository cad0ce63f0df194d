//! The `pl.BlockSpec` of one input of a `pallas_call` on a TPU.

mod error;
mod repair;

use serde::{Deserialize, Serialize};

pub use self::error::{BlockSpecError, Origin, Subject};
use super::Check;
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::{LANES, SUBLANES, vmem};

/// How an array is cut into blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlockSpec {
    /// In elements. It need not be a multiple of the block.
    pub array_shape: Vec<u64>,
    /// Its width decides how small a block of rank 1 can be.
    pub dtype: Dtype,
    /// `None` is the whole array. A dimension that is `None` is squeezed, and counts as 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_shape: Option<Vec<Option<u64>>>,
    /// `None` is VMEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_space: Option<MemorySpace>,
    /// Outside VMEM, it matters whether this is [`IndexMap::Zeros`].
    #[serde(default)]
    pub index_map: IndexMap,
    /// Whether the call is exported with symbolic dimensions, about which JAX then adds a sentence.
    #[serde(default)]
    pub dynamic_shapes: bool,
}

/// Where the kernel sees its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemorySpace {
    /// Vector memory.
    Vmem,
    /// Scalar memory. The whole array under [`IndexMap::Zeros`] may have any shape there.
    Smem,
    /// The array stays in main memory. The block must be all of it, under [`IndexMap::Zeros`].
    Hbm,
    /// `pl.ANY`, which has the rules of `Hbm`.
    Any,
}

/// The function from a grid step to a block's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IndexMap {
    /// Returns the grid's indices. The grid has a step for each block.
    #[default]
    Grid,
    /// Returns literal zeros.
    Zeros,
}

impl BlockSpec {
    /// One block, the whole array, in VMEM.
    pub fn new(array_shape: impl Into<Vec<u64>>, dtype: Dtype) -> Self {
        BlockSpec {
            array_shape: array_shape.into(),
            dtype,
            block_shape: None,
            memory_space: None,
            index_map: IndexMap::Grid,
            dynamic_shapes: false,
        }
    }

    /// The block's size in each dimension, squeezed or not.
    pub fn block_sizes(&self) -> Vec<u64> {
        match &self.block_shape {
            Some(block) => sizes(block).collect(),
            None => self.array_shape.clone(),
        }
    }

    fn with_block(&self, block: Vec<Option<u64>>) -> Self {
        BlockSpec { block_shape: Some(block), ..self.clone() }
    }
}

impl Check for BlockSpec {
    type Error = BlockSpecError;

    fn check(&self, target: Target) -> Result<(), BlockSpecError> {
        if let Chip::Gpu(_) = target.chip {
            return Err(BlockSpecError::NotATpu(target.name));
        }
        let whole: Vec<_>;
        let block = match &self.block_shape {
            Some(block) => block,
            None => {
                whole = self.array_shape.iter().copied().map(Some).collect();
                &whole
            }
        };
        let (origin, array, dtype) = (Origin::Input(0), &self.array_shape[..], self.dtype);
        let blocking = Blocking { origin, array, block, dtype };
        blocking.check_shapes()?;
        let trivial =
            blocking.is_whole() && (self.index_map == IndexMap::Zeros || array.is_empty());
        match self.memory_space {
            Some(MemorySpace::Smem) if trivial => Ok(()),
            Some(MemorySpace::Hbm | MemorySpace::Any) if !trivial => {
                Err(BlockSpecError::WindowInHbm(blocking.subject()))
            }
            _ => blocking.check_tiles(self.dynamic_shapes),
        }
    }

    fn repairs(&self, _: Target, error: &BlockSpecError) -> Vec<Self> {
        match error {
            BlockSpecError::RankZero(_) => {
                vec![BlockSpec { memory_space: Some(MemorySpace::Smem), ..self.clone() }]
            }
            BlockSpecError::WindowInHbm(_) => vec![
                BlockSpec { memory_space: Some(MemorySpace::Vmem), ..self.clone() },
                BlockSpec { block_shape: None, index_map: IndexMap::Zeros, ..self.clone() },
            ],
            BlockSpecError::Size(subject)
                if !fits(self.array_shape.iter().copied(), self.dtype) =>
            {
                vec![BlockSpec { array_shape: subject.nonempty_array(), ..self.clone() }]
            }
            _ => error.legal_blocks().into_iter().map(|block| self.with_block(block)).collect(),
        }
    }
}

/// An array and its block, borrowed from a block spec or from a pipeline's operand.
#[derive(Clone, Copy)]
pub(super) struct Blocking<'a> {
    pub origin: Origin,
    pub array: &'a [u64],
    pub block: &'a [Option<u64>],
    pub dtype: Dtype,
}

impl Blocking<'_> {
    pub fn is_whole(&self) -> bool {
        sizes(self.block).eq(self.array.iter().copied())
    }

    /// What JAX checks while it traces the call.
    pub fn check_shapes(&self) -> Result<(), BlockSpecError> {
        if self.block.len() != self.array.len() {
            return Err(BlockSpecError::RankMismatch(self.subject()));
        }
        if !fits(self.array.iter().copied(), self.dtype) || !fits(sizes(self.block), self.dtype) {
            return Err(BlockSpecError::Size(self.subject()));
        }
        Ok(())
    }

    /// What JAX checks while it lowers the call.
    pub fn check_tiles(&self, dynamic_shapes: bool) -> Result<(), BlockSpecError> {
        let aligned = |axis: usize, tile: u64| {
            let size = self.block[axis].unwrap_or(1);
            size == self.array[axis] || size.is_multiple_of(tile)
        };
        match *self.block {
            [] => Err(BlockSpecError::RankZero(self.subject())),
            [_] if aligned(0, SUBLANES * LANES) => Ok(()),
            [size] => match size.unwrap_or(1) {
                size if size.is_power_of_two() && size >= vector_tile(self.dtype) => Ok(()),
                _ => Err(BlockSpecError::RankOne { subject: self.subject(), dtype: self.dtype }),
            },
            _ if aligned(self.block.len() - 2, SUBLANES)
                && aligned(self.block.len() - 1, LANES) =>
            {
                Ok(())
            }
            _ => Err(BlockSpecError::LastTwoDimensions { subject: self.subject(), dynamic_shapes }),
        }
    }

    fn subject(&self) -> Subject {
        let Blocking { origin, array, block, .. } = *self;
        Subject { origin, array_shape: array.into(), block_shape: block.into() }
    }
}

pub(super) fn sizes(block: &[Option<u64>]) -> impl Iterator<Item = u64> + Clone {
    block.iter().map(|size| size.unwrap_or(1))
}

/// Whether a shape has elements, and few enough that their bits can be counted.
pub(super) fn fits(mut shape: impl Iterator<Item = u64>, dtype: Dtype) -> bool {
    shape.try_fold(vmem::element_bits(dtype).into(), u64::checked_mul).is_some_and(|bits| bits > 0)
}

/// The elements in one row of 128 words.
fn vector_tile(dtype: Dtype) -> u64 {
    LANES * u64::from(32 / vmem::element_bits(dtype))
}
