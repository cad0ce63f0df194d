//! What a launch on a device came to.

use tilesim_emulator::{Finding, Verdict};

use crate::error::Error;
use crate::kept::Kept;

#[derive(Default)]
pub struct Outcome {
    /// Those that did not end the launch, and that no earlier launch had.
    pub findings: Vec<Finding>,
    pub printed: String,
    pub failure: Option<Error>,
    /// Present if the kernel ran to its end.
    pub verdict: Option<Verdict>,
    pub kept: Option<Kept>,
}
