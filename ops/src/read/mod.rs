//! Reads configs from JSON, JSON Lines and TOML.
//!
//! Each syntax becomes a [`Node`] tree that knows its lines, and serde reads that. So every
//! syntax gets the same errors, and a bad record does not hide its neighbours.

mod decode;
mod json;
mod record;
mod space;
mod toml;

use tilesim_isa::{Target, decode_text};

pub use self::space::Space;
use crate::config::Config;

/// A config's own values nest four deep. The bound keeps recursion off the end of the stack.
const MAX_DEPTH: usize = 32;
/// For one JSON value or TOML file, whose tree is many times larger than its text.
const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// How a [`ConfigFile`] is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Syntax {
    /// One object, an array of objects, or an object on each line.
    Json,
    /// One config at the top level, or a `[[config]]` table for each.
    Toml,
}

/// A config, and the line on which it starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Counted from 1.
    pub line: usize,
    /// Well formed, but not yet checked.
    pub config: Config,
}

/// Text that is not a config.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct ReadError {
    /// The record's `id`, if that much could be read.
    pub id: Option<String>,
    /// Counted from 1.
    pub line: usize,
    /// What is wrong, without the line.
    pub cause: String,
}

impl ReadError {
    fn new(line: usize, cause: impl Into<String>) -> ReadError {
        ReadError { id: None, line, cause: cause.into() }
    }

    fn in_field(line: usize, path: &str, cause: impl Into<String>) -> ReadError {
        let cause = cause.into();
        ReadError::new(line, if path.is_empty() { cause } else { format!("`{path}`: {cause}") })
    }

    fn too_large(line: usize) -> ReadError {
        let limit = MAX_DOCUMENT_BYTES >> 20;
        ReadError::new(line, format!("the document is over {limit} MiB; use JSON Lines"))
    }
}

/// A parsed value, and the line on which it starts.
#[derive(Clone, Debug)]
struct Node {
    line: usize,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    Null,
    Bool(bool),
    /// As written, in decimal. It may be fractional, or too large for any type.
    Number(String),
    Text(String),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

/// The text of a file of configs.
///
/// ```
/// use tilesim_ops::read::ConfigFile;
///
/// let text = br#"{"op": "splat_store", "target": "H100", "shape": [128], "dtype": "bf16"}
/// {"op": "splat_store", "target": "h100", "shap": [128], "dtype": "bf16"}"#;
/// let records: Vec<_> = ConfigFile::new(text, None).records(None).collect();
/// assert!(records[0].as_ref().unwrap().config.check().is_ok());
/// assert_eq!(
///     records[1].as_ref().unwrap_err().to_string(),
///     "line 2: unknown field `shap`; did you mean `shape`?"
/// );
/// ```
#[derive(Debug)]
pub struct ConfigFile {
    text: String,
    lines: Lines,
    syntax: Syntax,
}

impl ConfigFile {
    /// Without a `syntax`, the text decides.
    pub fn new(bytes: &[u8], syntax: Option<Syntax>) -> ConfigFile {
        let text = decode_text(bytes);
        let lines = Lines(text.match_indices('\n').map(|(offset, _)| offset).collect());
        ConfigFile { syntax: syntax.unwrap_or_else(|| guess_syntax(&text)), text, lines }
    }

    /// Every record in order, or one error if there is none. A `target` replaces each record's.
    pub fn records(
        &self,
        target: Option<Target>,
    ) -> impl Iterator<Item = Result<Record, ReadError>> {
        self.nodes().map(move |node| record::read(node?, target))
    }

    #[doc(hidden)]
    pub fn space(&self) -> Result<Space, ReadError> {
        let mut nodes = self.nodes();
        let first = nodes.next().expect("there is a record or an error")?;
        match nodes.next().transpose()? {
            Some(second) => Err(ReadError::new(second.line, "a file holds only one space")),
            None => Space::read(first),
        }
    }

    fn nodes(&self) -> impl Iterator<Item = Result<Node, ReadError>> {
        let mut nodes: Box<dyn Iterator<Item = _>> = match self.syntax {
            Syntax::Json => Box::new(json::records(&self.text, &self.lines)),
            Syntax::Toml => Box::new(toml::records(&self.text, &self.lines).into_iter()),
        };
        let first = nodes.next().unwrap_or_else(|| Err(ReadError::new(1, "there is no config")));
        std::iter::once(first).chain(nodes)
    }
}

fn guess_syntax(text: &str) -> Syntax {
    let opens_an_object = |line: &str| line.trim_start_matches(['[', ' ', '\t']).starts_with('{');
    let first = text.lines().find(|line| opens_an_object(line) || line.contains('='));
    if first.is_none_or(opens_an_object) { Syntax::Json } else { Syntax::Toml }
}

/// The offsets of a text's line feeds.
#[derive(Debug)]
struct Lines(Vec<usize>);

impl Lines {
    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }
}
