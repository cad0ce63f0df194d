//! Fuzzing of single operations: draws configs, judges them, and shrinks those that fail.
//!
//! A case is a function of the seed and its number, so shards and threads change no result.

mod draw;
mod shrink;
mod tally;
mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};

use tilesim_ops::config::{Config, Rule};

pub use self::draw::{Drawer, Scope, case_random, targets_of};
pub use self::shrink::shrink;
pub use self::tally::{Group, Tally, known_rules};
pub use self::workers::{Subject, Workers};
use crate::reference::{self, Unequal};

/// How one case ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Passed,
    /// By the rule of this name.
    Refused(&'static str),
    /// It passes its check, and is rightly found to fault when it runs.
    Finding,
    Unsupported(String),
    /// There was nothing to hold it against, for this reason.
    Undecided(String),
    /// Failures with one `cause` are taken for the same.
    Failed {
        cause: String,
        detail: String,
    },
}

/// Checks a config and, if it is legal, holds its run against the reference. Its inputs follow
/// from the config alone, so that a saved config replays.
pub fn judge(config: &Config) -> End {
    if let Err(refusal) = config.check() {
        // Wording a refusal and mending it must not panic either.
        std::hint::black_box((refusal.to_string(), config.suggestion()));
        return End::Refused(refusal.name());
    }
    match reference::compare(config, fingerprint(&Config { id: None, ..config.clone() })) {
        Ok(()) => End::Passed,
        Err(Unequal::Finding) => End::Finding,
        Err(Unequal::Unsupported(what)) => End::Unsupported(what),
        Err(Unequal::Undecided(why)) => End::Undecided(why.to_owned()),
        Err(Unequal::Differs { result, detail }) => {
            End::Failed { cause: format!("{}: {result}", config.operation.name()), detail }
        }
    }
}

/// A panic is the failure of one case.
pub fn guarded(config: &Config, judge: impl FnOnce(&Config) -> End) -> End {
    catch_unwind(AssertUnwindSafe(|| judge(config))).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let detail = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        let cause = format!("{}: panic: {}", config.operation.name(), without_numbers(detail));
        End::Failed { cause, detail: detail.to_owned() }
    })
}

/// The first line, as it would be for any sizes.
pub fn without_numbers(text: &str) -> String {
    let mut line: Vec<char> = text.lines().next().unwrap_or_default().chars().take(100).collect();
    line.iter_mut().filter(|c| c.is_ascii_digit()).for_each(|digit| *digit = '#');
    line.dedup_by(|a, b| (*a, *b) == ('#', '#'));
    line.into_iter().collect()
}

/// FNV-1a of the JSON, which is the same in every release.
pub fn fingerprint(value: &impl serde::Serialize) -> u64 {
    let json = serde_json::to_vec(value).expect("it is plain data");
    json.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
