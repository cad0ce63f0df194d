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
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
}
