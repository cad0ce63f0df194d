//! Keeps `docs/reference/checks.md` true. With `UPDATE_DOCS=1`, it rewrites the page.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tilesim_conformance::{golden_folder, operations_with_verdicts};
use tilesim_isa::Target;
use tilesim_ops::config::{Config, Operation, Rule};

const INTRODUCTION: &str = "\
# Rules for configs

`tilesim check` refuses a [config](configs.md) for the first of these rules that it breaks, in JAX's
order. Where JAX has a message for a rule, the class and the text are JAX's (Apache 2.0, the JAX
Authors). A rule that several operations share may be listed under only one of them.

`conformance/rules/` has a config that breaks each rule. To see them with their errors and fixes:

```sh
tilesim check conformance/rules/wgmma.jsonl    # exits with 1
```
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

fn page() -> String {
    let mut page = INTRODUCTION.to_owned();
    for op in Operation::NAMES {
        writeln!(page, "\n## `{op}`\n").unwrap();
        for (line, config) in examples(op) {
            let refusal = config.check().expect_err(&line);
            let (name, reason) = (refusal.name(), refusal.reason());
            assert_eq!((config.operation.name(), config.id.as_deref()), (*op, Some(name)));
            writeln!(page, "- `{name}`: {reason}").unwrap();
        }
    }
    page
}

#[test]
fn every_example_has_a_fix_or_passes_on_another_target() {
    for (line, config) in Operation::NAMES.iter().flat_map(|op| examples(op)) {
        let elsewhere = Target::ALL.iter().map(|&target| Config { target, ..config.clone() });
        let fixes = config.suggestion().map_or_else(|| elsewhere.collect(), |fixed| vec![fixed]);
        assert!(fixes.iter().any(|fixed| fixed.check().is_ok()), "{line}");
    }
}

#[test]
fn the_page_is_current() {
    let (path, page) = (crate_file("../docs/reference/checks.md"), page());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    let is_current = fs::read_to_string(path).is_ok_and(|written| written == page);
    assert!(is_current, "the page is out of date: run this test with UPDATE_DOCS=1");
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
