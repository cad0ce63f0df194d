//! One `plgpu.wgmma` or `plgpu.tcgen05_mma`, of `m` x `k` by `k` x `n`.

mod element;
mod error;
mod operand;
pub(crate) mod plan;
mod ptx;
mod repair;
mod tcgen05;
mod wgmma;

pub use error::MmaError;
pub use operand::Swizzles;
pub use ptx::PtxForm;

use serde::{Deserialize, Serialize};

use super::Semantics;
use tilesim_isa::number::{Dtype, Float};

/// Where an MMA's lhs or accumulator lies. The rhs is always in shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemorySpace {
    /// Shared memory, for the lhs of either MMA.
    #[default]
    Smem,
    /// Tensor memory, for the accumulator or the lhs of a `tcgen05_mma`.
    Tmem,
    /// For the lhs of a `wgmma`.
    Registers,
}

/// A `plgpu.wgmma`, and the part of a [`Tcgen05Mma`] that is the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wgmma {
    /// The rows of the lhs and of the accumulator.
    pub m: u64,
    /// The columns of the rhs and of the accumulator.
    pub n: u64,
    /// The columns of the lhs and the rows of the rhs, which the product sums over.
    pub k: u64,
    /// `uint8` is multiplied as signed, as Mosaic does.
    pub lhs_dtype: Dtype,
    /// That of the lhs, except that `float8_e4m3fn` and `float8_e5m2` may be mixed.
    pub rhs_dtype: Dtype,
    /// By default, `float32`.
    #[serde(default = "float32")]
    pub acc_dtype: Dtype,
    /// By default, shared memory. Elsewhere, the lhs ignores its swizzle and tiling.
    #[serde(default)]
    pub lhs_memory_space: MemorySpace,
    /// In bytes: 32, 64 or, by default, 128. `None` declares no transforms at all.
    #[serde(default = "widest_swizzle")]
    pub lhs_swizzle: Option<u32>,
    /// As `lhs_swizzle`.
    #[serde(default = "widest_swizzle")]
    pub rhs_swizzle: Option<u32>,
    /// Of the stored shape. By default, 8 rows of one swizzle's width.
    #[serde(default)]
    pub lhs_tiling: Option<[u64; 2]>,
    /// As `lhs_tiling`.
    #[serde(default)]
    pub rhs_tiling: Option<[u64; 2]>,
    /// Whether the operand is stored with its shape reversed.
    #[serde(default)]
    pub lhs_transpose: bool,
    /// Whether the rhs is stored as `n` x `k`.
    #[serde(default)]
    pub rhs_transpose: bool,
    /// In place of `m` x `n`.
    #[serde(default)]
    pub acc_shape: Option<[u64; 2]>,
    /// In place of `k`.
    #[serde(default)]
    pub rhs_k: Option<u64>,
    /// Under the default, warpgroup semantics, a swizzle of `None` becomes the widest that fits.
    #[serde(default)]
    pub lowering_semantics: Semantics,
}

/// A `plgpu.tcgen05_mma`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tcgen05Mma {
    /// In a record, these fields stand beside the others.
    #[serde(flatten)]
    pub operands: Wgmma,
    /// Tensor memory is the default, and the only one that passes.
    #[serde(default = "tmem")]
    pub acc_memory_space: MemorySpace,
    /// For an lhs in TMEM.
    #[serde(default = "yes")]
    pub lhs_packed: bool,
    /// Over a block pair. Each block then has `m` rows of the lhs, and half the rhs's columns.
    #[serde(default)]
    pub collective: bool,
    /// The lhs holds only half of its `k` columns, and metadata says which.
    #[serde(default)]
    pub sparse: bool,
    /// The type of both operands' block scales. `None` is an MMA without scales.
    #[serde(default)]
    pub scale_dtype: Option<Dtype>,
    /// How many elements of `k` share a scale. By default, 32.
    #[serde(default = "default_scale_block")]
    pub scale_block: u64,
    /// Passes the lhs's scales as `a_scale.transpose((1, 0))`, which JAX refuses.
    #[serde(default)]
    pub scale_transpose: bool,
    /// If given, the rules are those of PTX's `tcgen05.mma` and not JAX's, and this adds its forms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ptx: Option<PtxForm>,
}

impl Wgmma {
    /// Both operands of `dtype` in shared memory, with every other field at its default.
    pub fn new(m: u64, n: u64, k: u64, dtype: Dtype) -> Wgmma {
        Wgmma {
            m,
            n,
            k,
            lhs_dtype: dtype,
            rhs_dtype: dtype,
            acc_dtype: float32(),
            lhs_memory_space: MemorySpace::Smem,
            lhs_swizzle: widest_swizzle(),
            rhs_swizzle: widest_swizzle(),
            lhs_tiling: None,
            rhs_tiling: None,
            lhs_transpose: false,
            rhs_transpose: false,
            acc_shape: None,
            rhs_k: None,
            lowering_semantics: Semantics::default(),
        }
    }
}

impl From<Wgmma> for Tcgen05Mma {
    fn from(operands: Wgmma) -> Tcgen05Mma {
        Tcgen05Mma {
            operands,
            acc_memory_space: tmem(),
            lhs_packed: true,
            collective: false,
            sparse: false,
            scale_dtype: None,
            scale_block: default_scale_block(),
            scale_transpose: false,
            ptx: None,
        }
    }
}

fn float32() -> Dtype {
    Dtype::Float(Float::F32)
}

fn widest_swizzle() -> Option<u32> {
    Some(128)
}

fn tmem() -> MemorySpace {
    MemorySpace::Tmem
}

fn yes() -> bool {
    true
}

fn default_scale_block() -> u64 {
    32
}
