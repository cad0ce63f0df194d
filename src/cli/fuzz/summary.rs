//! The report of a run, for people and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};
use tilesim_conformance::fuzz::{Tally, known_rules};

use super::Arguments;
use super::campaign::Outcome;
use super::cases::Cases;
use super::jax::Installed;
use crate::config::Config;

const WIDTH: usize = 100;

/// A config as it is stored.
pub fn record(config: &Config) -> Value {
    let mut record = json!(config);
    record["version"] = tilesim_ops::config::VERSION.into();
    record
}

fn totals(tally: &Tally) -> [(&'static str, u64); 6] {
    [
        ("passed", tally.passed),
        ("refused", tally.refused.values().sum()),
        ("finding", tally.findings),
        ("unsupported", tally.unsupported.values().sum()),
        ("undecided", tally.undecided.values().sum()),
        ("failed", tally.failures.iter().map(|group| group.count).sum()),
    ]
}

pub fn counts(tally: &Tally) -> String {
    let shown = totals(tally).into_iter().filter(|&(name, count)| count > 0 || name == "failed");
    let parts: Vec<_> = shown.map(|(name, count)| format!("{count} {name}")).collect();
    format!("{} cases: {}", tally.cases, parts.join(", "))
}

fn replay(path: &Path, arguments: &Arguments) -> String {
    let path = path.display().to_string();
    let is_plain = path.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    let path = if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
    format!(
        "tilesim fuzz --replay {path}{}",
        if arguments.differential { " --differential" } else { "" }
    )
}

pub fn write(
    arguments: &Arguments,
    cases: &Cases,
    jax: Option<&Installed>,
    &Outcome { ref tally, ref saved, seconds, is_interrupted }: &Outcome,
    out: &mut impl Write,
) -> io::Result<()> {
    let known = cases.scope.operations.iter().flat_map(|(op, _)| known_rules(op));
    let missed: BTreeSet<String> = known.filter(|rule| !tally.refused.contains_key(rule)).collect();
    let replays = saved.iter().map(|path| path.as_ref().map(|path| replay(path, arguments)));
    let failures = tally.failures.iter().zip(replays);
    if arguments.json {
        let failures = failures.map(|(group, replay)| {
            let mut failure = json!(group);
            failure["replay"] = replay.into();
            failure
        });
        let report = json!({
            "seed": arguments.seed,
            "jax": jax.map(|jax| &jax.version),
            "cases": tally.cases,
            "counts": BTreeMap::from(totals(tally)),
            "failures": Vec::from_iter(failures),
            "rules": tally.refused,
            "rules_not_reached": missed,
            "features": tally.features,
            "unsupported": tally.unsupported,
            "undecided": tally.undecided,
            "interrupted": is_interrupted,
        });
        return writeln!(out, "{report}");
    }
    for (op, features) in &tally.features {
        paragraph(&format!("features of {op}"), merged(features.keys()), out)?;
    }
    paragraph(
        &format!("{} rules reached", tally.refused.len()),
        tally.refused.keys().cloned(),
        out,
    )?;
    paragraph(&format!("{} not reached", missed.len()), missed, out)?;
    for (title, causes) in [("unsupported", &tally.unsupported), ("undecided", &tally.undecided)] {
        causes.iter().try_for_each(|(cause, count)| writeln!(out, "{title} ({count}): {cause}"))?;
    }
    for (group, replay) in failures {
        writeln!(out, "\nfailed ({}): {}", group.count, group.cause)?;
        writeln!(
            out,
            "  smallest: {}\n  {}",
            json!(group.config),
            group.detail.replace('\n', "\n  ")
        )?;
        replay.iter().try_for_each(|line| writeln!(out, "  replay: {line}"))?;
    }
    let against = jax.map_or_else(String::new, |jax| format!(", against JAX {}", jax.version));
    writeln!(out, "\n{} (seed {}, {seconds:.1} s{against})", counts(tally), arguments.seed)?;
    if is_interrupted {
        writeln!(out, "interrupted: run the same command again to resume")?;
    }
    Ok(())
}

/// `a=1` and `a=2` become `a=1|2`.
fn merged<'a>(features: impl Iterator<Item = &'a String>) -> impl Iterator<Item = String> {
    let mut fields = BTreeMap::<&str, Vec<&str>>::new();
    for feature in features {
        let mut parts = feature.splitn(2, '=');
        fields.entry(parts.next().unwrap_or_default()).or_default().extend(parts);
    }
    fields.into_iter().map(|(name, values)| match values.is_empty() {
        true => name.to_owned(),
        false => format!("{name}={}", values.join("|")),
    })
}

fn paragraph(
    title: &str,
    words: impl IntoIterator<Item = String>,
    out: &mut impl Write,
) -> io::Result<()> {
    let (mut line, mut is_empty) = (format!("{title}:"), true);
    for word in words {
        if !is_empty && line.len() + word.len() >= WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, "   ".to_owned()))?;
        }
        (line, is_empty) = (format!("{line} {word}"), false);
    }
    if is_empty { Ok(()) } else { writeln!(out, "{line}") }
}
