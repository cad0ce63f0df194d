//! The checkers and the probe. Each is an [`Observer`], and a new one is a field of [`Observers`].

mod allocations;
mod collectors;
mod definedness;
mod divergence;
mod probe;
mod races;

use tilesim_isa::gpu::{Program, Reg};

use self::allocations::Allocations;
use self::collectors::Collectors;
use self::definedness::Definedness;
pub use self::definedness::unwritten_outputs;
use self::divergence::Divergence;
use self::probe::Probed;
use self::races::Races;
pub use self::races::{AccessLog, LaunchRaces, Rules, Side, Sums, Trust};
use super::events::{Event, Observer};
use super::machine::{ClusterId, Field, Issue, SharedPointer, Warp};
use super::memory::{ClusterMemory, Memory, Overlay};
use crate::check::Waivers;
use crate::verdict::Evidence;
use crate::{Checks, Finding, Options, Stop};

/// What the observers of all clusters of one device have in common.
pub struct Setup<'a> {
    options: &'a Options,
    pub rules: Rules<'a>,
}

impl<'a> Setup<'a> {
    pub fn new(program: &'a Program, options: &'a Options, is_all_resident: bool) -> Self {
        Setup {
            options,
            rules: Rules::new(program, Waivers::of(options, program.producer), is_all_resident),
        }
    }
}

/// Those of one cluster that the options ask for.
pub struct Observers<'a> {
    divergence: Option<Divergence<'a>>,
    races: Option<Races<'a>>,
    definedness: Option<Definedness<'a>>,
    allocations: Option<Allocations<'a>>,
    collectors: Option<Collectors<'a>>,
    probe: Option<Box<Probed<'a>>>,
}

/// Runs `$body` for each observer that is there, in the order in which their findings are reported.
macro_rules! for_each {
    ($observers:expr, |$it:ident| $body:expr) => {
        let Observers { divergence, races, definedness, allocations, collectors, probe } = $observers;
        for_each!(@ [divergence, races, definedness, allocations, collectors, probe] $it $body);
    };
    (@ [$($field:ident),*] $it:ident $body:expr) => {
        $(if let Some($it) = $field { $body; })*
    };
}

impl Observer for Observers<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        for_each!(self, |it| it.observe(event));
    }

    #[inline]
    fn follows_every_instruction(&self, warp: u32) -> bool {
        let mut follows = false;
        for_each!(self, |it| follows |= it.follows_every_instruction(warp));
        follows
    }

    #[inline]
    fn follows_arithmetic(&self, warp: u32, registers: [Reg; 4]) -> bool {
        let mut follows = false;
        for_each!(self, |it| follows |= it.follows_arithmetic(warp, registers));
        follows
    }

    fn knows_undefined_register(&self, warp: u32, reg: Reg, lane: usize) -> bool {
        self.definedness.as_ref().is_some_and(|it| it.knows_undefined_register(warp, reg, lane))
    }

    fn knows_undefined(&self, block: usize, field: Field) -> bool {
        self.definedness.as_ref().is_some_and(|it| it.knows_undefined(block, field))
    }

    #[inline]
    fn checkpoint(&mut self, warp: &Issue, memory: &Memory) -> Result<(), Stop> {
        let Some(probe) = &mut self.probe else { return Ok(()) };
        probe.stop_at_hits(warp, memory.cluster(), self.definedness.as_ref())
    }

    fn record_bytes(&self) -> usize {
        let mut bytes = 0;
        for_each!(self, |it| bytes += it.record_bytes());
        bytes
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        for_each!(self, |it| it.report(warps, findings));
    }

    fn doubt(&mut self, evidence: &mut Evidence) {
        for_each!(self, |it| it.doubt(evidence));
    }
}

impl<'a> Observers<'a> {
    pub fn new(setup: &'a Setup, cluster: ClusterId, warps: &[Warp]) -> Self {
        let Setup { options, rules: ref rules @ Rules { program, ref waivers, .. } } = *setup;
        let checks = options.checks != Checks::Off;
        Observers {
            divergence: (checks && program.is_ptx).then(|| Divergence::new(program)),
            races: checks.then(|| Races::new(rules, cluster)),
            definedness: checks.then(|| Definedness::new(program, waivers)),
            allocations: checks.then(|| Allocations::new(program, waivers)),
            collectors: checks.then(|| Collectors::new(program)),
            probe: Probed::new(program, options, warps),
        }
    }

    pub fn is_empty(&self) -> bool {
        let mut is_empty = true;
        for_each!(self, |_it| is_empty = false);
        is_empty
    }

    /// Lends the launch's checker for a turn that has no other at the same time, or takes it back.
    /// Without it, accesses to global memory go into the log.
    pub fn swap_launch(&mut self, launch: &mut Option<Box<LaunchRaces>>) {
        self.races.iter_mut().for_each(|races| races.swap_launch(launch));
    }

    pub fn take_log(&mut self) -> AccessLog {
        self.races.as_mut().map(Races::take_log).unwrap_or_default()
    }

    /// Whether the cluster has shown that the launch must start again with less [`Trust`].
    #[inline]
    pub fn has_breach(&self, writes: &Overlay) -> bool {
        self.races.as_ref().is_some_and(|races| races.dealings.breaches(writes.rewritten()) != 0)
    }

    pub fn log_bytes(&self) -> usize {
        self.races.as_ref().map_or(0, |races| races.log.bytes())
    }

    /// Who has signalled the open phase of an mbarrier, if that is known, and whether by arriving.
    pub fn signallers(&self, at: SharedPointer) -> impl Iterator<Item = (Side, bool)> {
        self.races.iter().flat_map(move |races| races.signallers(at))
    }

    /// Lets a probe keep what there is to see of a cluster that has ended so, or has not yet ended.
    pub fn show(&self, warps: &[Warp], memory: &ClusterMemory, end: Option<Result<(), &Stop>>) {
        self.probe.iter().for_each(|it| it.show(warps, memory, self.definedness.as_ref(), end));
    }
}
