//! Why a launch could not be lowered.

use tilesim_isa::gpu::tma::TensorMapError;
use tilesim_isa::{Site, Unsupported};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text is not MLIR in the generic form. The position is in that text.
    #[error("malformed MLIR at line {line}, column {column}: {cause}")]
    Syntax { line: usize, column: usize, cause: String },
    /// The launch contradicts itself, or no device compiler would accept its module.
    #[error("invalid kernel: {cause}, at {site}")]
    Invalid { cause: String, site: Site },
    /// The module is well formed, but the driver would refuse one of its tensor maps.
    #[error("{cause}, at {site}")]
    TensorMap { cause: TensorMapError, site: Site },
    #[error("{file}:{line}:{column}: malformed PTX: {cause}")]
    Ptx { file: String, line: usize, column: usize, cause: String },
    /// The call does not fit its PTX entry.
    #[error("{0}")]
    Call(String),
    /// The PTX is well formed, but the assembler or the driver would not let it start.
    #[error("{cause}, at {site}")]
    Refused { cause: String, by: &'static str, site: Site },
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
}
