//! Stands where a chip's driver stands: kernels and modules, the memory that they are lent, their
//! launches, and captures of those.
//!
//! Nothing here knows about Python or the command line.

mod allocation;
pub mod context;
mod device;
#[warn(missing_docs)]
mod error;
pub mod files;
mod fills;
pub mod inspect;
mod kept;
#[warn(missing_docs)]
mod kernel;
mod marks;
mod module;
mod outcome;
mod rendezvous;
mod report;
mod schedules;
mod semaphores;
mod writes;

pub use allocation::Allocation;
pub use device::Device;
pub use error::Error;
pub use fills::Fills;
pub use kept::Kept;
pub use kernel::Kernel;
pub use marks::Marks;
pub use module::{HostArray, Module};
pub use outcome::{Outcome, failure_record};
pub use rendezvous::{Place, Rendezvous, Stuck};
pub use report::{SourceFiles, read_source, render};
pub use tilesim_emulator::{
    Buffers, Checks, Finding, Ignore, Options, Party, Reason, Report, Require, Severity, StandIn,
    Verdict,
};
pub use tilesim_frontend::{Array, Launch};
use tilesim_isa::target::Chip;
use tilesim_isa::{Site, Unsupported};
