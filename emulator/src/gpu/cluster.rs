//! Runs the warps of one cluster in rounds, and notices when they can no longer move.

use std::collections::VecDeque;

use tilesim_isa::gpu::Program;

use super::barrier::Barriers;
use super::grid::{Grid, Outside};
use super::lanes::LaneChecker;
use super::launch_control::Response;
use super::limits::warps_per_block;
use super::mbarrier::Mbarriers;
use super::memory::{ClusterMemory, Global, Memory};
use super::operand::Operands;
use super::order::Order;
use super::probed::Probed;
use super::signals::HeldSignals;
use super::step::Context;
use super::warp::Warp;
use super::{deadlock, launch_control};
use crate::gpu::access::Access;
use crate::probe::{Moment, Track};
use crate::random::Random;
use crate::{Checks, Report, Stop};

/// A turn ends after this many rounds if other clusters may be waiting for its writes.
const ROUNDS_PER_SHORT_TURN: u32 = 64;
/// Any turn ends once this much waits to be published, which bounds a launch's memory.
const MAX_UNPUBLISHED_BYTES: usize = 1 << 20;
/// Bounds the memory of a loop that keeps asking for work and never waits.
const MAX_RESPONSES_IN_FLIGHT: usize = 1 << 10;
/// After this many rounds with no effect, diverged lanes may run ahead of their warp.
const QUIET_BEFORE_RUNNING_AHEAD: u64 = 4;
/// After this many, a cluster that polls global memory most likely waits for another.
const QUIET_BEFORE_DOZING: u64 = 8;
/// After this many, the cluster starts to look for a state that repeats. A power of two.
const QUIET_BEFORE_WATCHING: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Finished,
    Paused,
    /// A warp is about to signal, and does so in the next turn.
    Signalling,
    /// It goes round in circles, which only another cluster's write can end.
    Spinning,
}

/// The parts of a cluster that all its warps use.
pub(super) struct Units {
    pub mbarriers: Mbarriers,
    pub barriers: Barriers,
    pub operands: Operands,
    /// How many groups each warp has committed.
    pub wgmma_groups: Vec<u64>,
    /// How often a clock has been read.
    pub clock: u32,
    /// Oldest first.
    pub responses: VecDeque<Response>,
    pub signals: HeldSignals,
    /// How many instructions the warps have run or tried.
    pub steps: u64,
    /// Present for a PTX kernel, unless checks are off.
    pub lanes: Option<Box<LaneChecker>>,
    /// Space for one instruction's data on its way.
    pub staging: Vec<u8>,
    pub accumulator: Vec<u32>,
}

pub(super) struct Cluster {
    warps: Vec<Warp>,
    memory: ClusterMemory,
    units: Units,
    /// The warps in the order of their turns.
    order: Vec<usize>,
    /// What shuffles `order`; none for seed 0.
    shuffler: Option<Random>,
    watch: CycleWatch,
    /// Where in `order` a round broke off for a signal. It goes on there, so that holding a signal
    /// back from other clusters does not let this one's warps overtake it.
    broke_off: Option<usize>,
}

/// Brent's cycle detection over the rounds in which no memory or mbarrier changes. Every warp has
/// its turn in every round, so a state that repeats is never left.
#[derive(Default)]
struct CycleWatch {
    /// How often global memory, the cluster's memories and its mbarriers have changed.
    versions: [u64; 3],
    quiet_rounds: u64,
    remembered: Option<(Vec<Warp>, Barriers)>,
}

impl Cluster {
    pub fn new(grid: &Grid, id: u64) -> Cluster {
        let Grid { program, options, .. } = *grid;
        let (blocks, warps_per_block) =
            (program.shape.blocks_per_cluster(), warps_per_block(&program.shape));
        let block = |rank: u32| {
            let block_id = launch_control::block_id(&program.shape, id, rank);
            (0..warps_per_block)
                .map(move |index| Warp::new(program, rank as usize, block_id, index))
        };
        let warps: Vec<Warp> = (0..blocks).flat_map(block).collect();
        let order = (options.checks != Checks::Off)
            .then(|| Order::new(blocks as usize, warps_per_block, options.strict));
        let mut memory = ClusterMemory::new(program, warps.len(), order);
        memory.probed = Probed::new(program, options, &warps);
        Cluster {
            memory,
            units: Units {
                mbarriers: Mbarriers::default(),
                barriers: Barriers::new(blocks as usize, warps_per_block),
                operands: Operands::default(),
                wgmma_groups: vec![0; warps.len()],
                clock: 0,
                responses: VecDeque::new(),
                signals: HeldSignals::default(),
                steps: 0,
                lanes: (program.is_ptx && options.checks != Checks::Off)
                    .then(|| Box::new(LaneChecker::new(warps.len(), options.strict))),
                staging: Vec::new(),
                accumulator: Vec::new(),
            },
            order: (0..warps.len()).collect(),
            shuffler: (options.seed != 0).then(|| Random(options.seed ^ id.rotate_left(32))),
            watch: CycleWatch::default(),
            broke_off: None,
            warps,
        }
    }

    pub fn take_turn(
        &mut self,
        grid: &Grid,
        mut outside: Outside,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<Turn, Stop> {
        let mut rounds = 0;
        loop {
            grid.options.interrupt.poll()?;
            let runs_ahead = self.watch.quiet_rounds >= QUIET_BEFORE_RUNNING_AHEAD;
            let moved = self.round(grid, &mut outside, runs_ahead);
            // What the checker saw came before whatever stopped the round, and may be its cause.
            for hazard in self.units.lanes.iter_mut().flat_map(|lanes| lanes.take_hazards()) {
                let finding =
                    hazard.into_finding(grid.program, |warp| self.warps[warp as usize].actor());
                outside.report.add(finding, grid.options)?;
            }
            self.report_conflicts(grid, outside.report)?;
            self.report_unwritten_values(grid, outside.report)?;
            let moved = moved?;
            self.show_probe(grid.program, None);
            if self.warps.iter().all(Warp::has_exited) {
                return self.check_exit(grid.program).map(|()| Turn::Finished);
            }
            if self.units.steps > grid.options.step_limit() {
                return Err(self.overrun(grid, outside.global));
            }
            let is_signalling = std::mem::take(&mut self.units.signals.is_any_new);
            if self.broke_off.is_some() {
                return Ok(Turn::Signalling);
            }
            if !moved && runs_ahead && !is_signalling {
                return Err(deadlock::report(&[self.stuck(grid.program)], outside.global, 0));
            }
            let versions =
                [outside.global.version(), self.memory.version(), self.units.mbarriers.version()];
            if self.watch.has_repeated(versions, &self.warps, &self.units.barriers) {
                return Ok(Turn::Spinning);
            }
            if is_signalling {
                return Ok(Turn::Signalling);
            }
            let is_quiet = self.watch.quiet_rounds >= QUIET_BEFORE_DOZING;
            if outside.may_doze && is_quiet && !self.memory.polls.is_empty() {
                return Ok(Turn::Spinning);
            }
            rounds += u32::from(grid.communicates);
            if rounds == ROUNDS_PER_SHORT_TURN
                || outside.writes.bytes()
                    + self.memory.order.as_mut().map_or(0, |order| order.touches().bytes())
                    > MAX_UNPUBLISHED_BYTES
                || is_abandoned()
            {
                return Ok(Turn::Paused);
            }
        }
    }

    /// Returns whether any warp moved.
    fn round(
        &mut self,
        grid: &Grid,
        outside: &mut Outside,
        runs_ahead: bool,
    ) -> Result<bool, Stop> {
        let program = grid.program;
        let resumed = self.broke_off.take();
        if resumed.is_none() {
            if let Some(random) = &mut self.shuffler {
                random.shuffle(&mut self.order);
            }
            self.memory.polls.clear();
        }
        let memory = Memory::new(program, outside.global, outside.writes, &mut self.memory);
        let mut context = Context {
            program,
            memory,
            units: &mut self.units,
            backlog: outside.backlog,
            uses: &grid.uses,
            printed: &mut outside.report.printed,
        };
        let barrier_events = context.units.barriers.events();
        let mut moved = resumed.is_some();
        for (position, &index) in self.order.iter().enumerate().skip(resumed.unwrap_or(0)) {
            moved |= self.warps[index].take_turn(&mut context, runs_ahead)?;
            if context.units.signals.is_any_new && resumed.is_none() {
                self.broke_off = Some(position);
                return Ok(true);
            }
        }
        moved |= context.units.barriers.events() != barrier_events;
        if !moved || runs_ahead || context.units.responses.len() > MAX_RESPONSES_IN_FLIGHT {
            while let Some(response) = context.units.responses.pop_front() {
                let Access { actor, site, .. } = response.access;
                context.land(response).map_err(|fault| {
                    fault.at(&program.sites[site], self.warps[actor as usize].actor())
                })?;
                moved = true;
            }
        }
        Ok(moved)
    }

    fn report_conflicts(&mut self, grid: &Grid, report: &mut Report) -> Result<(), Stop> {
        if let Some(order) = &mut self.memory.order
            && self.warps.iter().all(Warp::has_exited)
        {
            order.judge_exits();
        }
        for conflict in self.memory.order.as_mut().map_or_else(Vec::new, Order::take_conflicts) {
            if grid.program.is_ptx && !grid.options.strict && conflict.is_usual_in_triton() {
                continue;
            }
            let actors = [conflict.at, conflict.other.unwrap_or(conflict.at)]
                .map(|side| self.warps[side.warp as usize].actor());
            report.add(conflict.into_finding(grid.program, actors), grid.options)?;
        }
        Ok(())
    }

    fn report_unwritten_values(&mut self, grid: &Grid, report: &mut Report) -> Result<(), Stop> {
        let Some(definedness) = &mut self.memory.definedness else { return Ok(()) };
        if self.warps.iter().all(Warp::has_exited) {
            definedness.finish();
        }
        definedness.take_escapes().iter().try_for_each(|escape| {
            let actor = |warp: u32| self.warps[warp as usize].actor();
            report.add(escape.finding(grid.program, grid.options.strict, actor), grid.options)
        })
    }

    /// `None` if checks are off.
    pub fn order(&mut self) -> Option<&mut Order> {
        self.memory.order.as_mut()
    }

    /// Lets a probe keep what there is to see of a turn that has ended so, or has not yet ended.
    pub fn show_probe(&self, program: &Program, turn: Option<Result<Turn, &Stop>>) {
        let Some(probed) = &self.memory.probed else { return };
        let moment = match turn {
            Some(Err(_)) => Some(Moment::Failure),
            Some(Ok(Turn::Finished)) => Some(Moment::End),
            _ => None,
        };
        let culprit = match turn {
            Some(Err(Stop::Finding(finding))) => {
                Track::of(&finding.at.actor).and_then(|it| it.block)
            }
            _ => None,
        };
        if moment == Some(Moment::Failure) {
            probed.record_waiters(program, &self.warps);
        }
        let first = self.warps.iter().find(|warp| Some(warp.block_id) == culprit);
        probed.probe.offer_memory(moment, || {
            self.memory.snapshot(program, &self.units.mbarriers, first.map_or(0, |warp| warp.block))
        });
    }

    /// Warps that poll an mbarrier while they read a clock never repeat a state, but are stuck all the same.
    fn overrun(&self, grid: &Grid, global: &Global) -> Stop {
        let mut paths =
            self.warps.iter().flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)));
        let is_quiet = self.watch.quiet_rounds >= QUIET_BEFORE_WATCHING;
        match paths
            .clone()
            .find(|(_, path)| path.wait.is_none())
            .or_else(|| paths.next().filter(|_| !is_quiet))
        {
            Some((warp, path)) => {
                let next = grid.program.instructions.get(path.pc);
                let site = &grid.program.sites[next.map_or(grid.program.site, |next| next.site)];
                grid.options.overrun("a cluster").at(site, warp.actor())
            }
            None => deadlock::report(&[self.stuck(grid.program)], global, 0),
        }
    }

    fn check_exit(&self, program: &Program) -> Result<(), Stop> {
        match self.memory.leaked_tmem() {
            Some((access, fault)) => {
                Err(fault
                    .at(&program.sites[access.site], self.warps[access.actor as usize].actor()))
            }
            None => Ok(()),
        }
    }

    pub fn stuck<'a>(&'a self, program: &'a Program) -> deadlock::Stuck<'a> {
        deadlock::Stuck { program, warps: &self.warps, units: &self.units, memory: &self.memory }
    }
}

impl CycleWatch {
    fn has_repeated(&mut self, versions: [u64; 3], warps: &[Warp], barriers: &Barriers) -> bool {
        if versions != self.versions {
            *self = CycleWatch { versions, ..CycleWatch::default() };
            return false;
        }
        if self
            .remembered
            .as_ref()
            .is_some_and(|state| state.1.same_state(barriers) && state.0 == warps)
        {
            return true;
        }
        self.quiet_rounds += 1;
        if self.quiet_rounds >= QUIET_BEFORE_WATCHING && self.quiet_rounds.is_power_of_two() {
            self.remembered = Some((warps.to_vec(), barriers.clone()));
        }
        false
    }
}
