//! Holds a checker's records to a limit, and to the memory that the process has left.

use crate::{Fault, has_room};

/// The host is asked again each time that the records have grown by this much.
const STEP: u64 = 64 << 20;

/// Once it has refused, the records are incomplete, and the run must end without another finding.
pub struct Budget {
    limit: u64,
    used: u64,
    /// How much may be used without asking.
    assured: u64,
    refusal: Option<Fault>,
}

impl Budget {
    /// For all the records of one launch.
    pub const LIMIT: u64 = 4 << 30;

    pub fn new(limit: u64) -> Budget {
        Budget { limit, used: 0, assured: STEP.min(limit), refusal: None }
    }

    /// Returns whether the records may have so many more bytes.
    #[inline]
    pub fn charge(&mut self, bytes: u64) -> bool {
        self.used = self.used.saturating_add(bytes);
        if self.used > self.assured {
            self.extend();
        }
        self.refusal.is_none()
    }

    #[inline]
    pub fn refund(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    #[inline]
    pub fn refusal(&self) -> Option<&Fault> {
        self.refusal.as_ref()
    }

    #[cold]
    fn extend(&mut self) {
        let Budget { limit, used, .. } = *self;
        // A table that grows is copied, and the allocator takes up to twice what is charged.
        let what = if used > limit {
            format!("a launch whose checks need over {limit} bytes of memory")
        } else if !has_room(2 * (used + STEP)) {
            format!(
                "a launch whose checks need {used} bytes, which is too much for the memory that this process has left"
            )
        } else {
            return self.assured = limit.min(used + STEP);
        };
        (self.assured, self.refusal) = (u64::MAX, Some(Fault::unsupported(what)));
    }
}
