//! The nearest operation that passes its check, and how it differs.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::Check;
use tilesim_isa::Target;

/// The most repairs that one suggestion chains.
const MAX_DEPTH: usize = 16;
/// The most candidates that are kept at each depth.
const MAX_WIDTH: usize = 64;

/// Searches breadth first, so the fewest repairs win, and among those the nearest.
pub(super) fn search<C: Check + PartialEq>(operation: &C, target: Target) -> Option<C> {
    let mut refused = vec![(operation.clone(), operation.check(target).err()?)];
    let mut level = 0..1;
    for _ in 0..MAX_DEPTH {
        for at in level.clone() {
            let (parent, error) = &refused[at];
            for candidate in parent.repairs(target, error) {
                let Err(error) = candidate.check(target) else { return Some(candidate) };
                let has_room = refused.len() - level.end < MAX_WIDTH;
                if has_room && refused.iter().all(|(seen, _)| *seen != candidate) {
                    refused.push((candidate, error));
                }
            }
        }
        level = level.end..refused.len();
    }
    None
}

/// A field that a suggestion changes. It displays as `slice_shape = [64, 32] (not [64, 64])`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    /// Such as `swizzle` or `inputs[0].block_shape`.
    pub field: String,
    /// Its value in the refused config; null if it was not set.
    pub from: Value,
    /// Its value in the suggestion; null if it is to be unset.
    pub to: Value,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spaced = |value: &Value| value.to_string().replace(',', ", ");
        write!(f, "{} = {} (not {})", self.field, spaced(&self.to), spaced(&self.from))
    }
}

/// Appends the differences of two records. A list of numbers counts as one value.
pub(super) fn differences(field: &str, from: &Value, to: &Value, changes: &mut Vec<Change>) {
    match (from, to) {
        _ if from == to => {}
        (Value::Object(old), Value::Object(new)) => {
            for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
                let dot = if field.is_empty() { "" } else { "." };
                differences(&format!("{field}{dot}{key}"), &from[key], &to[key], changes);
            }
        }
        (Value::Array(old), Value::Array(new))
            if old.len() == new.len() && old.iter().all(Value::is_object) =>
        {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                differences(&format!("{field}[{index}]"), old, new, changes);
            }
        }
        _ => changes.push(Change { field: field.to_owned(), from: from.clone(), to: to.clone() }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::{Class, Rule};

    /// Passes when it is the second number. Its repairs step by one either way, and so form cycles.
    #[derive(Clone, Debug, PartialEq)]
    struct Walk(i64, i64);

    #[derive(Debug, thiserror::Error)]
    #[error("elsewhere")]
    struct Elsewhere;

    impl Rule for Elsewhere {
        fn class(&self) -> Class {
            Class::ValueError
        }

        fn name(&self) -> &'static str {
            "elsewhere"
        }

        fn reason(&self) -> &'static str {
            "The walk has not arrived."
        }
    }

    impl Check for Walk {
        type Error = Elsewhere;

        fn check(&self, _: Target) -> Result<(), Elsewhere> {
            if self.0 == self.1 { Ok(()) } else { Err(Elsewhere) }
        }

        fn repairs(&self, _: Target, _: &Elsewhere) -> Vec<Walk> {
            vec![Walk(self.0 - 1, self.1), Walk(self.0 + 1, self.1)]
        }
    }

    #[test]
    fn the_search_chains_repairs_up_to_its_bound() {
        let suggest = |walk: Walk| walk.suggestion(Target::ALL[0]);
        assert_eq!(suggest(Walk(0, 16)), Some(Walk(16, 16)));
        assert_eq!(suggest(Walk(0, 17)), None);
        assert_eq!(suggest(Walk(3, 3)), None);
    }

    #[test]
    fn changes_name_nested_fields() {
        let from = json!({"k": 1, "inputs": [{"shape": [1, 2]}, {"shape": [3, 4]}]});
        let to = json!({"k": 1, "inputs": [{"shape": [1, 2]}, {"shape": [3, 8]}], "packed": true});
        let mut changes = Vec::new();
        differences("", &from, &to, &mut changes);
        let lines: Vec<_> = changes.iter().map(Change::to_string).collect();
        assert_eq!(lines, ["inputs[1].shape = [3, 8] (not [3, 4])", "packed = true (not null)"]);
    }
}
