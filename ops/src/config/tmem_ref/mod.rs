//! A `plgpu.TMEM` scratch reference, with a view of it and an access through that view.

mod check;
mod error;
mod layout;
mod repair;

pub use error::TmemRefError;
pub(super) use layout::{ALLOCATION_STEP, Sizes, check_total_columns};
pub use layout::{Cell, TmemLayout};

use serde::{Deserialize, Serialize};

use super::Semantics;
use tilesim_isa::number::Dtype;

/// Scratch `plgpu.TMEM(shape, dtype, packed=..., collective=...)` of a `plgpu.kernel`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TmemRef {
    /// 64 or 128 rows, by columns. Leading dimensions make a batch.
    pub shape: Vec<u64>,
    /// Its width must divide 32 bits.
    pub dtype: Dtype,
    /// Whether narrow elements share a 32-bit cell. Types narrower than 32 bits must say.
    #[serde(default)]
    pub packed: Option<bool>,
    /// Allocated by a block pair together.
    #[serde(default)]
    pub collective: bool,
    /// A second allocation, of `float32`.
    #[serde(default)]
    pub other_shape: Option<Vec<u64>>,
    /// As `collective`, for the second allocation.
    #[serde(default)]
    pub other_collective: bool,
    /// Both are members of one `plgpu.RefUnion`, so they start at the same column.
    #[serde(default)]
    pub aliased: bool,
    /// First take `ref.at[:, :columns]`.
    #[serde(default)]
    pub sliced: bool,
    /// Or first take `ref.at[:, pl.ds(start, size)]`.
    #[serde(default)]
    pub column_slice: Option<[u64; 2]>,
    /// Taken after any slice.
    #[serde(default)]
    pub view: Option<View>,
    /// Made last. With `None`, only the declaration and the view are checked.
    #[serde(default)]
    pub access: Option<Access>,
    /// The rules about a loaded value's register layout apply only under lane semantics.
    #[serde(default)]
    pub lowering_semantics: Semantics,
}

/// Another arrangement of a reference's elements. JAX can load none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum View {
    /// `plgpu.transpose_ref(ref, (1, 0))`
    TransposeRef,
    /// `ref.transpose((1, 0))`
    Transpose,
    /// `ref.reshape(...)`, to half the rows.
    Reshape,
}

/// What the kernel does with the reference. Only `AsyncLoad` is legal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Access {
    /// `plgpu.async_load_tmem(ref)`
    AsyncLoad,
    /// `ref[...]`
    Load,
    /// `ref[...] = value`
    Store,
}

impl TmemRef {
    /// With every other field at its default.
    pub fn new(shape: impl Into<Vec<u64>>, dtype: Dtype) -> TmemRef {
        TmemRef {
            shape: shape.into(),
            dtype,
            packed: None,
            collective: false,
            other_shape: None,
            other_collective: false,
            aliased: false,
            sliced: false,
            column_slice: None,
            view: None,
            access: None,
            lowering_semantics: Semantics::default(),
        }
    }
}
