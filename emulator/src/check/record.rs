//! What a shadow store remembers of an access, and when two accesses race.

use std::fmt;

use super::{Clock, Epoch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
}

impl fmt::Display for AccessKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            AccessKind::Read => "read",
            AccessKind::Write => "write",
        })
    }
}

/// When an access completes. That is an [`Epoch`], unless only a later wait can tell which.
pub trait Completion {
    fn happens_before(&self, clock: &Clock) -> bool;
}

impl Completion for Epoch {
    #[inline]
    fn happens_before(&self, clock: &Clock) -> bool {
        Epoch::happens_before(*self, clock)
    }
}

/// One access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<By, End = Epoch> {
    /// Who made it and on which line, in the checker's own terms.
    pub by: By,
    pub kind: AccessKind,
    pub end: End,
}

impl<By, End: Completion> Record<By, End> {
    #[inline]
    pub fn writes(&self) -> bool {
        self.kind == AccessKind::Write
    }

    /// Whether it races with such an access to the same bytes, made at `clock`.
    #[inline]
    pub fn races_with(&self, kind: AccessKind, clock: &Clock) -> bool {
        (self.writes() || kind == AccessKind::Write) && !self.end.happens_before(clock)
    }
}
