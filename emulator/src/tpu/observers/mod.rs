//! Whatever follows a run through its events: the checks, the probe, and the isolation of a part.
//!
//! A new check is a module here, with a field and a call in `checker.rs`.

mod checker;
mod definedness;
mod doubt;
mod isolation;
mod iterations;
mod outlasting;
mod probe;
mod promises;
mod races;
mod reporter;
mod revisits;
mod sharing;

use tilesim_isa::tpu::Program;

use self::checker::Checker;
pub(super) use self::isolation::Claims;
use self::isolation::Isolation;
use self::probe::Probed;
use self::reporter::Reporter;
use super::events::{Event, Observer, Safepoint};
use super::grid::Grid;
use super::memory::{AllocationId, Memory};
use super::topology::Topology;
use crate::check::Budget;
use crate::probe::Moment;
use crate::{Checks, Fault, Options, Report, Stop};

/// The probe comes first, so that a finding's place on the timeline is after its event.
pub(super) struct Observers<'a> {
    probe: Option<Box<Probed<'a>>>,
    isolation: Option<Isolation<'a>>,
    checker: Option<Checker<'a>>,
}

impl<'a> Observers<'a> {
    /// Those that `options` ask for. `grids` has each device's.
    pub fn new(
        program: &'a Program,
        topology: Topology,
        grids: &'a [Grid],
        options: &'a Options,
        report: &'a mut Report,
    ) -> Self {
        let reporter = Reporter::new(program, topology, grids, options, report);
        Observers {
            probe: Probed::new(program, topology, options),
            isolation: None,
            checker: (options.checks != Checks::Off).then(|| Checker::new(reporter)),
        }
    }

    /// For one of the parts of a grid that run side by side.
    pub fn of_part(
        program: &'a Program,
        topology: Topology,
        grid: &'a Grid,
        claims: &'a Claims,
        options: &'a Options,
        report: &'a mut Report,
    ) -> Self {
        let mut all =
            Observers::new(program, topology, std::slice::from_ref(grid), options, report);
        let budget = || Budget::new(Budget::LIMIT / (2 * rayon::current_num_threads() as u64));
        if let Some(checker) = &mut all.checker {
            checker.reporter.budget = budget();
            checker.definedness.trusts_outputs = true;
        }
        Observers { isolation: Some(Isolation::new(claims, budget())), ..all }
    }

    /// Lets the probe keep the memories as the run has left them.
    pub fn conclude(&self, has_ended: bool, memory: &Memory) {
        let definedness = self.checker.as_ref().map(|checker| &checker.definedness);
        let moment = if has_ended { Moment::End } else { Moment::Failure };
        self.probe.iter().for_each(|probe| probe.offer(Some(moment), (memory, definedness)));
    }
}

impl Observer for Observers<'_> {
    #[inline(always)]
    fn observe(&mut self, event: Event, memory: &Memory) {
        if let Some(probe) = &mut self.probe {
            probe.observe(event, memory);
        }
        if let Some(isolation) = &mut self.isolation {
            isolation.observe(event, memory);
        }
        if let Some(checker) = &mut self.checker {
            checker.observe(event, memory);
        }
    }

    #[inline(always)]
    fn safepoint(&mut self, point: Safepoint, memory: &Memory) -> Result<(), Stop> {
        if let Some(probe) = &mut self.probe {
            let definedness = self.checker.as_ref().map(|checker| &checker.definedness);
            probe.safepoint(point, (memory, definedness))?;
        }
        if let Some(isolation) = &mut self.isolation {
            isolation.safepoint(point, memory)?;
        }
        if let Some(checker) = &mut self.checker {
            checker.safepoint(point, memory)?;
        }
        Ok(())
    }

    fn explain_deadlock(&self, fault: Fault, is_own: impl Fn(AllocationId) -> bool) -> Fault {
        match &self.checker {
            Some(checker) => checker.explain_deadlock(fault, is_own),
            None => fault,
        }
    }
}
