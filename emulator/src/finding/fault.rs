//! Why an operation is refused, and why a run ends.

use tilesim_isa::{Producer, Site, Unsupported};

use super::{Actor, Advice, Finding, Kind, Party, Severity};

/// Why a run ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    /// The kernel is at fault.
    #[error("{0}")]
    Finding(Box<Finding>),
    /// The kernel may be right, but tilesim cannot run it.
    #[error(transparent)]
    Unsupported(Unsupported),
    /// Another thread asked for the end, through [`Options::interrupt`](crate::Options::interrupt).
    #[error("interrupted")]
    Interrupted,
}

/// Why a unit or a memory refused an operation. The executor adds who asked, and where.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(Box<Cause>);

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "`Fault` boxes it whole")]
enum Cause {
    Finding(Finding),
    Unsupported(String),
}

impl Fault {
    #[cold]
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Fault(Box::new(Cause::Finding(Finding {
            kind,
            severity: Severity::Error,
            message: message.into(),
            at: Party { site: Site::default(), actor: Actor::Launch, action: String::new() },
            other: None,
            buffer: None,
            index: None,
            notes: Vec::new(),
            help: None,
            seed: None,
            address: None,
        })))
    }

    /// `what` is a noun phrase, as in [`Unsupported`].
    #[cold]
    pub fn unsupported(what: impl Into<String>) -> Self {
        Fault(Box::new(Cause::Unsupported(what.into())))
    }

    pub fn in_buffer(self, name: impl Into<String>, index: Option<Vec<i64>>) -> Self {
        self.amend(|finding| (finding.buffer, finding.index) = (Some(name.into()), index))
    }

    pub fn with_note(self, note: impl Into<String>) -> Self {
        self.amend(|finding| finding.notes.push(note.into()))
    }

    pub fn with_help(self, help: impl Into<String>) -> Self {
        self.amend(|finding| finding.help = Some(help.into()))
    }

    pub(crate) fn at_address(self, address: u64) -> Self {
        self.amend(|finding| finding.address = Some(address))
    }

    pub fn with_other(self, other: Party) -> Self {
        self.amend(|finding| finding.other = Some(other))
    }

    /// Unless it has help already.
    pub(crate) fn with_advice(self, advice: Advice, producer: Producer) -> Self {
        self.amend(|it| _ = it.help.get_or_insert_with(|| advice.for_producer(producer).into()))
    }

    fn amend(mut self, change: impl FnOnce(&mut Finding)) -> Self {
        if let Cause::Finding(finding) = &mut *self.0 {
            change(finding);
        }
        self
    }

    pub fn at(self, site: &Site, actor: Actor) -> Stop {
        let site = site.clone();
        match *self.0 {
            Cause::Finding(finding) => Stop::Finding(Box::new(Finding {
                at: Party { site, actor, action: String::new() },
                ..finding
            })),
            Cause::Unsupported(what) => Stop::Unsupported(Unsupported { what, site }),
        }
    }
}
