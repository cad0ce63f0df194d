//! Single operations as plain data, and the checks that JAX documents for them.
//!
//! A check refuses what JAX refuses, in JAX's order, with its exception class and its text. That
//! text is JAX's (Apache 2.0, the JAX Authors); the reasons and the repairs beside it are ours.

pub mod async_copy;
pub mod block_spec;
pub mod mma;
mod nearest;
mod operation;
mod refusal;
mod rule_table;
mod spelling;
pub mod splat_store;
mod suggestion;
pub mod tensor_copy;
pub mod tmem_ref;
pub mod tpu_pipeline;
mod verdict;

pub use operation::{Config, Operation, Refusal, VERSION};
pub use refusal::{Check, Class, Rule};
pub use suggestion::Change;
pub use verdict::{Explanation, Verdict};

use serde::{Deserialize, Serialize};

/// `lowering_semantics` of `plgpu.CompilerParams`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Semantics {
    /// The kernel is written for a whole warpgroup, and Mosaic infers its layouts.
    #[default]
    Warpgroup,
    /// The kernel is lowered for each thread, with the layouts that it declares.
    Lane,
}
