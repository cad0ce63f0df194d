//! What every operation's check has in common.

use std::fmt;

use serde::{Deserialize, Serialize};

use tilesim_isa::Target;

/// The Python exception that JAX raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Class {
    /// The class of most rules, and of most that JAX lacks.
    ValueError,
    /// JAX has no lowering for the case, though the chip may be able to run it.
    NotImplementedError,
    /// For plain loads and stores of tensor memory.
    RuntimeError,
    /// For a `wgmma` that sums integers in a float accumulator.
    TypeError,
    /// An `assert` inside JAX fails. The message is then tilesim's own.
    AssertionError,
    /// The verifier of Mosaic GPU's MLIR dialect refuses the operation.
    VerificationError,
    /// The TPU compiler runs out of VMEM.
    JaxRuntimeError,
    /// Pallas's lowering for TPUs fails.
    LoweringException,
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A broken rule. Its `Display` is JAX's message, which is not formatted until it is asked for.
pub trait Rule: std::error::Error {
    /// The exception that JAX raises for it.
    fn class(&self) -> Class;

    /// A stable name in kebab case, such as `swizzle-width`.
    fn name(&self) -> &'static str;

    /// Why the hardware or the compiler needs the rule, in a sentence or two.
    fn reason(&self) -> &'static str;
}

/// An operation that can be checked.
pub trait Check: Clone {
    /// The rules that this operation can break.
    type Error: Rule;

    /// The first rule that the operation breaks. This never panics, whatever the values.
    fn check(&self, target: Target) -> Result<(), Self::Error>;

    /// Small changes that each mend `error`, nearest first. They may break a later rule.
    fn repairs(&self, target: Target, error: &Self::Error) -> Vec<Self>;

    /// For a refused operation, the nearest one that passes, if a few repairs lead to one.
    fn suggestion(&self, target: Target) -> Option<Self>
    where
        Self: PartialEq,
    {
        super::suggestion::search(self, target)
    }
}
