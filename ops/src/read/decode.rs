//! Hands a [`Node`] to serde, and gives what serde refuses a line, a path and plain words.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer, ser};
use serde_json::Value as Json;
use serde_path_to_error::{Path, Segment};
use tilesim_isa::spelling::closest;

use super::{Node, ReadError, Value};

/// `name` is the path to `node` in its record, for messages.
pub(super) fn decode<T: DeserializeOwned>(node: &Node, name: &str) -> Result<T, ReadError> {
    let json = serde_path_to_error::serialize(node, serde_json::value::Serializer)
        .map_err(|error| Place::of(node, name, error.path()).error(error.inner()))?;
    let error = match serde_path_to_error::deserialize(&json) {
        Ok(decoded) => return Ok(decoded),
        Err(error) => error,
    };
    let (place, message) = (Place::of(node, name, error.path()), error.inner().to_string());
    if message.starts_with("unknown field") {
        let cause = unknown("field", place.key, &expected_names(&message));
        return Err(ReadError::in_field(place.node.line, &place.parent, cause));
    }
    if !message.starts_with("invalid ") && !message.starts_with("unknown variant") {
        return Err(place.error(message));
    }
    // Serde does not always say what it wanted, but it does when it is offered an empty string.
    let mut probe = json;
    probe.pointer_mut(&place.pointer).into_iter().for_each(|value| *value = Json::from(""));
    let refusal = T::deserialize(probe).err().map(|it| it.to_string()).unwrap_or_default();
    Err(place.error(mismatch(&refusal, &place.node.value)))
}

/// The canonical spelling: names in lower case, "none" as null and `128.0` as an integer.
impl Serialize for Node {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Value::Null => to.serialize_unit(),
            Value::Bool(value) => to.serialize_bool(*value),
            Value::Number(text) => match (whole(text).parse(), whole(text).parse()) {
                (Ok(unsigned), _) => to.serialize_u64(unsigned),
                (_, Ok(signed)) => to.serialize_i64(signed),
                // No field takes a float. Its own value could be a NaN, which would pass for null.
                _ => to.serialize_f64(0.5),
            },
            Value::Text(text) if is_null(text) => to.serialize_unit(),
            Value::Text(text) => to.serialize_str(&text.trim().to_lowercase()),
            Value::List(items) => to.collect_seq(items),
            Value::Table(entries) => {
                let keys: Vec<_> = entries.iter().map(|(key, _)| key.to_lowercase()).collect();
                let mut seen = HashSet::with_capacity(keys.len());
                if let Some(key) = keys.iter().find(|&key| !seen.insert(key)) {
                    return Err(ser::Error::custom(format!("duplicate field `{key}`")));
                }
                to.collect_map(keys.iter().zip(entries.iter().map(|(_, node)| node)))
            }
        }
    }
}

/// Programs that compute sizes in floats write `128.0`.
fn whole(number: &str) -> &str {
    number.strip_suffix(".0").unwrap_or(number)
}

fn is_null(text: &str) -> bool {
    text.eq_ignore_ascii_case("null") || text.eq_ignore_ascii_case("none")
}

/// Where serde's path leads. `key`, `path` and `parent` are in the file's own spelling.
struct Place<'a> {
    node: &'a Node,
    key: &'a str,
    path: String,
    parent: String,
    pointer: String,
}

impl<'a> Place<'a> {
    fn of(mut node: &'a Node, name: &str, segments: &Path) -> Place<'a> {
        let (mut key, mut path) = ("", name.to_owned());
        let (mut parent, mut pointer) = (String::new(), String::new());
        for segment in segments {
            match (segment, &node.value) {
                // Serde tries a list that stands for an item's object as its fields in order.
                (Segment::Seq { index }, Value::List(items)) if !path.ends_with(']') => {
                    (node, path) = (&items[*index], format!("{path}[{index}]"));
                    pointer += &format!("/{index}");
                }
                (Segment::Map { key: lower }, Value::Table(entries)) => {
                    let entry = entries.iter().find(|(key, _)| key.to_lowercase() == *lower);
                    let Some(entry) = entry else { break };
                    (key, node, parent) = (&entry.0, &entry.1, path);
                    path = if parent.is_empty() { key.into() } else { format!("{parent}.{key}") };
                    pointer += &format!("/{lower}");
                }
                _ => break,
            }
        }
        Place { node, key, path, parent, pointer }
    }

    fn error(&self, cause: impl ToString) -> ReadError {
        ReadError::in_field(self.node.line, &self.path, cause.to_string())
    }
}

pub(super) fn unknown(what: &str, name: &str, known: &[&str]) -> String {
    match closest(name, known.iter().copied()) {
        Some(guess) => format!("unknown {what} `{name}`; did you mean `{guess}`?"),
        None => format!("unknown {what} `{name}`; expected one of {}", known.join(", ")),
    }
}

/// The fields or variants that one of serde's messages ends with.
fn expected_names(message: &str) -> Vec<&str> {
    let list = message.rsplit(", expected ").next().unwrap_or_default();
    list.split('`').skip(1).step_by(2).collect()
}

/// Why `found` does not fit a field that gives this `refusal` for an empty string.
fn mismatch(refusal: &str, found: &Value) -> String {
    let wanted = refusal.strip_prefix("invalid type: string \"\", expected ").unwrap_or("a string");
    let length = wanted.strip_prefix("an array of length ");
    let bits = wanted.strip_prefix(['u', 'i']).and_then(|bits| bits.parse::<u32>().ok());
    let bits = bits.or((wanted == "usize").then_some(usize::BITS));
    let expected = match (found, length, bits) {
        _ if refusal.starts_with("unknown variant") => match (found, expected_names(refusal)) {
            (Value::Text(it), names) => return unknown("value", &it.trim().to_lowercase(), &names),
            (_, names) => &format!("one of {}", names.join(", ")),
        },
        (Value::List(items), Some(length), _) => {
            return format!("expected a list of {length}, but it has {}", items.len());
        }
        (Value::Number(text), _, Some(bits)) if !whole(text).contains(is_not_decimal) => {
            let is_signed = wanted.starts_with('i');
            let end = 1i128 << (bits - u32::from(is_signed));
            return match (text.starts_with('-'), is_signed) {
                (true, false) => format!("{text} is negative"),
                (true, true) => format!("{text} overflows; the least value is {}", -end),
                (false, _) => format!("{text} overflows; the largest value is {}", end - 1),
            };
        }
        (_, _, Some(_)) => "an integer",
        _ if length.is_some() || wanted == "a sequence" => "a list",
        _ if wanted.starts_with("struct ") => "an object",
        _ => wanted,
    };
    let found = match found {
        Value::Null => "null",
        Value::Text(text) if is_null(text) && expected == "a string" => "null",
        Value::Bool(value) => &format!("boolean `{value}`"),
        Value::Number(text) => &format!("the number {text}"),
        Value::Text(text) => &format!("string {text:?}"),
        Value::List(_) => "a list",
        Value::Table(_) => "an object",
    };
    format!("expected {expected}, but found {found}")
}

fn is_not_decimal(c: char) -> bool {
    !c.is_ascii_digit() && c != '-'
}
