//! What is wrong with a kernel, as data.

mod actor;
mod advice;
mod fault;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use tilesim_isa::Site;

pub use self::actor::Actor;
pub(crate) use self::advice::Advice;
pub use self::fault::{Fault, Stop};

/// What sort of fault a [`Finding`] is. It displays and parses in kebab case, as `missing-fence`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// Two accesses to the same bytes, one of them a write, that nothing orders.
    Race,
    /// Accesses that are in order, but lack the fence between two units of a GPU.
    MissingFence,
    /// Nothing in the kernel can move.
    Deadlock,
    /// A barrier or semaphore is used against its rules.
    BarrierMisuse,
    /// A value that was never written reaches an output, an address or a branch.
    Uninitialized,
    /// An access, a DMA or a block index lies outside its buffer.
    OutOfBounds,
    /// The kernel needs more than the target has, keeps its tensor memory, or hits the step limit.
    ResourceLimit,
    /// A TPU's grid revisits an output block, or carries state along a parallel axis.
    PipelineMisuse,
    /// The chip, its compiler or its driver would refuse an operation, or its result is undefined.
    IllegalInstruction,
    /// The kernel's own check fails, or it executes a trap.
    Assertion,
    /// Two schedules leave different bits.
    Nondeterministic,
    /// The launch lacks the verdict that is required of it.
    Unproved,
}

impl Kind {
    /// Every kind, in the order of their declaration.
    pub const ALL: [Kind; 12] = [
        Kind::Race,
        Kind::MissingFence,
        Kind::Deadlock,
        Kind::BarrierMisuse,
        Kind::Uninitialized,
        Kind::OutOfBounds,
        Kind::ResourceLimit,
        Kind::PipelineMisuse,
        Kind::IllegalInstruction,
        Kind::Assertion,
        Kind::Nondeterministic,
        Kind::Unproved,
    ];
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(name: &str) -> Result<Kind, String> {
        Kind::ALL.into_iter().find(|&kind| <&str>::from(kind) == name).ok_or_else(|| {
            let kinds = Kind::ALL.map(<&str>::from).join(", ");
            format!("{name:?} is not a kind of finding; the kinds are {kinds}")
        })
    }
}

impl From<Kind> for &'static str {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Race => "race",
            Kind::MissingFence => "missing-fence",
            Kind::Uninitialized => "uninitialized",
            Kind::PipelineMisuse => "pipeline-misuse",
            Kind::Deadlock => "deadlock",
            Kind::BarrierMisuse => "barrier-misuse",
            Kind::OutOfBounds => "out-of-bounds",
            Kind::ResourceLimit => "resource-limit",
            Kind::IllegalInstruction => "illegal-instruction",
            Kind::Assertion => "assertion",
            Kind::Nondeterministic => "nondeterministic",
            Kind::Unproved => "unproved",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str((*self).into())
    }
}

/// How sure a [`Finding`] is. Checks never stop a run for a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Only suspicious.
    Warning,
    /// A chip can go wrong.
    Error,
}

/// One side of a finding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Party {
    /// The line of the operation, which knows [the calls that lead to it](Site::callers).
    #[serde(flatten, serialize_with = "with_callers")]
    pub site: Site,
    /// Who runs that line.
    #[serde(rename = "where", serialize_with = "in_words")]
    pub actor: Actor,
    /// What the actor does there, such as "reads". It may be empty.
    pub action: String,
}

pub(crate) fn with_callers<S: Serializer>(site: &Site, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Called<'a> {
        #[serde(flatten)]
        site: &'a Site,
        callers: Vec<&'a Site>,
    }
    Called { site, callers: site.callers().collect() }.serialize(serializer)
}

fn in_words<S: Serializer>(actor: &Actor, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(actor)
}

/// Something wrong with a kernel. It displays as a short report, without the source's text.
///
/// It serialises as docs/reference/formats.md says. [`Finding::reported`] adds the two keys
/// that come from its run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Each has a page in docs/findings.
    pub kind: Kind,
    /// Whether a chip can go wrong, or the kernel is only suspicious.
    pub severity: Severity,
    /// One sentence, without the places.
    pub message: String,
    /// The operation at which the fault showed.
    #[serde(flatten)]
    pub at: Party,
    /// The second operation, if there is one, such as the other access of a race.
    pub other: Option<Party>,
    /// The kernel's own name for the memory concerned, or else a description of it.
    pub buffer: Option<String>,
    /// The element of `buffer`, with tiling and swizzle undone. `None` if the layout is unknown.
    pub index: Option<Vec<i64>>,
    /// Further facts, a line each, such as the other waiters of a deadlock.
    pub notes: Vec<String>,
    /// The likely fix.
    pub help: Option<String>,
    /// The seed that replays it, if one of [`schedules`](crate::Options::schedules) showed it and the
    /// launch's own run did not.
    #[serde(skip)]
    pub seed: Option<u64>,
    /// An address that lies in none of the launch's buffers. Whoever owns the memory may know more.
    #[doc(hidden)]
    #[serde(skip)]
    pub address: Option<u64>,
}

impl Finding {
    /// The finding with the `seed` that replays it and its `report` for people, as the command's
    /// `--json` and Python's `to_json` give it.
    pub fn reported(&self, seed: Option<u64>, report: String) -> impl Serialize {
        #[derive(Serialize)]
        struct Reported<'a> {
            #[serde(flatten)]
            finding: &'a Finding,
            seed: Option<u64>,
            report: String,
        }
        Reported { finding: self, seed: self.seed.or(seed), report }
    }

    /// Names `device` on each side that has none yet.
    #[doc(hidden)]
    pub fn place_on(&mut self, device: usize) {
        let parties = std::iter::once(&mut self.at).chain(&mut self.other);
        parties.for_each(|party| party.actor.place_on(device));
    }

    /// Equal for findings that repeat each other, and seldom for others.
    pub(crate) fn line_numbers(&self) -> [u32; 2] {
        let sum = |party: &Party| party.site.chain().fold(0, |sum, it| it.line.wrapping_add(sum));
        let (one, other) = (sum(&self.at), self.other.as_ref().map_or(0, sum));
        [one.min(other), one.max(other)]
    }

    /// Whether the two are of one kind and severity, at one pair of lines in either order.
    pub(crate) fn is_repeated_by(&self, later: &Finding) -> bool {
        self.identity() == later.identity()
    }

    /// What a finding shares with those that repeat it. A side has its line and those of its callers.
    #[doc(hidden)]
    pub fn identity(&self) -> (Kind, Severity, [Vec<(&str, u32)>; 2]) {
        let mut lines = [Some(&self.at), self.other.as_ref()].map(|party| {
            let chain = party.into_iter().flat_map(|party| party.site.chain());
            chain.map(|site| (&*site.file, site.line)).collect::<Vec<_>>()
        });
        lines.sort_unstable();
        (self.kind, self.severity, lines)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Warning => "warning",
            Severity::Error => "error",
        };
        write!(f, "{severity}[{}]: {}", self.kind, self.message)?;
        for party in std::iter::once(&self.at).chain(&self.other) {
            write!(f, "\n  --> {}, in {}", party.site, party.actor)?;
            let callers = party.site.describe_callers(Site::to_string);
            callers.iter().try_for_each(|caller| write!(f, "\n      {caller}"))?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\n  = note: {note}"))?;
        self.help.iter().try_for_each(|help| write!(f, "\n  = help: {help}"))?;
        self.seed
            .iter()
            .try_for_each(|seed| write!(f, "\n  = note: `seed={seed}` replays this run"))
    }
}

/// A buffer as a sentence has it: the kernel's own name in backticks, and a description as it is.
pub(crate) fn quoted(buffer: &str) -> String {
    if buffer.contains(' ') { buffer.to_owned() } else { format!("`{buffer}`") }
}
