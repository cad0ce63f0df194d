//! The one config of a file that a command is to work on.

use super::check::{describe, locate};
use super::source::Source;
use super::{Status, Stop};
use crate::Target;
use crate::config::{Config, ConfigFile, Record, Verdict};

pub fn legal_config(
    source: Source,
    file: &ConfigFile,
    id: Option<&str>,
    target: Option<Target>,
) -> Result<Config, Stop> {
    let mut records = file.records(target).filter(|record| {
        let own = record.as_ref().map_or_else(|error| &error.id, |record| &record.config.id);
        id.is_none() || own.as_deref() == id
    });
    let id = id.unwrap_or_default();
    let first = records.next();
    let first =
        first.ok_or_else(|| Stop::bad_input(format!("{source}: no config has the id {id:?}")))?;
    let located = |error| Stop::bad_input(locate(&error, source));
    let record = first.map_err(located)?;
    if let Some(Record { line, .. }) = records.next().transpose().map_err(located)? {
        return Err(Stop::bad_input(format!(
            "{source}:{line}: this is a second config; choose one with --id and an `id` of its own"
        )));
    }
    match Verdict::of(&record.config) {
        verdict if verdict.ok => Ok(record.config),
        verdict => Err(Stop::Report(Status::Fault, describe(&verdict, &record, source))),
    }
}
