//! A space of configs: one record, some of whose fields are given as `choices`.

use tilesim_isa::Target;

use super::decode::decode;
use super::{Node, ReadError, Value, record};
use crate::config::Config;

/// The most values that a range may have.
const MAX_VALUES: i128 = 1 << 16;

/// The configs that one record stands for, each with a number.
#[derive(Clone, Debug)]
pub struct Space {
    fixed: Node,
    /// Each is a path such as `inputs[0].block_shape`, and its values.
    choices: Vec<(String, Vec<Node>)>,
}

impl Space {
    pub(super) fn read(mut fixed: Node) -> Result<Space, ReadError> {
        let Value::Table(entries) = &mut fixed.value else {
            return Err(ReadError::new(fixed.line, "a space must be an object"));
        };
        let mut choices: Vec<(String, Vec<Node>)> = Vec::new();
        for (_, table) in entries.extract_if(.., |(key, _)| key.eq_ignore_ascii_case("choices")) {
            let Value::Table(fields) = table.value else {
                return Err(ReadError::new(
                    table.line,
                    "`choices` must map fields to their values",
                ));
            };
            for (path, node) in fields {
                if choices.iter().any(|earlier| earlier.0.eq_ignore_ascii_case(&path)) {
                    return Err(ReadError::new(node.line, format!("`{path}` is given twice")));
                }
                let values = values(&node, &format!("choices.{path}"))?;
                choices.push((path, values));
            }
        }
        Ok(Space { fixed, choices })
    }

    /// The value of a field that is one piece of text.
    pub fn text(&self, name: &str) -> Option<String> {
        let Value::Table(entries) = &self.fixed.value else { return None };
        let (_, node) = entries.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        decode(node, name).ok()
    }

    /// Offers these values for a field, unless the space names it.
    pub fn default_to(&mut self, name: &str, values: &[&str]) {
        let is_chosen = self.choices.iter().any(|choice| choice.0.eq_ignore_ascii_case(name));
        if !is_chosen && self.text(name).is_none() {
            let node =
                |text: &&str| Node { line: self.fixed.line, value: Value::Text(text.to_string()) };
            self.choices.insert(0, (name.to_owned(), values.iter().map(node).collect()));
        }
    }

    /// How many points it has. It saturates.
    pub fn size(&self) -> u64 {
        self.choices.iter().fold(1, |all, choice| all.saturating_mul(choice.1.len() as u64))
    }

    /// The first point, and each that differs from it in one choice.
    pub fn samples(&self) -> impl Iterator<Item = u64> {
        let mut stride = 1u64;
        let others = self.choices.iter().rev().flat_map(move |(_, values)| {
            let own = stride;
            stride = stride.saturating_mul(values.len() as u64);
            (1..values.len() as u64).map(move |at| at.saturating_mul(own))
        });
        std::iter::once(0).chain(others)
    }

    /// The config with this number; the last choice changes fastest. Fields that the space does not
    /// name come from `rest`, or else have their defaults.
    pub fn point(
        &self,
        mut number: u64,
        rest: Option<&Config>,
        target: Option<Target>,
    ) -> Result<Config, ReadError> {
        let mut root = self.fixed.clone();
        for (path, values) in self.choices.iter().rev() {
            let (value, count) = (&values[(number % values.len() as u64) as usize], values.len());
            number /= count as u64;
            *place(&mut root, path).ok_or_else(|| {
                let cause = format!("`{path}` is no part of a field that the space has");
                ReadError::new(value.line, cause)
            })? = value.clone();
        }
        if let (Value::Table(entries), Some(rest)) = (&mut root.value, rest) {
            let serde_json::Value::Object(drawn) = serde_json::json!(rest) else { unreachable!() };
            for (name, value) in drawn {
                if !entries.iter().any(|(key, _)| key.eq_ignore_ascii_case(&name)) {
                    entries.push((name, from_json(value, root.line)));
                }
            }
        }
        Ok(record::read(root, target)?.config)
    }
}

/// A list, or a range that includes its end.
fn values(field: &Node, path: &str) -> Result<Vec<Node>, ReadError> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Range {
        from: i64,
        to: i64,
        step: Option<u32>,
    }
    let fail = |cause: &str| Err(ReadError::in_field(field.line, path, cause));
    let values = match &field.value {
        Value::List(values) => values.clone(),
        Value::Table(_) => {
            let Range { from, to, step } = decode(field, path)?;
            let step = step.unwrap_or(1);
            if step == 0 || (i128::from(to) - i128::from(from)) / i128::from(step) >= MAX_VALUES {
                return fail(&format!("a range may have at most {MAX_VALUES} values"));
            }
            let node = |number: i64| from_json(number.into(), field.line);
            (from..=to).step_by(step as usize).map(node).collect()
        }
        _ => return fail("expected a list of values, or `from`, `to` and `step`"),
    };
    if values.is_empty() { fail("it has no values, so the space is empty") } else { Ok(values) }
}

/// The node at `path`. A missing field is added, but not a missing item of a list.
fn place<'n>(root: &'n mut Node, path: &str) -> Option<&'n mut Node> {
    path.split(['.', '[']).take(super::MAX_DEPTH).try_fold(root, |node, part| {
        match (&mut node.value, part.strip_suffix(']')) {
            (Value::List(items), Some(index)) => items.get_mut(index.parse::<usize>().ok()?),
            (Value::Table(entries), None) => {
                let known = entries.iter().position(|(key, _)| key.eq_ignore_ascii_case(part));
                let at = known.unwrap_or(entries.len());
                if known.is_none() {
                    entries.push((part.to_owned(), Node { line: node.line, value: Value::Null }));
                }
                Some(&mut entries[at].1)
            }
            _ => None,
        }
    })
}

fn from_json(json: serde_json::Value, line: usize) -> Node {
    use serde_json::Value as Json;
    let value = match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(value),
        Json::Number(number) => Value::Number(number.to_string()),
        Json::String(text) => Value::Text(text),
        Json::Array(items) => {
            Value::List(items.into_iter().map(|it| from_json(it, line)).collect())
        }
        Json::Object(fields) => {
            Value::Table(fields.into_iter().map(|(key, it)| (key, from_json(it, line))).collect())
        }
    };
    Node { line, value }
}
