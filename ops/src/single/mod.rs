//! One operation at a time, on host arrays.
//!
//! Each is checked, then runs on the same units as a whole kernel. A GPU operation becomes a short
//! program for the GPU executor.

mod async_copy;
mod mma;
mod pipeline;
mod script;
mod script_tma;
mod script_tmem;
mod splat_store;
mod tensor_copy;
mod tmem;

use crate::config::Rule;

pub use async_copy::{AsyncCopyResult, async_copy, async_copy_inputs};
pub use mma::{
    MmaInputs, tcgen05_mma, tcgen05_mma_inputs, tcgen05_mma_unchecked, wgmma, wgmma_inputs,
};
pub use pipeline::{
    BlockPipeline, BlockSpecResult, Blocks, Event, PipelineResult, Walk, Window, block_spec,
    block_spec_inputs, schedule, tpu_pipeline, tpu_pipeline_inputs,
};
pub use script::Script;
pub use splat_store::{SplatStoreResult, splat_store, splat_store_inputs};
pub use tensor_copy::{TensorCopyResult, tensor_copy, tensor_copy_inputs};
pub use tilesim_emulator::{Element, Tensor};
pub use tmem::{TmemResult, tmem_ref, tmem_ref_inputs};

use tilesim_emulator::Stop;

/// Why an operation gave no result. `R` is the type of its own rules.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure<R: Rule> {
    /// It does not pass its check.
    #[error(transparent)]
    Refused(R),
    /// The arrays do not fit the operation.
    #[error("{0}")]
    Inputs(String),
    /// It met a finding, or something that tilesim lacks.
    #[error(transparent)]
    Stopped(#[from] Stop),
}
