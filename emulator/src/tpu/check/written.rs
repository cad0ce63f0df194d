//! Which bits of a buffer have been written.

use super::ranges::Ranges;
use super::runs::for_each_run;
use crate::tpu::view::View;

/// Its views must be within their bounds.
#[derive(Default)]
pub(in crate::tpu) struct Written(Ranges<bool>);

impl Written {
    pub fn add(&mut self, view: &View, mask: Option<&[u32]>) {
        for_each_run(view, mask, |run| self.0.set(run.bits.clone(), true));
    }

    pub fn covers(&self, view: &View) -> bool {
        let mut is_covered = true;
        for_each_run(view, None, |run| self.0.for_each(&run.bits, |_, &is| is_covered &= is));
        is_covered
    }
}
