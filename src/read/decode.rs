//! Serde over [`Node`]s: names in any letter case, no unknown fields, and errors with a place.

use std::fmt;

use serde::de::value::SeqDeserializer;
use serde::de::{self, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor};
use tilesim_isa::spelling::closest;

use super::{Node, ReadError, Value};

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct Error {
    cause: String,
    /// The line and the path of the innermost value that knows of the error.
    place: Option<(usize, String)>,
}

impl Error {
    pub(super) fn at(mut self, field: &Field) -> Error {
        self.place.get_or_insert_with(|| (field.node.line, field.path.clone()));
        self
    }

    pub(super) fn into_read_error(self, record_line: usize) -> ReadError {
        match self.place {
            Some((line, path)) if !path.is_empty() => {
                ReadError::new(line, format!("`{path}`: {}", self.cause))
            }
            place => ReadError::new(place.map_or(record_line, |(line, _)| line), self.cause),
        }
    }

    pub(super) fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
        de::Error::custom(match closest(name, known.iter().copied()) {
            Some(guess) => format!("unknown {what} `{name}`; did you mean `{guess}`?"),
            None => format!("unknown {what} `{name}`; expected one of {}", known.join(", ")),
        })
    }
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(cause: T) -> Error {
        Error { cause: cause.to_string(), place: None }
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Error {
        Error::unknown("value", name, known)
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Error {
        let found = match found {
            Unexpected::Unit => "null".to_owned(),
            Unexpected::Seq => "a list".to_owned(),
            Unexpected::Map => "an object".to_owned(),
            other => other.to_string(),
        };
        de::Error::custom(format!("expected {expected}, but found {found}"))
    }
}

/// A node, and the way to it from its record.
#[derive(Clone)]
pub(super) struct Field<'a> {
    pub node: &'a Node,
    pub path: String,
}

/// Refuses a key that is not one of `known`.
pub(super) fn check_keys(table: &Field, known: &[&str]) -> Result<(), Error> {
    let Value::Table(entries) = &table.node.value else { return Ok(()) };
    match entries.iter().find(|(key, _)| !known.contains(&&*key.to_lowercase())) {
        Some((key, node)) => {
            Err(Error::unknown("field", key, known).at(&Field { node, path: table.path.clone() }))
        }
        None => Ok(()),
    }
}

impl Field<'_> {
    pub(super) fn decode<T: de::DeserializeOwned>(self) -> Result<T, Error> {
        self.decode_seed(std::marker::PhantomData)
    }

    fn decode_seed<'de, S: de::DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.clone()).map_err(|error| error.at(&self))
    }

    fn mismatch(&self, expected: &str) -> Error {
        let number;
        let found = match &self.node.value {
            Value::Null => Unexpected::Unit,
            Value::Bool(value) => Unexpected::Bool(*value),
            Value::Number(text) => {
                number = format!("the number {text}");
                Unexpected::Other(&number)
            }
            Value::Text(text) => Unexpected::Str(text),
            Value::List(_) => Unexpected::Seq,
            Value::Table(_) => Unexpected::Map,
        };
        <Error as de::Error>::invalid_type(found, &expected).at(self)
    }

    fn integer<T: TryFrom<i128>>(&self, min: i128, max: i128) -> Result<T, Error> {
        let Value::Number(text) = &self.node.value else { return Err(self.mismatch("an integer")) };
        // Programs that compute sizes in floats write `128.0`.
        let whole = text.strip_suffix(".0").unwrap_or(text);
        if !whole.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(self.mismatch("an integer"));
        }
        whole.parse().ok().and_then(|value: i128| T::try_from(value).ok()).ok_or_else(|| {
            let cause = match (whole.starts_with('-'), min) {
                (true, 0) => format!("{text} is negative"),
                (true, _) => format!("{text} overflows; the least value is {min}"),
                (false, _) => format!("{text} overflows; the largest value is {max}"),
            };
            <Error as de::Error>::custom(cause).at(self)
        })
    }
}

impl<'de> IntoDeserializer<'de, Error> for Field<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $ty:ty;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.integer(<$ty>::MIN.into(), <$ty>::MAX.into())?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let path = &self.path;
        let result = match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(text) if text.starts_with('-') => return self.deserialize_i64(visitor),
            Value::Number(_) => return self.deserialize_u64(visitor),
            Value::Text(text) if is_null(text) => visitor.visit_unit(),
            Value::Text(text) => visitor.visit_string(text.trim().to_lowercase()),
            Value::List(items) => {
                let item = |(index, node)| Field { node, path: format!("{path}[{index}]") };
                SeqDeserializer::new(items.iter().enumerate().map(item)).deserialize_any(visitor)
            }
            Value::Table(entries) => {
                let dot = if path.is_empty() { "" } else { "." };
                let entries = entries.iter().map(|(key, node)| {
                    (key.to_lowercase(), Field { node, path: format!("{path}{dot}{key}") })
                });
                visitor.visit_map(Entries { entries, value: None })
            }
        };
        result.map_err(|error: Error| error.at(&self))
    }

    integers! {
        deserialize_u8 visit_u8 u8;
        deserialize_u16 visit_u16 u16;
        deserialize_u32 visit_u32 u32;
        deserialize_u64 visit_u64 u64;
        deserialize_i32 visit_i32 i32;
        deserialize_i64 visit_i64 i64;
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.node.value {
            Value::Null => visitor.visit_none(),
            Value::Text(text) if is_null(text) => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.node.value {
            Value::List(_) => self.deserialize_any(visitor),
            _ => Err(self.mismatch("a list")),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        match &self.node.value {
            Value::List(items) if items.len() != len => {
                let cause = format!("expected a list of {len}, but it has {}", items.len());
                Err(<Error as de::Error>::custom(cause).at(&self))
            }
            _ => self.deserialize_seq(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if !matches!(self.node.value, Value::Table(_)) {
            return Err(self.mismatch("an object"));
        }
        check_keys(&self, fields)?;
        self.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match &self.node.value {
            Value::Text(text) => visitor.visit_enum(text.trim().to_lowercase().into_deserializer()),
            _ => Err(self.mismatch(&format!("one of {}", variants.join(", ")))),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct
        tuple_struct map identifier ignored_any
    }
}

fn is_null(text: &str) -> bool {
    text.eq_ignore_ascii_case("null") || text.eq_ignore_ascii_case("none")
}

/// A table's entries. Errors that a type raises after it has read its value get their place here.
struct Entries<'a, I> {
    entries: I,
    value: Option<Field<'a>>,
}

impl<'de, 'a, I: Iterator<Item = (String, Field<'a>)>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Error;

    fn next_key_seed<K: de::DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: de::DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().expect("serde asks for a key before its value").decode_seed(seed)
    }
}
