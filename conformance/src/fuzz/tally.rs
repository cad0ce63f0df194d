//! What a campaign has seen so far. It is all that is needed to go on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tilesim_ops::config::Config;

use super::{End, without_numbers};

type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub cases: u64,
    pub passed: u64,
    pub findings: u64,
    /// By rule.
    pub refused: Counts,
    pub unsupported: Counts,
    pub undecided: Counts,
    /// For each operation, what its cases that passed had.
    pub features: BTreeMap<String, Counts>,
    /// In the order of their first cases.
    pub failures: Vec<Group>,
}

/// The failures of one cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub cause: String,
    pub count: u64,
    /// The number of the first.
    pub case: u64,
    /// The smallest that is known, and what is wrong with it.
    pub config: Config,
    pub detail: String,
}

impl Tally {
    pub fn add(&mut self, case: u64, config: Config, end: End) {
        let count = |counts: &mut Counts, key: String| *counts.entry(key).or_default() += 1;
        self.cases += 1;
        match end {
            End::Passed => {
                self.passed += 1;
                let counts = self.features.entry(config.operation.name().to_owned()).or_default();
                let fields = serde_json::to_value(&config).expect("a config is plain data");
                features(&fields).into_iter().for_each(|feature| count(counts, feature));
            }
            End::Finding => self.findings += 1,
            End::Refused(rule) => count(&mut self.refused, rule.to_owned()),
            End::Unsupported(what) => count(&mut self.unsupported, what),
            End::Undecided(why) => count(&mut self.undecided, without_numbers(&why)),
            End::Failed { cause, detail } => {
                match self.failures.iter_mut().find(|group| group.cause == cause) {
                    Some(group) => group.count += 1,
                    None => self.failures.push(Group { cause, count: 1, case, config, detail }),
                }
            }
        }
    }
}

/// The settings of a config that take few values, and its ranks.
fn features(fields: &Value) -> BTreeSet<String> {
    const CHOICES: [&str; 6] = [
        "swizzle",
        "swizzle_atom",
        "interleave",
        "element_type",
        "collective_size",
        "buffer_count",
    ];
    let mut all = BTreeSet::new();
    for (name, value) in fields.as_object().into_iter().flatten().filter(|field| field.0 != "op") {
        match value {
            Value::Bool(true) => all.extend([name.clone()]),
            Value::String(text) if name != "id" => all.extend([format!("{name}={text}")]),
            Value::Number(number) if CHOICES.iter().any(|end| name.ends_with(end)) => {
                all.extend([format!("{name}={number}")]);
            }
            Value::Object(options) => {
                let is_set = |it: &Value| {
                    ![Value::Null, false.into(), 0.into(), Value::Array(Vec::new())].contains(it)
                };
                all.extend(
                    options.iter().filter(|it| is_set(it.1)).map(|it| format!("{name}.{}", it.0)),
                );
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                all.extend(items.iter().flat_map(features));
            }
            Value::Array(items) => all.extend([format!("{name}=[{}]", items.len())]),
            _ => {}
        }
    }
    all
}

/// The rules that `docs/reference/checks.md` shows under an operation.
pub fn known_rules(op: &str) -> impl Iterator<Item = String> {
    let examples = match op {
        "async_copy" => include_str!("../../rules/async_copy.jsonl"),
        "block_spec" => include_str!("../../rules/block_spec.jsonl"),
        "splat_store" => include_str!("../../rules/splat_store.jsonl"),
        "tcgen05_mma" => include_str!("../../rules/tcgen05_mma.jsonl"),
        "tensor_copy" => include_str!("../../rules/tensor_copy.jsonl"),
        "tmem_ref" => include_str!("../../rules/tmem_ref.jsonl"),
        "tpu_pipeline" => include_str!("../../rules/tpu_pipeline.jsonl"),
        _ => include_str!("../../rules/wgmma.jsonl"),
    };
    let id = |line| Some(serde_json::from_str::<Value>(line).ok()?["id"].as_str()?.to_owned());
    examples.lines().filter_map(id)
}
