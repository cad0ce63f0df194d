//! The `pl.BlockSpec` of one input of a `pallas_call` on a TPU.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::spelling::Tuple;
use super::{Check, Class, Rule};
use crate::Target;
use crate::number::Dtype;
use crate::target::Chip;
use crate::tpu::vmem;

const SUBLANES: u64 = 8;
const LANES: u64 = 128;

/// How an array is cut into blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlockSpec {
    pub array_shape: Vec<u64>,
    pub dtype: Dtype,
    /// `None` is the whole array. A dimension that is `None` is squeezed, and counts as 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_shape: Option<Vec<Option<u64>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_space: Option<MemorySpace>,
    #[serde(default)]
    pub index_map: IndexMap,
    /// Whether the call is exported with symbolic dimensions, about which JAX then adds a sentence.
    #[serde(default)]
    pub dynamic_shapes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemorySpace {
    Vmem,
    Smem,
    Hbm,
    Any,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexMap {
    /// Returns the grid's indices. The grid has a step for each block.
    #[default]
    Grid,
    /// Returns literal zeros.
    Zeros,
}

/// Which operand of the call a block spec belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Input(usize),
    Output(usize),
}

/// The block spec that a refusal is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub origin: Origin,
    pub array_shape: Vec<u64>,
    pub block_shape: Vec<Option<u64>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockSpecError {
    #[error("Block specs are checked for TPUs only, and {0} is a GPU.")]
    NotATpu(&'static str),
    #[error(
        "Block shape for {} (= {}) must have the same number of dimensions as the array shape {}.",
        .0.origin, .0.block(), .0.array()
    )]
    RankMismatch(Subject),
    #[error("Every size must be at least 1, and a shape must hold fewer than 2**64 bits. {0}")]
    Size(Subject),
    #[error("The Pallas TPU lowering currently supports only blocks of rank >= 1. {0}")]
    RankZero(Subject),
    #[error(
        "The Pallas TPU lowering currently supports in memory space ANY only blocks having the \
         same block shape as the array shape and a trivial index_map (returning all 0s).{0}"
    )]
    WindowInHbm(Subject),
    #[error(
        "The Pallas TPU lowering currently requires that the last two dimensions of your block \
         shape are divisible by 8 and 128 respectively, or be equal to the respective dimensions \
         of the overall array. {}{subject}",
        if *.dynamic_shapes { DYNAMIC_SHAPES } else { "" }
    )]
    LastTwoDimensions { subject: Subject, dynamic_shapes: bool },
    #[error(
        "The Pallas TPU lowering currently requires that rank 1 block shapes, either 1) the first \
         (and only) dimension of the block shape is equal to the first (and only) dimension of the \
         array shape, or 2) the first (and only) dimension of the block shape is a multiple of \
         1024, or 3) the first (and only) dimension of the block shape is a power of 2 and at \
         least the tiling size ({} = 128 * (32 // {})) of the array shape. {subject}",
        vector_tile(*.dtype), .dtype.bits()
    )]
    RankOne { subject: Subject, dtype: Dtype },
}

const DYNAMIC_SHAPES: &str = " In dynamic shape export - your kernel symbolic args must be \
    annotated with constraints where the computation *after* applying any grid mapping is \
    divisible by 8 and 128 respectively. Ex: (mod(floordiv(m_dim, grid_size), 8) == 0))";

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

impl BlockSpecError {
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

    /// Block shapes that mend the error, nearest first.
    pub(super) fn legal_blocks(&self) -> Vec<Vec<Option<u64>>> {
        let Some(Subject { array_shape: array, block_shape: block, .. }) = self.subject() else {
            return Vec::new();
        };
        let whole = array.iter().copied().map(Some);
        let multiples = |size: u64, tile: u64| {
            [size / tile * tile, size.checked_next_multiple_of(tile).unwrap_or(0)]
        };
        // A size that is already legal is its own nearest. No block outgrows its array.
        let nearest = |axis: usize, options: &[u64]| {
            let size = block[axis].unwrap_or(1);
            let is_useful = |option: &u64| *option == size || (1..array[axis]).contains(option);
            let mut options: Vec<_> = options.iter().copied().filter(is_useful).collect();
            options.push(array[axis]);
            options.sort_by_key(|&option| (option.abs_diff(size), option));
            options.dedup();
            if options[0] == size {
                return vec![block[axis]];
            }
            options.into_iter().map(Some).collect()
        };
        match self {
            Self::RankMismatch(_) => {
                let kept = &block[block.len().saturating_sub(array.len())..];
                let leading = whole.take(array.len() - kept.len());
                vec![leading.chain(kept.iter().copied()).collect()]
            }
            Self::Size(_) => {
                let clamp = |(size, extent): (&Option<u64>, &u64)| {
                    size.map(|size| if size == 0 { *extent } else { size.min(*extent) })
                };
                vec![block.iter().zip(array).map(clamp).collect()]
            }
            Self::RankOne { dtype, .. } => {
                let size = block[0].unwrap_or(1);
                let [below, above] = multiples(size, SUBLANES * LANES);
                let powers = [1 << size.ilog2(), size.checked_next_power_of_two().unwrap_or(0)];
                let [lower, higher] = powers.map(|power| power.max(vector_tile(*dtype)));
                let options = nearest(0, &[below, above, lower, higher]);
                options.into_iter().map(|size| vec![size]).collect()
            }
            Self::LastTwoDimensions { .. } => {
                let leading = block.len() - 2;
                let [rows, columns] = [(leading, SUBLANES), (leading + 1, LANES)]
                    .map(|(axis, tile)| nearest(axis, &multiples(block[axis].unwrap_or(1), tile)));
                let pairs = rows.iter().flat_map(|&row| columns.iter().map(move |&c| [row, c]));
                pairs.map(|pair| [&block[..leading], &pair].concat()).collect()
            }
            _ => Vec::new(),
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
    pub(super) fn nonempty_array(&self) -> Vec<u64> {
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
