//! Who made a kernel.

use serde::{Deserialize, Serialize};

/// Whose compiler made a kernel. It picks the checker's waivers and the words of its advice, and
/// never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Producer {
    /// Mosaic GPU or Mosaic TPU, as under Pallas.
    Mosaic,
    /// Triton.
    Triton,
    /// Gluon, which has Triton's compiler but leaves the fences to the author.
    Gluon,
    /// CUDA C++, or PTX that is written by hand.
    Cuda,
}
