//! Any of the operations, as one record.

use serde::{Deserialize, Serialize};

use super::async_copy::{AsyncCopy, AsyncCopyError};
use super::block_spec::{BlockSpec, BlockSpecError};
use super::mma::{MmaError, Tcgen05Mma, Wgmma};
use super::splat_store::{SplatStore, SplatStoreError};
use super::suggestion::{Change, differences};
use super::tensor_copy::{TensorCopy, TensorCopyError};
use super::tmem_ref::{TmemRef, TmemRefError};
use super::tpu_pipeline::{TpuPipeline, TpuPipelineError};
use super::{Check, Class, Rule};
use tilesim_isa::Target;

/// An operation on a target. As a record, the operation's fields stand beside `op` and `target`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Stored")]
pub struct Config {
    /// Any label. It plays no part in the check, and comes back in the verdict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The chip whose rules apply.
    pub target: Target,
    /// Each operation's own type converts into this, with `into()`.
    #[serde(flatten)]
    pub operation: Operation,
}

/// The newest version of the format.
pub const VERSION: u64 = 1;

/// A config as files have it, such as a saved fuzz case.
#[derive(Deserialize)]
struct Stored {
    id: Option<String>,
    target: Target,
    version: Option<u64>,
    #[serde(rename = "expect")]
    _expect: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    operation: Operation,
}

impl TryFrom<Stored> for Config {
    type Error = String;

    fn try_from(Stored { id, target, version, operation, .. }: Stored) -> Result<Config, String> {
        match version {
            None | Some(VERSION) => Ok(Config { id, target, operation }),
            Some(other) => Err(format!("this tilesim reads version {VERSION}, not {other}")),
        }
    }
}

impl Config {
    /// The first rule that the operation breaks.
    pub fn check(&self) -> Result<(), Refusal> {
        self.operation.check(self.target)
    }

    /// For a refused config, the nearest one that passes, if a few repairs lead to one.
    pub fn suggestion(&self) -> Option<Config> {
        let operation = self.operation.suggestion(self.target)?;
        Some(Config { id: self.id.clone(), target: self.target, operation })
    }

    /// The fields in which `other` differs.
    pub fn changes(&self, other: &Config) -> Vec<Change> {
        let record = |config| serde_json::to_value(config).expect("a config is plain data");
        let mut changes = Vec::new();
        differences("", &record(self), &record(other), &mut changes);
        changes
    }
}

/// Declares [`Operation`] from rows of: its variant and type, its `op`, its variant of [`Refusal`].
macro_rules! operations {
    ($($variant:ident $name:literal $refusal:ident;)*) => {
        /// Any of the operations that can be checked. In a record, `op` says which.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "op")]
        #[non_exhaustive]
        pub enum Operation {
            $(
                #[doc = concat!("Its `op` is `", $name, "`.")]
                #[serde(rename = $name)]
                $variant($variant),
            )*
        }

        $(impl From<$variant> for Operation {
            fn from(operation: $variant) -> Operation {
                Operation::$variant(operation)
            }
        })*

        impl Operation {
            /// Every value of `op`.
            pub const NAMES: &'static [&'static str] = &[$($name),*];

            /// Its `op`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Operation::$variant(_) => $name,)*
                }
            }
        }

        impl Check for Operation {
            type Error = Refusal;

            fn check(&self, target: Target) -> Result<(), Refusal> {
                match self {
                    $(Operation::$variant(op) => op.check(target).map_err(Refusal::$refusal),)*
                }
            }

            fn repairs(&self, target: Target, error: &Refusal) -> Vec<Operation> {
                match (self, error) {
                    $((Operation::$variant(op), Refusal::$refusal(error)) => {
                        op.repairs(target, error).into_iter().map(Operation::$variant).collect()
                    })*
                    _ => Vec::new(),
                }
            }
        }
    };
}

operations! {
    AsyncCopy "async_copy" AsyncCopy;
    BlockSpec "block_spec" BlockSpec;
    SplatStore "splat_store" SplatStore;
    Tcgen05Mma "tcgen05_mma" Mma;
    TensorCopy "tensor_copy" TensorCopy;
    TmemRef "tmem_ref" TmemRef;
    TpuPipeline "tpu_pipeline" TpuPipeline;
    Wgmma "wgmma" Mma;
}

/// The rule that an [`Operation`] breaks. It displays as JAX's message; [`Rule`] has the rest.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Of an `async_copy`.
    #[error(transparent)]
    AsyncCopy(#[from] AsyncCopyError),
    /// Of a `block_spec`.
    #[error(transparent)]
    BlockSpec(#[from] BlockSpecError),
    /// Of a `wgmma` or a `tcgen05_mma`.
    #[error(transparent)]
    Mma(#[from] MmaError),
    /// Of a `splat_store`.
    #[error(transparent)]
    SplatStore(#[from] SplatStoreError),
    /// Of a `tensor_copy`.
    #[error(transparent)]
    TensorCopy(#[from] TensorCopyError),
    /// Of a `tmem_ref`.
    #[error(transparent)]
    TmemRef(#[from] TmemRefError),
    /// Of a `tpu_pipeline`.
    #[error(transparent)]
    TpuPipeline(#[from] TpuPipelineError),
}

impl Refusal {
    fn rule(&self) -> &dyn Rule {
        match self {
            Refusal::AsyncCopy(rule) => rule,
            Refusal::BlockSpec(rule) => rule,
            Refusal::Mma(rule) => rule,
            Refusal::SplatStore(rule) => rule,
            Refusal::TensorCopy(rule) => rule,
            Refusal::TmemRef(rule) => rule,
            Refusal::TpuPipeline(rule) => rule,
        }
    }
}

impl Rule for Refusal {
    fn class(&self) -> Class {
        self.rule().class()
    }

    fn name(&self) -> &'static str {
        self.rule().name()
    }

    fn reason(&self) -> &'static str {
        self.rule().reason()
    }
}
