//! TOML. It has no null, so the decoder takes the text "null" or "none" for one.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Lines, MAX_DOCUMENT_BYTES, Node, ReadError, Value};

pub(super) fn records(text: &str, lines: &Lines) -> Vec<Result<Node, ReadError>> {
    if text.len() > MAX_DOCUMENT_BYTES {
        return vec![Err(ReadError::too_large(1))];
    }
    let document = match DeTable::parse(text) {
        Ok(document) => document.into_inner(),
        Err(error) => {
            let end = text.trim_end().len();
            let offset = error.span().map_or(0, |span| span.start).min(end);
            let hint = if offset == end { "; is the file truncated?" } else { "" };
            let cause = format!("invalid TOML: {}{hint}", error.message());
            return vec![Err(ReadError::new(lines.at(offset), cause))];
        }
    };
    let mut entries = entries(&document, lines);
    match &mut entries[..] {
        [] => Vec::new(),
        [(key, Node { value: Value::List(records), .. })] if key.eq_ignore_ascii_case("config") => {
            records.drain(..).map(Ok).collect()
        }
        [(_, first), ..] => vec![Ok(Node { line: first.line, value: Value::Table(entries) })],
    }
}

fn entries(table: &DeTable, lines: &Lines) -> Vec<(String, Node)> {
    let mut entries: Vec<_> =
        table.iter().map(|(key, value)| (key.get_ref().to_string(), node(value, lines))).collect();
    entries.sort_by_key(|(_, node)| node.line);
    entries
}

/// The parser bounds the depth.
fn node(spanned: &Spanned<DeValue>, lines: &Lines) -> Node {
    let value = match spanned.get_ref() {
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Integer(integer) => {
            let value = i128::from_str_radix(integer.as_str(), integer.radix());
            Value::Number(value.map_or_else(|_| integer.to_string(), |value| value.to_string()))
        }
        DeValue::Float(float) => Value::Number(float.as_str().to_owned()),
        DeValue::Boolean(value) => Value::Bool(*value),
        DeValue::Datetime(time) => Value::Text(time.to_string()),
        DeValue::Array(items) => Value::List(items.iter().map(|item| node(item, lines)).collect()),
        DeValue::Table(table) => Value::Table(entries(table, lines)),
    };
    Node { line: lines.at(spanned.span().start), value }
}
