//! A whole kernel: its grid, where each parameter lives, and its code.

use std::fmt;

use super::{Function, Op};
use super::{LANES, SUBLANES};
use crate::number::Dtype;
use crate::{SiteId, Sites};

#[derive(Clone, Debug)]
pub struct Program {
    pub grid: Vec<GridAxis>,
    /// Present for a SparseCore kernel, whose grid has one step for each subcore.
    pub subcores: Option<Subcores>,
    /// One for each reference that the body takes. Index maps take the leading `Scalars`.
    pub parameters: Vec<Parameter>,
    pub body: Function,
    /// Pairs of an input and the output that shares its memory.
    pub aliases: Vec<(usize, usize)>,
    /// If absent, the chip's default holds.
    pub vmem_limit_bytes: Option<u64>,
    /// `disable_semaphore_checks`
    pub may_leave_signals: bool,
    /// Whether all devices meet before the kernel starts, as they do unless it has its own barrier.
    pub starts_together: bool,
    pub sites: Sites,
    pub call_site: SiteId,
}

impl Program {
    pub fn asks_for_its_device(&self) -> bool {
        let index_maps = self.parameters.iter().filter_map(|parameter| match parameter {
            Parameter::Block { index_map, .. } => index_map.as_ref(),
            _ => None,
        });
        let mut code = index_maps.chain([&self.body]).flat_map(|function| &function.code);
        code.any(|instruction| matches!(instruction.op, Op::DeviceId { .. }))
    }
}

/// Those that a kernel uses on each device.
#[derive(Clone, Copy, Debug)]
pub struct Subcores {
    pub sparse_cores: u32,
    /// Whether each SparseCore's scalar subcore runs. It comes first along the grid's second axis.
    pub has_scalar: bool,
    /// How many of its vector subcores do.
    pub vector: u32,
    /// Whether arrays are padded to whole vector registers, and not to a TensorCore's tiles.
    pub has_own_tiling: bool,
}

impl Subcores {
    /// What their barrier is called in findings.
    pub const BARRIER: &str = "subcore_barrier";

    pub fn per_core(self) -> u32 {
        u32::from(self.has_scalar) + self.vector
    }
}

#[derive(Clone, Copy, Debug)]
pub struct GridAxis {
    /// If absent, the next of the launch's leading `i32` inputs.
    pub size: Option<u64>,
    pub parallel: bool,
}

#[derive(Clone, Debug)]
pub enum Parameter {
    /// A core's own copy of an operand, made before the first step.
    Scalars {
        operand: Operand,
        buffer: Buffer,
    },
    /// Semaphores that pass from one kernel to the next, as an array of their 32-bit counts.
    Semaphores {
        operand: Operand,
        buffer: Buffer,
    },
    /// The operand itself, in HBM or wherever the caller has pinned it.
    Whole {
        operand: Operand,
        buffer: Buffer,
    },
    /// A block of the operand. Without an index map, it is the first block at every step.
    Block {
        operand: Operand,
        window: Window,
        index_map: Option<Function>,
    },
    Scratch(Buffer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Input(usize),
    Output(usize),
}

/// How the pipeline shows an array to the body, a block at a time.
#[derive(Clone, Debug)]
pub struct Window {
    pub array_shape: Vec<u64>,
    /// Of the array's rank: a squeezed dimension has size 1.
    pub block: Buffer,
    pub indexing: Indexing,
    pub double_buffered: bool,
    /// Whether a block is read from the array when it is entered.
    pub fetches: bool,
    /// Whether a block is written to the array when it is left.
    pub writes_back: bool,
    /// The index map's line.
    pub site: SiteId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Indexing {
    /// The index map counts blocks.
    Blocked,
    /// It counts elements of the array with this padding before and after each dimension.
    Element(Vec<(u64, u64)>),
}

/// A dense, row-major array in one of a TPU's memories.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub name: String,
    pub space: Space,
    pub shape: Vec<u64>,
    pub element_bits: u32,
    /// Only for showing its contents. Absent for semaphores and masks.
    pub dtype: Option<Dtype>,
}

impl Buffer {
    /// The width of a semaphore's count, which no DMA's size can overflow.
    pub const SEMAPHORE_BITS: u32 = 64;

    pub fn semaphore(name: String) -> Buffer {
        let element_bits = Buffer::SEMAPHORE_BITS;
        Buffer { name, space: Space::Semaphore, shape: Vec::new(), element_bits, dtype: None }
    }

    /// Without tile padding, and saturating.
    pub fn bytes(&self) -> u64 {
        let bits = u64::from(self.element_bits);
        self.shape.iter().fold(bits, |bits, &size| bits.saturating_mul(size)).div_ceil(8)
    }
}

/// The size to which each dimension of an array in HBM or VMEM is padded, as JAX infers it.
pub fn tiling(shape: &[u64], element_bits: u32) -> impl Iterator<Item = u64> {
    let packing = u64::from(32 / element_bits);
    shape.iter().enumerate().map(move |(axis, &size)| match shape.len() - axis {
        1 if axis == 0 => packing * LANES,
        1 => LANES,
        2 => size.min(SUBLANES).next_power_of_two().max(packing),
        _ => 1,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Hbm,
    Vmem,
    /// One for all the subcores of a SparseCore.
    SharedVmem,
    Smem,
    Semaphore,
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Space::Hbm => "HBM",
            Space::Vmem => "VMEM",
            Space::SharedVmem => "VMEM_SHARED",
            Space::Smem => "SMEM",
            Space::Semaphore => "semaphore memory",
        })
    }
}
