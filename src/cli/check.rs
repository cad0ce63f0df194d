//! `tilesim check`.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::source::Source;
use super::{Status, Stop, complain};
use crate::Target;
use crate::config::{ReadError, Record, Verdict};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tilesim check copy.toml
  tilesim check --json --target b200 - < configs.jsonl")]
pub struct Arguments {
    /// Configs in JSON, JSON Lines or TOML; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one line of JSON for each config
    #[arg(long)]
    json: bool,
    /// The chip to check for, such as h100, b200 or tpu-v5e [default: each config's `target`]
    #[arg(long)]
    target: Option<Target>,
}

/// A line of `--json`. One that is not `ok` says where its config is.
#[derive(Serialize)]
struct Line<T> {
    #[serde(flatten)]
    answer: T,
    #[serde(flatten)]
    place: Option<Place>,
}

#[derive(Serialize)]
struct Place {
    file: String,
    line: usize,
}

#[derive(Serialize)]
struct Unreadable<'a> {
    id: Option<&'a str>,
    ok: bool,
    class: &'static str,
    message: &'a str,
}

pub fn check(arguments: &Arguments, out: &mut impl Write) -> Result<Status, Stop> {
    let mut statuses = Vec::new();
    for path in &arguments.files {
        let source = Source(path);
        match source.configs() {
            Ok(file) => {
                for record in file.records(arguments.target) {
                    statuses.push(match record {
                        Ok(record) => answer(&record, source, arguments.json, out)?,
                        Err(error) => report_unreadable(&error, source, arguments.json, out)?,
                    });
                }
            }
            Err(cause) => {
                out.flush()?;
                complain(format!("error: {cause}"));
                statuses.push(Status::BadInput);
            }
        }
    }
    if !arguments.json && statuses.len() > 1 {
        let [ok, refused, unreadable] = [Status::Well, Status::Fault, Status::BadInput]
            .map(|wanted| statuses.iter().filter(|&&status| status == wanted).count());
        writeln!(out, "{ok} ok, {refused} refused, {unreadable} unreadable")?;
    }
    Ok(statuses.into_iter().max().unwrap_or(Status::Well))
}

fn answer(record: &Record, source: Source, json: bool, out: &mut impl Write) -> io::Result<Status> {
    let verdict = Verdict::of(&record.config);
    if json {
        let place = (!verdict.ok).then(|| Place { file: source.to_string(), line: record.line });
        write_json(&Line { answer: &verdict, place }, out)?;
    } else {
        writeln!(out, "{}", describe(&verdict, record, source))?;
    }
    Ok(if verdict.ok { Status::Well } else { Status::Fault })
}

pub fn describe(verdict: &Verdict, record: &Record, source: Source) -> String {
    let id = verdict.id.as_ref().map_or_else(String::new, |id| format!("{id}: "));
    match &verdict.refusal {
        None => format!("{source}:{}: {id}ok", record.line),
        Some(refusal) => {
            format!("{source}:{}: {id}refused[{}]: {refusal}", record.line, refusal.rule)
        }
    }
}

pub fn locate(error: &ReadError, source: Source) -> String {
    format!("{source}:{}: {}", error.line, error.cause)
}

/// With `--json` the record still gets its line, so that answers and records stay in step.
fn report_unreadable(
    error: &ReadError,
    source: Source,
    json: bool,
    out: &mut impl Write,
) -> io::Result<Status> {
    let message = &locate(error, source);
    if json {
        let answer =
            Unreadable { id: error.id.as_deref(), ok: false, class: "ConfigError", message };
        let place = Some(Place { file: source.to_string(), line: error.line });
        write_json(&Line { answer, place }, out)?;
    }
    out.flush()?;
    complain(format!("error: {message}"));
    Ok(Status::BadInput)
}

fn write_json(line: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    writeln!(out)
}
