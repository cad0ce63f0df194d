//! Keeps `docs/checks.md` true. `UPDATE_DOCS=1 cargo test --test checks_page` rewrites it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tilesim_conformance::{golden_folder, operations_with_verdicts};
use tilesim_ops::config::{Change, Config, Operation, Rule};

const INTRODUCTION: &str = "\
# Checks

Every rule of `tilesim check`, each with a config that breaks it, the answer, the reason and the
nearest fix. A config is refused by the first rule that it breaks, in JAX's order. Where JAX has a
message for a rule, the class and the text are JAX's (Apache 2.0, the JAX Authors). A rule that
several operations share may be shown under only one of them.

This page is made from `conformance/rules/` by `UPDATE_DOCS=1 cargo test --test checks_page`.
";

fn crate_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Each line of a file, and its config.
fn configs(path: &Path) -> Vec<(String, Config)> {
    let text = fs::read_to_string(path).unwrap_or_else(|cause| panic!("{path:?}: {cause}"));
    let parse = |line: &str| {
        let mut fields: Value = serde_json::from_str(line).unwrap();
        fields.as_object_mut().unwrap().remove("expect");
        (line.to_owned(), serde_json::from_value(fields).unwrap())
    };
    text.lines().map(parse).collect()
}

fn examples(op: &str) -> Vec<(String, Config)> {
    configs(&crate_file(&format!("rules/{op}.jsonl")))
}

fn fix(config: &Config) -> String {
    if let Some(passing) = config.suggestion() {
        assert_eq!(passing.check(), Ok(()));
        let code = |change: &Change| format!("`{change}`");
        return config.changes(&passing).iter().map(code).collect::<Vec<_>>().join(", ");
    }
    let passes = |&&target: &&_| Config { target, ..config.clone() }.check().is_ok();
    let target = tilesim_isa::Target::ALL.iter().find(passes);
    let target = target.unwrap_or_else(|| panic!("nothing mends the example {:?}", config.id));
    format!("another target, such as `{target}`")
}

fn page() -> String {
    let links = Operation::NAMES.iter().map(|op| format!("[`{op}`](#{op})"));
    let mut page = format!("{INTRODUCTION}\n{}\n", links.collect::<Vec<_>>().join(" | "));
    for op in Operation::NAMES {
        writeln!(page, "\n## {op}").unwrap();
        for (line, config) in examples(op) {
            let refusal = config.check().expect_err(&line);
            let (name, class, reason) = (refusal.name(), refusal.class(), refusal.reason());
            assert_eq!((config.operation.name(), config.id.as_deref()), (*op, Some(name)));
            let (message, fix) = (refusal.to_string(), fix(&config));
            let message = message.trim_end().replace('\n', "\n> ");
            write!(page, "\n### {name}\n\n```json\n{line}\n```\n\n").unwrap();
            writeln!(page, "> ```text\n> {class}: {message}\n> ```\n").unwrap();
            writeln!(page, "**Why:** {reason}\n\n**Fix:** {fix}.").unwrap();
        }
    }
    page
}

#[test]
fn the_page_is_current() {
    let (path, page) = (crate_file("../docs/checks.md"), page());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    let is_current = fs::read_to_string(path).is_ok_and(|written| written == page);
    assert!(is_current, "docs/checks.md is out of date: run this test with UPDATE_DOCS=1");
}

#[test]
fn every_rule_that_a_verdict_reaches_has_an_example() {
    let all = Operation::NAMES.iter().flat_map(|op| examples(op));
    let shown: BTreeSet<_> = all.filter_map(|(_, config)| config.id).collect();
    let verdicts = |op| configs(&golden_folder().join(format!("verdicts/{op}.jsonl")));
    let refusals =
        operations_with_verdicts().flat_map(verdicts).filter_map(|(_, c)| c.check().err());
    let reached: BTreeSet<_> = refusals.map(|refusal| refusal.name().to_owned()).collect();
    let missing: Vec<_> = reached.difference(&shown).collect();
    assert!(!reached.is_empty() && missing.is_empty(), "no example of {missing:?}");
}
