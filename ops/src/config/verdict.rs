//! The answer to a config, with its help, as plain data.

use std::fmt;

use serde::Serialize;

use super::{Change, Class, Config, Rule};

/// What `tilesim check` says about a config. It serialises as a line of `--json`.
///
/// It formats the message and searches for a fix; [`Config::check`] alone is much faster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The config's own `id`.
    pub id: Option<String>,
    /// Whether the config passes every rule.
    pub ok: bool,
    /// Present unless `ok`. In JSON, its fields stand beside `ok`.
    #[serde(flatten)]
    pub refusal: Option<Explanation>,
}

/// Why a config is refused, and what would pass.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The exception that JAX raises.
    pub class: Class,
    /// JAX's text, where it has one.
    pub message: String,
    /// The rule's stable name, such as `swizzle-width`. docs/reference/checks.md has them all.
    pub rule: &'static str,
    /// Why the hardware or the compiler needs the rule.
    pub reason: &'static str,
    /// Changes that together make the config pass. Empty if none were found.
    pub fix: Vec<Change>,
}

impl Verdict {
    /// Checks `config` and, if it is refused, searches for the nearest one that passes.
    pub fn of(config: &Config) -> Verdict {
        let refusal = config.check().err().map(|refusal| Explanation {
            class: refusal.class(),
            message: refusal.to_string(),
            rule: refusal.name(),
            reason: refusal.reason(),
            fix: config.suggestion().map_or_else(Vec::new, |passing| config.changes(&passing)),
        });
        Verdict { id: config.id.clone(), ok: refusal.is_none(), refusal }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n  = why: {}", self.class, self.message.trim_end(), self.reason)?;
        self.fix.iter().enumerate().try_for_each(|(index, change)| {
            write!(f, "\n  {} {change}", if index == 0 { "= fix:" } else { "   and" })
        })
    }
}
