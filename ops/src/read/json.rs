//! JSON and JSON Lines, as one stream of objects and arrays of objects.

use std::{fmt, iter};

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Lines, MAX_DEPTH, MAX_DOCUMENT_BYTES, Node, ReadError, Value};

pub(super) fn records<'a>(
    text: &'a str,
    lines: &'a Lines,
) -> impl Iterator<Item = Result<Node, ReadError>> + 'a {
    let mut stream = Stream { text, lines, rest: text, ran_off_the_end: false };
    iter::from_fn(move || stream.next()).flat_map(|node| match node {
        Ok(Node { value: Value::List(records), .. }) => records.into_iter().map(Ok).collect(),
        other => vec![other],
    })
}

struct Stream<'a> {
    text: &'a str,
    lines: &'a Lines,
    rest: &'a str,
    /// Once a record has, each is parsed alone, lest every later one scan to the end too.
    ran_off_the_end: bool,
}

impl<'a> Stream<'a> {
    fn next(&mut self) -> Option<Result<Node, ReadError>> {
        // Files that were joined have byte-order marks in the middle.
        self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let text = if self.ran_off_the_end { first_record(self.rest) } else { self.rest };
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        Some(match values.next()? {
            Ok(raw) if raw.get().starts_with(['{', '[']) => {
                self.rest = &self.rest[values.byte_offset()..];
                self.node(raw, 0)
            }
            other => {
                self.ran_off_the_end |= other.is_err_and(|error| error.is_eof());
                Err(self.skip_bad_record())
            }
        })
    }

    fn skip_bad_record(&mut self) -> ReadError {
        let (bad, line) = (first_record(self.rest), self.line_of(self.rest));
        self.rest = &self.rest[bad.len()..];
        // On its own, a record that was cut short ends early instead of running into the next.
        match serde_json::from_str::<&RawValue>(bad.trim_end()) {
            Err(error) if bad.starts_with(['{', '[']) => syntax_error(bad, line, &error),
            _ => {
                let start: String = bad.chars().take_while(|c| !c.is_control()).take(24).collect();
                ReadError::new(line, format!("expected a JSON object, but found {start:?}"))
            }
        }
    }

    fn line_of(&self, part: &str) -> usize {
        self.lines.at(part.as_ptr().addr() - self.text.as_ptr().addr())
    }

    fn node(&self, raw: &'a RawValue, depth: usize) -> Result<Node, ReadError> {
        let (text, line) = (raw.get(), self.line_of(raw.get()));
        if depth > MAX_DEPTH {
            return Err(ReadError::new(line, "the values are nested too deeply"));
        }
        if text.len() > MAX_DOCUMENT_BYTES {
            return Err(ReadError::too_large(line));
        }
        let invalid = |error| syntax_error(text, line, &error);
        let value = match text.as_bytes()[0] {
            b'n' => Value::Null,
            b't' | b'f' => Value::Bool(text == "true"),
            b'"' => Value::Text(serde_json::from_str(text).map_err(invalid)?),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
                let items = items.into_iter().map(|item| self.node(item, depth + 1));
                Value::List(items.collect::<Result<_, _>>()?)
            }
            b'{' => {
                let Entries(entries) = serde_json::from_str(text).map_err(invalid)?;
                let entry = |(key, value)| Ok((key, self.node(value, depth + 1)?));
                Value::Table(entries.into_iter().map(entry).collect::<Result<_, _>>()?)
            }
            _ => Value::Number(text.to_owned()),
        };
        Ok(Node { line, value })
    }
}

/// The text up to the next line that looks like the start of a record. An array is one piece.
fn first_record(text: &str) -> &str {
    let opens_a_record = |line: &str| {
        line.starts_with('{') || (line.trim_start().starts_with('{') && line.contains("\"op\""))
    };
    let is_array = text.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with('{'));
    let lines = text.split_inclusive('\n').enumerate();
    let own = lines.take_while(|&(index, line)| index == 0 || is_array || !opens_a_record(line));
    &text[..own.map(|(_, line)| line.len()).sum()]
}

fn syntax_error(json: &str, first_line: usize, error: &serde_json::Error) -> ReadError {
    let line = first_line + error.line().saturating_sub(1);
    if error.is_eof() {
        return ReadError::new(line, "the JSON ends in the middle of a record; is it truncated?");
    }
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    let lines_before = json.split_inclusive('\n').take(line - first_line);
    let offset = lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
    let cause = match json.split_at_checked(offset) {
        Some((before, at)) if before.trim_end().ends_with(',') && at.starts_with(['}', ']']) => {
            "a comma comes before this closing bracket"
        }
        _ => cause,
    };
    ReadError::new(line, format!("invalid JSON at column {}: {cause}", error.column()))
}

/// An object's entries in order. A map would drop a repeated key in silence.
struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
