//! Why a launch fails.

use tilesim_emulator::{Actor, Fault, Kind, Stop};
use tilesim_isa::gpu::tma::TensorMapError;

use crate::files::terminal::visible;
use crate::{Finding, Unsupported};

/// Why a kernel gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel is at fault.
    #[error("{}", visible(&.0.to_string()))]
    Finding(Box<Finding>),
    /// The kernel may be right, but tilesim cannot run it.
    #[error("{}", visible(&.0.to_string()))]
    Unsupported(Unsupported),
    /// The launch is malformed, or the buffers do not fit it.
    #[error("{}", visible(.0))]
    Invalid(String),
    /// Another thread asked for the end, through [`Options::interrupt`](crate::Options::interrupt).
    #[error("interrupted")]
    Interrupted,
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Finding(finding) => Error::Finding(finding),
            Stop::Unsupported(unsupported) => Error::Unsupported(unsupported),
            Stop::Interrupted => Error::Interrupted,
        }
    }
}

impl From<tilesim_frontend::Error> for Error {
    fn from(error: tilesim_frontend::Error) -> Self {
        match error {
            tilesim_frontend::Error::Unsupported(unsupported) => Error::Unsupported(unsupported),
            tilesim_frontend::Error::TensorMap { cause, site } => {
                let mut fault = Fault::new(Kind::IllegalInstruction, cause.to_string()).with_note(
                    "the driver would refuse to build the map, and the kernel would not start",
                );
                if let TensorMapError::Address { alignment, .. }
                | TensorMapError::Stride { alignment, .. } = cause
                {
                    fault = fault.with_help(format!(
                        "pad the array, so that each row that TMA copies starts on a multiple of {alignment} bytes"
                    ));
                }
                fault.at(&site, Actor::Launch).into()
            }
            tilesim_frontend::Error::Refused { cause, by, site } => {
                let fault = Fault::new(Kind::IllegalInstruction, cause);
                fault.with_note(format!("{by} would refuse this")).at(&site, Actor::Launch).into()
            }
            other => Error::Invalid(other.to_string()),
        }
    }
}
