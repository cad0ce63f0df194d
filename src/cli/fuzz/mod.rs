//! `tilesim fuzz`.

mod campaign;
mod cases;
mod jax;
mod summary;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use tilesim_conformance::fuzz::Tally;

use self::cases::Cases;
use super::{Status, Stop};
use crate::Target;
use crate::config::Operation;

const EXAMPLES: &str = "\
Examples:
  tilesim fuzz --op wgmma --seconds 30
  tilesim fuzz --cases 1000000 --shard 2/8
  tilesim fuzz --space tiles.toml --list";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Test only this operation; may be repeated [default: all]
    #[arg(long = "op", value_name = "OP", ignore_case = true, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(Operation::NAMES.iter().copied()))]
    operations: Vec<String>,
    /// Test only this chip, such as h100, b200 or tpu-v5e [default: all]
    #[arg(long)]
    target: Option<Target>,
    /// The random seed; the same seed gives the same cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many cases to run, in all shards together [default: 10000, or no limit with --seconds]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..1 << 62))]
    cases: Option<u64>,
    /// Stop after this many seconds [default: no limit]
    #[arg(long, value_parser = seconds)]
    seconds: Option<Duration>,
    /// Split the cases into N shards and run only shard I, counted from 0
    #[arg(long, value_name = "I/N", value_parser = shard, default_value = "0/1")]
    shard: (u64, u64),
    /// Test only the configs that this file's fields and choices allow; `-` is standard input
    #[arg(long, value_name = "FILE")]
    space: Option<PathBuf>,
    /// Print the legal configs of --space as JSON Lines, without running them
    #[arg(long, requires = "space", conflicts_with_all = ["cases", "seconds", "differential"])]
    list: bool,
    /// Test the configs in this file, such as a saved failure, instead of random ones
    #[arg(long, value_name = "FILE", conflicts_with_all = ["space", "cases", "operations"])]
    replay: Option<PathBuf>,
    /// Only compare which configs tilesim and the installed JAX reject
    #[arg(long)]
    differential: bool,
    /// The folder for failing configs, and for the state that resumes an interrupted run
    #[arg(long, value_name = "DIR", default_value = "tilesim-fuzz")]
    directory: PathBuf,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number")
}

fn shard(text: &str) -> Result<(u64, u64), &'static str> {
    let number = |text: &str| text.trim().parse::<u32>().ok().map(u64::from);
    let pair = text.split_once('/').and_then(|(index, count)| number(index).zip(number(count)));
    pair.filter(|(index, count)| index < count).ok_or("expected I/N, with I from 0 to N - 1")
}

pub fn fuzz(
    arguments: &Arguments,
    python: Option<OsString>,
    out: &mut impl Write,
) -> Result<Status, Stop> {
    let cases = Cases::new(arguments)?;
    if arguments.list {
        return list(&cases, out);
    }
    let jax = arguments.differential.then(|| jax::Installed::find(python)).transpose()?;
    let outcome = campaign::run(arguments, &cases, jax.as_ref())?;
    summary::write(arguments, &cases, jax.as_ref(), &outcome, out)?;
    if outcome.is_interrupted {
        return Ok(Status::Interrupted);
    }
    conclusion(&outcome.tally, jax.is_some())
}

/// A run that has compared nothing is no pass.
fn conclusion(tally: &Tally, compares_refusals: bool) -> Result<Status, Stop> {
    let has_compared =
        tally.passed + tally.findings > 0 || (compares_refusals && !tally.refused.is_empty());
    let (status, cause) = match () {
        _ if !tally.failures.is_empty() => return Ok(Status::Fault),
        _ if has_compared => return Ok(Status::Well),
        _ if tally.cases == 0 => (Status::BadInput, "no case was run"),
        _ if tally.refused.values().sum::<u64>() == tally.cases => {
            (Status::Fault, "every config was refused")
        }
        _ => (Status::Unsupported, "no legal config could be compared"),
    };
    Err(Stop::Report(status, format!("error: {cause}, so nothing was tested")))
}

fn list(cases: &Cases, out: &mut impl Write) -> Result<Status, Stop> {
    let (mut legal, mut first_refusal) = (0u64, None);
    for config in cases.points()? {
        let config = config?;
        match config.check() {
            Ok(()) => {
                writeln!(out, "{}", summary::record(&config))?;
                legal += 1;
            }
            Err(refusal) => drop(first_refusal.get_or_insert(refusal)),
        }
    }
    match first_refusal.filter(|_| legal == 0) {
        Some(refusal) => Err(Stop::Report(
            Status::Fault,
            format!("error: every config of the space is refused, the first with: {refusal}"),
        )),
        None => Ok(Status::Well),
    }
}
