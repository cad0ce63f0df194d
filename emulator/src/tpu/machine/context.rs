//! What stays the same for a core throughout a run.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::Program;

use crate::tpu::grid::Grid;
use crate::tpu::topology::Topology;
use crate::{Actor, Fault, Interrupt, Options, Stop};

#[derive(Clone, Copy)]
pub(in crate::tpu) struct Context<'p> {
    pub program: &'p Program,
    pub topology: Topology,
    pub grid: &'p Grid,
    pub core: u32,
    /// Whether other cores may signal its semaphores, so that it gives way to them at each wait.
    pub takes_turns: bool,
    /// The caller's, and that of the other parts of the grid.
    pub interrupts: [&'p Interrupt; 2],
    pub options: &'p Options,
}

impl Context<'_> {
    pub fn poll(&self) -> Result<(), Stop> {
        self.interrupts.into_iter().try_for_each(Interrupt::poll)
    }

    pub fn device(&self) -> u32 {
        self.topology.device_of(self.core)
    }

    pub fn actor(&self, step: &[u64]) -> Actor {
        self.topology.actor(self.core, step.to_vec())
    }

    pub fn stop(&self, fault: Fault, site: SiteId, step: &[u64]) -> Stop {
        fault.at(&self.program.sites[site], self.actor(step))
    }
}
