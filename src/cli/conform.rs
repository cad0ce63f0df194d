//! `tilesim conform`.

use std::io::Write;
use std::path::PathBuf;

use tilesim_conformance::{Case, Miss, golden_folder};

use super::{Status, Stop, complain};

/// How many misses of one file are shown without `--all`.
const SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// Folders or files of golden cases [default: tilesim's own, in its source tree]
    #[arg(value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// Show every case that has not passed, not only the first few of each file
    #[arg(long)]
    all: bool,
}

pub fn conform(arguments: &Arguments, out: &mut impl Write) -> Result<Status, Stop> {
    let own = [golden_folder()];
    let paths = if arguments.paths.is_empty() { &own[..] } else { &arguments.paths };
    if arguments.paths.is_empty() && !own[0].is_dir() {
        return Err(Stop::bad_input(format!(
            "tilesim's own cases are not at {}; name the folder conformance/golden of a checkout",
            own[0].display()
        )));
    }
    let (mut cases, mut is_unreadable) = (Vec::new(), false);
    for path in paths {
        if let Err(error) = tilesim_conformance::run(path, |case| cases.push(case)) {
            complain(format!("error: {error}"));
            is_unreadable = true;
        }
    }
    for family in cases.chunk_by(|a, b| a.file == b.file) {
        let misses = family.iter().filter(|case| case.outcome.is_err());
        for miss in misses.take(if arguments.all { usize::MAX } else { SHOWN }) {
            writeln!(out, "{miss}")?;
        }
        writeln!(out, "{}: {} of {}", family[0].file.display(), passed(family), family.len())?;
    }
    writeln!(out, "passed {} of {}", passed(&cases), cases.len())?;

    let mut misses = cases.iter().filter_map(|case| case.outcome.as_ref().err());
    Ok(if is_unreadable {
        Status::BadInput
    } else if passed(&cases) == cases.len() {
        Status::Well
    } else if misses.all(|miss| matches!(miss, Miss::CannotRun(_))) {
        Status::Unsupported
    } else {
        Status::Fault
    })
}

fn passed(cases: &[Case]) -> usize {
    cases.iter().filter(|case| case.outcome.is_ok()).count()
}
