//! What the resident clusters of a launch have used so far: steps, and memory for the checks' records.

use super::resident::Resident;
use crate::check::Budget;
use crate::gpu::events::Observer;
use crate::gpu::observers::LaunchRaces;
use crate::{Actor, Stop};

pub struct Usage {
    /// Of the clusters that have not ended.
    steps: u64,
    /// Beyond so many, it is time to see whether one of them ever does.
    patience: u64,
    records: Budget,
    /// The part of them that the launch's own checker has.
    launch_bytes: u64,
}

impl Usage {
    pub fn new(step_limit: u64) -> Usage {
        let records = Budget::new(Budget::LIMIT);
        Usage { steps: 0, patience: step_limit / 2, records, launch_bytes: 0 }
    }

    /// Comes after a turn.
    pub fn count_turn(&mut self, resident: &mut Resident) {
        let cluster = resident.cluster.as_ref();
        let steps = cluster.map_or(0, |it| it.steps());
        let bytes = cluster.map_or(0, |it| it.observers.record_bytes()) as u64;
        self.steps = self.steps + steps - std::mem::replace(&mut resident.counted_steps, steps);
        self.records.refund(std::mem::replace(&mut resident.counted_bytes, bytes));
        self.records.charge(bytes);
    }

    /// Comes after a turn has been published, and ends a launch whose records are too large.
    pub fn count_launch(&mut self, races: &LaunchRaces, resident: &Resident) -> Result<(), Stop> {
        let bytes = races.record_bytes() as u64;
        self.records.refund(std::mem::replace(&mut self.launch_bytes, bytes));
        self.records.charge(bytes);
        let Some(refusal) = self.records.refusal() else { return Ok(()) };
        let program = resident.grid.program;
        Err(refusal.clone().at(&program.sites[program.site], Actor::Launch))
    }

    pub fn is_overdue(&self) -> bool {
        self.steps > self.patience
    }

    /// Doubling keeps the time that a long launch spends on one thread a small part of the whole.
    pub fn extend_patience(&mut self) {
        self.patience = self.steps.saturating_mul(2);
    }
}
