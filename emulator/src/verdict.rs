//! What one run proves about every schedule. `docs/guides/determinism.md` has the argument.

use std::fmt;

use serde::Serialize;
use tilesim_isa::{Site, Sites, StandIns};

use crate::Finding;
use crate::finding::with_callers;

/// A launch with many racy lines gives no more reasons than these.
const MAX_REASONS: usize = 16;

/// Whether a launch does the same under every schedule, for its inputs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether every schedule is proved to end, with no finding and with the same bytes.
    /// False means only that this is not proved.
    pub deterministic: bool,
    /// Why it is not proved. Empty if it is.
    pub reasons: Vec<Reason>,
    /// The names of the waivers that it rests on.
    pub waivers: Vec<String>,
    /// The kernel's instructions whose bits are not a chip's. They do not keep it from being proved.
    pub stand_ins: Vec<StandIn>,
}

/// Something that keeps a launch from being proved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Reason {
    /// A sentence that names the line, such as "float atomics at kernel.py:41 add in any order".
    pub message: String,
    /// That line.
    #[serde(flatten, serialize_with = "with_callers")]
    pub site: Site,
}

/// An instruction that has its documented properties, but not a chip's bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StandIn {
    /// Such as `exp` or `%clock`.
    pub name: String,
    /// Where the kernel has it.
    #[serde(flatten, serialize_with = "with_callers")]
    pub site: Site,
}

impl Verdict {
    /// For what only the launch's surroundings show.
    #[doc(hidden)]
    pub fn doubt(&mut self, site: &Site, message: String) {
        self.deterministic = false;
        self.reasons.push(Reason { message, site: site.clone() });
    }
}

impl StandIn {
    #[doc(hidden)]
    pub fn all_of(marked: &StandIns, sites: &Sites) -> Vec<StandIn> {
        let all = marked.resolve(sites).into_iter();
        all.map(|(name, site)| StandIn { name: name.into(), site: site.clone() }).collect()
    }
}

impl fmt::Display for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` at {}", self.name, self.site)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.deterministic { "deterministic" } else { "not proved" })?;
        for (at, reason) in self.reasons.iter().enumerate() {
            write!(f, "{} {reason}", if at == 0 { ":" } else { ";" })?;
        }
        if !self.waivers.is_empty() {
            write!(f, " (waivers: {})", self.waivers.join(", "))?;
        }
        if !self.stand_ins.is_empty() {
            let all: Vec<_> = self.stand_ins.iter().map(StandIn::to_string).collect();
            write!(f, " (stand-ins: {})", all.join(", "))?;
        }
        Ok(())
    }
}

/// What a run has gathered towards its verdict.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    reasons: Vec<Reason>,
    waivers: Vec<&'static str>,
    /// The bytes that it leaves unwritten, by the executor's number for their buffer.
    pub(crate) unwritten: Vec<(usize, std::ops::Range<usize>)>,
}

impl Evidence {
    /// `sentence` gets the line as text.
    pub fn doubt(&mut self, site: &Site, sentence: impl FnOnce(&str) -> String) {
        self.add(Reason { message: sentence(&format!("{site:#}")), site: site.clone() });
    }

    /// Even one that is ignored, or only a warning.
    pub fn doubt_for(&mut self, finding: &Finding) {
        self.doubt(&finding.at.site, |at| format!("there is a `{}` finding at {at}", finding.kind));
    }

    pub fn rest_on(&mut self, waivers: impl IntoIterator<Item = &'static str>) {
        self.waivers.extend(waivers);
        self.waivers.sort_unstable();
        self.waivers.dedup();
    }

    /// Adds that of a part of the run.
    pub fn absorb(&mut self, part: Evidence) {
        part.reasons.into_iter().for_each(|reason| self.add(reason));
        self.rest_on(part.waivers);
        self.unwritten.extend(part.unwritten);
    }

    pub fn into_verdict(self) -> Verdict {
        let waivers = self.waivers.into_iter().map(String::from).collect();
        Verdict {
            deterministic: self.reasons.is_empty(),
            reasons: self.reasons,
            waivers,
            stand_ins: Vec::new(),
        }
    }

    fn add(&mut self, reason: Reason) {
        if self.reasons.len() < MAX_REASONS && !self.reasons.contains(&reason) {
            self.reasons.push(reason);
        }
    }
}
