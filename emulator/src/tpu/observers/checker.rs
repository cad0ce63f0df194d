//! The checks of a run, as one observer.

use super::definedness::Definedness;
use super::iterations::Iterations;
use super::outlasting::Outlasting;
use super::promises::Promises;
use super::races::Races;
use super::reporter::Reporter;
use super::revisits::Revisits;
use super::sharing::Sharing;
use crate::tpu::events::{Event, Observer, Safepoint};
use crate::tpu::memory::{AllocationId, Memory};
use crate::{Fault, Stop};

pub(super) struct Checker<'a> {
    pub reporter: Reporter<'a>,
    races: Races,
    pub definedness: Definedness,
    promises: Promises,
    revisits: Revisits,
    sharing: Sharing,
    outlasting: Option<Box<Outlasting>>,
    iterations: Option<Box<Iterations>>,
}

impl<'a> Checker<'a> {
    pub fn new(reporter: Reporter<'a>) -> Self {
        Checker {
            races: Races::new(reporter.topology.cores()),
            definedness: Definedness::default(),
            promises: Promises::default(),
            revisits: Revisits::default(),
            sharing: Sharing::new(&reporter),
            outlasting: Outlasting::new(&reporter),
            iterations: Iterations::new(&reporter),
            reporter,
        }
    }
}

impl Observer for Checker<'_> {
    #[inline(always)]
    fn observe(&mut self, event: Event, memory: &Memory) {
        self.reporter.observe(event);
        self.races.observe(event, memory, &mut self.reporter);
        self.definedness.observe(event, &mut self.reporter);
        self.promises.observe(event, &self.reporter);
        self.revisits.observe(event, &mut self.reporter);
        self.sharing.observe(event, &mut self.reporter);
        if let Some(outlasting) = &mut self.outlasting {
            outlasting.observe(event, &mut self.reporter);
        }
        if let Some(iterations) = &mut self.iterations {
            iterations.observe(event, memory, &mut self.reporter);
        }
    }

    #[inline(always)]
    fn safepoint(&mut self, point: Safepoint, memory: &Memory) -> Result<(), Stop> {
        self.races.safepoint(point, &mut self.reporter);
        self.definedness.safepoint(point, &mut self.reporter);
        self.promises.safepoint(point, &mut self.reporter);
        self.sharing.safepoint(point, &mut self.reporter);
        if let (Some(outlasting), Safepoint::End) = (&mut self.outlasting, point) {
            outlasting.end(&mut self.reporter);
        }
        if let Some(iterations) = &mut self.iterations {
            iterations.safepoint(point, memory, &mut self.reporter);
        }
        self.reporter.safepoint(point)
    }

    fn explain_deadlock(&self, fault: Fault, is_own: impl Fn(AllocationId) -> bool) -> Fault {
        self.races.semaphores.explain_deadlock(fault, is_own, &self.reporter)
    }
}
