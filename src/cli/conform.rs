//! `tilesim conform`.

use std::path::{Path, PathBuf};

use serde_json::json;
use tilesim_conformance::{Case, Miss, golden_folder};

use super::answer::{Answer, answer};
use super::source::{MAX_CONFIG_FILE_MIB, Source};
use super::{Out, Status, Stop, complain};

/// How many misses of one file are shown without `--all`.
const SHOWN: usize = 5;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tilesim conform conformance/golden/h100 my_verdicts.jsonl")]
pub struct Arguments {
    /// Folders or files of recorded cases; `-` reads configs and their expected answers from standard input
    /// [default: tilesim's own, in its source tree]
    #[arg(value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// Show every case that has not passed, not only the first few of each file
    #[arg(long)]
    all: bool,
    /// Print the counts and every failed case as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn conform(arguments: &Arguments, out: &mut Out) -> Result<Status, Stop> {
    answer(out, arguments.json, &["files", "misses"], |answer| replay_all(arguments, answer))
}

fn replay_all(arguments: &Arguments, answer: &mut Answer) -> Result<Status, Stop> {
    let own = [golden_folder()];
    let paths = if arguments.paths.is_empty() { &own[..] } else { &arguments.paths };
    if arguments.paths.is_empty() && !own[0].is_dir() {
        return Err(Stop::bad_input(
            "this package leaves out the golden data; clone tilesim's repository, \
             and run `tilesim conform PATH/TO/CLONE/conformance/golden`",
        ));
    }
    let (mut cases, mut is_unreadable) = (Vec::new(), false);
    for path in paths {
        if let Err(error) = replay(path, &mut cases) {
            complain(format!("error: {error}"));
            answer.set("error", error);
            is_unreadable = true;
        }
    }
    let shown = if arguments.all || arguments.json { usize::MAX } else { SHOWN };
    for family in cases.chunk_by(|a, b| a.file == b.file) {
        let (file, passed, all) =
            (family[0].file.display().to_string(), passed(family), family.len());
        let misses = family.iter().filter_map(|case| Some((case, case.outcome.as_ref().err()?)));
        for (case @ Case { line, id, .. }, miss) in misses.take(shown) {
            let message = miss.to_string();
            answer.push(
                "misses",
                json!({ "file": file, "line": line, "id": id, "message": message }),
            );
            answer.say(case)?;
        }
        answer.push("files", json!({ "file": file, "passed": passed, "cases": all }));
        answer.say(format_args!("{file}: {passed} of {all}"))?;
    }
    answer.set("passed", passed(&cases));
    answer.set("cases", cases.len());
    answer.say(format_args!("passed {} of {}", passed(&cases), cases.len()))?;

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

fn replay(path: &Path, cases: &mut Vec<Case>) -> Result<(), String> {
    let source = Source(path);
    if !source.is_stdin() {
        return tilesim_conformance::run(path, |case| cases.push(case))
            .map_err(|it| it.to_string());
    }
    let lines = source.bytes(MAX_CONFIG_FILE_MIB)?;
    tilesim_conformance::run_verdicts(&source.to_string(), &lines, |case| cases.push(case));
    Ok(())
}

fn passed(cases: &[Case]) -> usize {
    cases.iter().filter(|case| case.outcome.is_ok()).count()
}
