//! What a launch on a device came to.

use serde_json::{Value, json};
use tilesim_emulator::{Finding, Verdict};

use crate::error::Error;
use crate::kept::Kept;
use crate::report::{SourceFiles, render};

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

impl Outcome {
    /// All but what is kept, as the Python package reads it.
    pub fn record(&self, seed: u64) -> Value {
        let (Outcome { findings, printed, failure, verdict, .. }, seed) = (self, Some(seed));
        let mut files = SourceFiles::default();
        let findings: Vec<_> =
            findings.iter().map(|it| it.reported(seed, files.render(it, seed))).collect();
        let failure = failure.as_ref().map(|error| failure_record(error, seed));
        json!({ "findings": findings, "printed": printed, "failure": failure, "verdict": verdict })
    }
}

pub fn failure_record(error: &Error, seed: Option<u64>) -> Value {
    let text = error.to_string();
    match error {
        Error::Finding(finding) => {
            json!({ "type": "finding", "finding": finding.reported(seed, render(finding, seed)) })
        }
        Error::Unsupported(cause) => {
            json!({ "type": "unsupported", "text": text, "site": cause.site })
        }
        Error::Interrupted => json!({ "type": "interrupted" }),
        Error::Invalid(_) => json!({ "type": "invalid", "text": text }),
    }
}
