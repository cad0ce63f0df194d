//! What became of each golden case.

use std::fmt;
use std::path::PathBuf;

use tilesim_emulator::Stop;

use crate::ReadError;

/// One record, after its replay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub file: PathBuf,
    /// The record's line, or its row in a file that has only arrays, counted from 1.
    pub line: usize,
    /// The record's own name, if it has one.
    pub id: Option<String>,
    pub outcome: Outcome,
}

pub type Outcome = Result<(), Miss>;

/// Why a case has not passed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Miss {
    /// tilesim's answer is not the recorded one.
    #[error("{0}")]
    Differs(String),
    /// The record or one of its arrays is not in the format.
    #[error("damaged: {0}")]
    Damaged(String),
    /// tilesim lacks what the case needs.
    #[error("cannot run: {0}")]
    CannotRun(String),
}

impl From<ReadError> for Miss {
    fn from(error: ReadError) -> Miss {
        Miss::Damaged(error.to_string())
    }
}

impl From<Stop> for Miss {
    fn from(stop: Stop) -> Miss {
        match stop {
            Stop::Finding(finding) => Miss::Differs(format!("tilesim stopped with {finding}")),
            other => Miss::CannotRun(other.to_string()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)?;
        if let Some(id) = &self.id {
            write!(f, " (id {id})")?;
        }
        match &self.outcome {
            Ok(()) => write!(f, ": passed"),
            Err(miss) => write!(f, ": {miss}"),
        }
    }
}

/// Passes if the bits are equal, and otherwise names the first element of the row-major `shape`
/// that differs. Bits are shown as wide as `T`.
pub(crate) fn compare<T: PartialEq + fmt::LowerHex>(
    name: &str,
    shape: &[usize],
    expected: &[T],
    actual: &[T],
) -> Outcome {
    if expected.len() != actual.len() {
        let (expected, actual) = (expected.len(), actual.len());
        return Err(Miss::Differs(format!("{name}: expected {expected} elements, got {actual}")));
    }
    let mut differing = (0..expected.len()).filter(|&at| expected[at] != actual[at]);
    let Some(first) = differing.next() else { return Ok(()) };
    let (mut index, mut rest) = (shape.to_vec(), first);
    for size in index.iter_mut().rev() {
        (*size, rest) = (rest % (*size).max(1), rest / (*size).max(1));
    }
    let width = 2 + 2 * size_of::<T>();
    Err(Miss::Differs(format!(
        "{name}{index:?}: expected {:#0width$x}, actual {:#0width$x} ({} of {} elements differ)",
        expected[first],
        actual[first],
        1 + differing.count(),
        expected.len()
    )))
}
