//! Finds an output block that the grid comes back to, although it is not read back.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;

use super::reporter::{Reporter, Stamp};
use crate::tpu::events::Event;
use crate::tpu::memory::{AllocationId, Index, View};
use crate::{Fault, Kind};

/// A core, an output, and a block's index.
type Block = (u32, AllocationId, Index);

/// The step at which each block was left.
#[derive(Default)]
pub(super) struct Revisits(FxHashMap<Block, u64>);

impl Revisits {
    #[inline(always)]
    pub fn observe(&mut self, event: Event, run: &mut Reporter) {
        match event {
            Event::OutputBlockLeft { array, index } => {
                let Stamp { core, step, .. } = run.now(SiteId::UNKNOWN);
                if self.0.insert((core, array.allocation, index.clone()), step).is_none() {
                    run.budget.charge(2 * size_of::<(Block, u64)>() as u64);
                }
            }
            Event::OutputBlockEntered { site, array, index } => self.enter(site, array, index, run),
            _ => {}
        }
    }

    fn enter(&self, site: SiteId, array: &View, index: &Index, run: &mut Reporter) {
        let Some(&step) = self.0.get(&(run.core, array.allocation, index.clone())) else { return };
        let name = &run.arrays[array.allocation].name;
        let message = format!("the block {index:?} of `{name}` is visited again after it was left");
        let fault = Fault::new(Kind::PipelineMisuse, message)
            .in_buffer(name, None)
            .with_note("an output block is not read back, so what was written to it is lost")
            .with_help(
                "make the grid axes that this index map ignores the last ones, or ask for a \
                 read-back with `pipeline_mode=pl.Buffered(2, revisit=pl.RevisitMode.ANY)`",
            );
        let left = run.party(Stamp { step, ..run.now(site) }, "leaves the block");
        run.error(fault, run.here(site, "enters it again"), Some(left));
    }
}
