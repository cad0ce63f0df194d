//! The `.sem` and `.scope` of an access, an arrival or a fence (chapter 8).

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Semantics {
    pub ordering: Ordering,
    pub scope: Scope,
}

impl Semantics {
    pub const WEAK: Semantics = Semantics::new(Ordering::Weak, Scope::Block);

    pub const fn new(ordering: Ordering, scope: Scope) -> Semantics {
        Semantics { ordering, scope }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ordering {
    Weak,
    /// `ld.global.nc`: weak, and through a cache that no write of the launch updates.
    NonCoherent,
    /// Relaxed, at the system's scope (8.4.2).
    Volatile,
    Relaxed,
    Acquire,
    Release,
    AcquireRelease,
    /// `fence.sc` and `membar`
    Sequential,
}

impl Ordering {
    pub fn is_strong(self) -> bool {
        !matches!(self, Ordering::Weak | Ordering::NonCoherent)
    }

    pub fn acquires(self) -> bool {
        matches!(self, Ordering::Acquire | Ordering::AcquireRelease | Ordering::Sequential)
    }

    pub fn releases(self) -> bool {
        matches!(self, Ordering::Release | Ordering::AcquireRelease | Ordering::Sequential)
    }
}

/// `.cta`, `.cluster`, `.gpu` and `.sys`. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Block,
    Cluster,
    Device,
    System,
}
