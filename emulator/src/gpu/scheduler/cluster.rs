//! Runs the warps of one cluster in rounds, and notices when they can no longer move.

use super::TURNS_IN_A_ROW;
use super::chooser::Chooser;
use super::deadlock::{self, Stuck};
use super::deferring::Guesses;
use super::grid::Grid;
use super::warp::Round;
use crate::finding::Advice;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{ClusterId, Warp, block_id, warps_per_block};
use crate::gpu::memory::{AtomicLog, ClusterMemory, Global, Memory, Overlay, Poll, Stacks};
use crate::gpu::observers::Observers;
use crate::gpu::units::{Backlog, Barriers, Port, Units};
use crate::{Report, Stop};

/// A turn ends after this many rounds if other clusters may be waiting for its writes.
const ROUNDS_PER_SHORT_TURN: u64 = 64;
/// Any turn ends once the checks' records have grown by this much, so that they are counted in time.
const MAX_NEW_RECORD_BYTES: usize = 4 << 20;
/// It looks at that only once in so many rounds.
const ROUNDS_UNCOUNTED: u64 = 16;
/// A turn also ends once it has logged this much of atomics.
const MAX_DEFERRED_BYTES: usize = 2 << 20;
/// Bounds the memory of a loop that keeps asking for work and never waits.
const MAX_RESPONSES_IN_FLIGHT: usize = 1 << 10;
/// What lands late does so after a round with no effect, or else once in so many rounds.
const ROUNDS_IN_FLIGHT: u64 = 16;
/// After this many rounds with no effect, diverged lanes may run ahead of their warp.
const QUIET_BEFORE_RUNNING_AHEAD: u64 = 4;
/// After this many, a cluster that polls global memory most likely waits for another.
const QUIET_BEFORE_SLEEPING: u64 = 8;
/// After this many, the cluster starts to look for a state that repeats. A power of two.
const QUIET_BEFORE_WATCHING: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Finished,
    Paused,
    /// A warp is about to signal, and does so in the next turn.
    Signalling,
    /// It goes round in circles, which only another cluster's write can end.
    Spinning,
}

/// What a cluster can reach beyond itself during a turn.
pub struct Outside<'a> {
    pub global: &'a Global<'a>,
    pub writes: &'a mut Overlay,
    pub backlog: &'a mut Backlog,
    pub report: &'a mut Report,
    pub guesses: &'a mut Guesses,
    /// Whether it may count as spinning before that is certain, since it will be woken anyway.
    pub may_sleep: bool,
    /// Whether its turn can no longer matter.
    pub is_abandoned: &'a dyn Fn() -> bool,
}

pub struct Cluster<'a> {
    state: State<'a>,
    pub observers: Observers<'a>,
    watch: CycleWatch,
    /// If atomics are deferred: the version of its memories, and for how many rounds they have had it.
    unchanged: (u64, u64),
}

/// All that executes.
struct State<'a> {
    grid: &'a Grid<'a>,
    warps: Vec<Warp>,
    memory: ClusterMemory,
    units: Units,
    steps: u64,
    rounds: u64,
    /// The warps in the order of their turns.
    order: Vec<usize>,
    chooser: Chooser,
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
    /// The latest since then. A loop with a barrier in it does not poll in every round.
    poll: Option<Poll>,
    has_cycled: bool,
}

impl<'a> Cluster<'a> {
    pub fn new(grid: &'a Grid, id: ClusterId) -> Self {
        let (program, shape) = (grid.program, &grid.program.shape);
        let block = |rank: u32| {
            let block_id = block_id(shape, id.number, rank);
            (0..warps_per_block(shape))
                .map(move |index| Warp::new(program, rank as usize, block_id, index))
        };
        let warps: Vec<Warp> = (0..shape.blocks_per_cluster()).flat_map(block).collect();
        let observers = Observers::new(&grid.observers, id, &warps);
        let mut chooser = Chooser::of_cluster(grid.options.seed, id.number);
        let mut order = Vec::from_iter(0..warps.len());
        chooser.rank(&mut order);
        let mut memory = ClusterMemory::new(program, warps.len());
        let threads = u64::from(shape.threads_per_block() * shape.blocks_per_cluster());
        memory.stacks = Stacks::new(threads, grid.places * program.device.count as u64);
        memory.deferred = grid.defers.then(AtomicLog::default);
        let state = State {
            grid,
            memory,
            units: Units::new(program),
            steps: 0,
            rounds: 0,
            order,
            chooser,
            broke_off: None,
            warps,
        };
        Cluster { state, observers, watch: CycleWatch::default(), unchanged: (0, 0) }
    }

    pub fn take_turn(&mut self, mut outside: Outside) -> Result<Turn, Stop> {
        let (grid, mut rounds) = (self.state.grid, 0);
        let max_record_bytes = self.observers.record_bytes() + MAX_NEW_RECORD_BYTES;
        loop {
            grid.options.interrupt.poll()?;
            if self.watch.quiet_rounds > 0 || self.state.rounds.is_multiple_of(ROUNDS_IN_FLIGHT) {
                self.state.memory.mbarriers.land_late_phases();
            }
            let runs_ahead = self.watch.quiet_rounds >= QUIET_BEFORE_RUNNING_AHEAD;
            let moved = if self.observers.is_empty() {
                self.state.round(&mut (), &mut outside, runs_ahead)
            } else {
                self.state.round(&mut self.observers, &mut outside, runs_ahead)
            };
            if grid.defers {
                self.note_guesses(rounds, outside.guesses);
            }
            if self.observers.has_breach(outside.writes) {
                return Err(Stop::Interrupted);
            }
            let has_exited = self.state.warps.iter().all(Warp::has_exited);
            if has_exited {
                self.observers.observe(&Event::ClusterExited);
            }
            // What the observers saw came before whatever stopped the round, and may be its cause.
            let mut findings = Vec::new();
            self.observers.report(&self.state.warps, &mut findings);
            self.observers.doubt(&mut outside.report.evidence);
            if grid.synchronizes {
                // Another cluster may yet write values over what this one has copied.
                outside.report.evidence.unwritten.clear();
            }
            findings.into_iter().try_for_each(|it| outside.report.add(it, grid.options))?;
            let moved = moved?;
            self.show(None);
            if has_exited {
                return self.state.check_exit().map(|()| Turn::Finished);
            }
            if self.state.steps > grid.options.step_limit() {
                return Err(self.overrun(outside.global));
            }
            let State { warps, memory, units, broke_off, .. } = &mut self.state;
            let is_signalling = std::mem::take(&mut units.signals.is_any_new);
            if broke_off.is_some() {
                return Ok(Turn::Signalling);
            }
            if !moved && runs_ahead && !is_signalling {
                return Err(deadlock::report(&[self.stuck()], outside.global, &[]));
            }
            // A deferred atomic is taken to change memory, and other clusters are taken not to.
            let global = if grid.defers { memory.deferrals } else { outside.global.version() };
            let versions = [global, memory.version(), memory.mbarriers.version()];
            self.watch.poll = memory.polls.last().cloned().or(self.watch.poll.take());
            if self.watch.has_repeated(versions, warps, &units.barriers) {
                return Ok(Turn::Spinning);
            }
            if is_signalling {
                return Ok(Turn::Signalling);
            }
            let is_quiet = self.watch.quiet_rounds >= QUIET_BEFORE_SLEEPING;
            if outside.may_sleep && is_quiet && !memory.polls.is_empty() {
                return Ok(Turn::Spinning);
            }
            rounds += 1;
            // With nothing to publish in between, the turns in a row are one.
            let turns = if grid.defers { TURNS_IN_A_ROW as u64 } else { 1 };
            if grid.synchronizes && rounds == turns * ROUNDS_PER_SHORT_TURN {
                return Ok(Turn::Paused);
            }
            if memory.deferred.as_ref().is_some_and(|log| log.bytes() > MAX_DEFERRED_BYTES)
                || outside.writes.bytes() + self.observers.log_bytes() > grid.unpublished_bytes
                || (rounds % ROUNDS_UNCOUNTED == 0
                    && self.observers.record_bytes() > max_record_bytes)
                || (outside.is_abandoned)()
            {
                outside.guesses.is_wrong = true;
                return Ok(Turn::Paused);
            }
        }
    }

    /// Comes after a round of a cluster that defers atomics, and has had so many in this turn before.
    fn note_guesses(&mut self, rounds: u64, guesses: &mut Guesses) {
        let (State { memory, units, broke_off, .. }, (version, quiet)) =
            (&mut self.state, self.unchanged);
        // In turn, the count of quiet rounds starts again wherever another cluster has written.
        let is_early = rounds % ROUNDS_PER_SHORT_TURN <= QUIET_BEFORE_RUNNING_AHEAD;
        guesses.is_wrong |= std::mem::take(&mut units.has_run_ahead) && is_early;
        if broke_off.is_none() {
            let now = memory.version() + memory.mbarriers.version();
            self.unchanged = (now, if now == version { quiet + 1 } else { 0 });
            guesses.has_been_quiet |= self.unchanged.1 >= QUIET_BEFORE_RUNNING_AHEAD;
            memory.deferred.iter_mut().for_each(|log| log.round += 1);
        }
    }

    pub fn take_atomics(&mut self) -> AtomicLog {
        self.state.memory.deferred.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Shows the observers a cluster that has ended so, or has not yet ended.
    pub fn show(&self, end: Option<Result<(), &Stop>>) {
        self.observers.show(&self.state.warps, &self.state.memory, end);
    }

    pub fn steps(&self) -> u64 {
        self.state.steps
    }

    /// Whether it may have been waiting for another cluster since this was last asked.
    pub fn take_has_looked_outside(&mut self) -> bool {
        std::mem::take(&mut self.state.units.has_looked_outside) && self.state.grid.synchronizes
    }

    pub fn memory(&self) -> &ClusterMemory {
        &self.state.memory
    }

    /// Warps that poll an mbarrier while they read a clock never repeat a state, but are stuck all the same.
    fn overrun(&self, global: &Global) -> Stop {
        let Grid { program, options, .. } = self.state.grid;
        let mut paths = self
            .state
            .warps
            .iter()
            .flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)));
        let is_quiet = self.watch.quiet_rounds >= QUIET_BEFORE_WATCHING;
        match paths
            .clone()
            .find(|(_, path)| path.wait.is_none())
            .or_else(|| paths.next().filter(|_| !is_quiet))
        {
            Some((warp, path)) => {
                let next = program.instructions.get(path.pc);
                let site = &program.sites[next.map_or(program.site, |next| next.site)];
                options.overrun("a cluster").at(site, warp.actor())
            }
            None => deadlock::report(&[self.stuck()], global, &[]),
        }
    }

    pub fn stuck(&self) -> Stuck<'_> {
        let State { grid, warps, memory, units, .. } = &self.state;
        Stuck {
            program: grid.program,
            warps,
            memory,
            barriers: &units.barriers,
            observers: &self.observers,
            poll: self.watch.poll.as_ref().filter(|_| self.watch.has_cycled),
        }
    }
}

impl State<'_> {
    /// Returns whether any warp moved.
    fn round(
        &mut self,
        observer: &mut impl Observer,
        outside: &mut Outside,
        runs_ahead: bool,
    ) -> Result<bool, Stop> {
        let (program, resumed) = (self.grid.program, self.broke_off.take());
        if resumed.is_none() {
            self.chooser.order(&mut self.order);
            self.memory.polls.clear();
            self.memory.mbarriers.lands_late = self.chooser.lands_late();
        }
        self.rounds += 1;
        let memory = Memory::new(program, outside.global, outside.writes, &mut self.memory);
        let mut round = Round {
            port: Port::new(memory, observer, &mut self.steps),
            alu: &self.grid.alu,
            units: &mut self.units,
            backlog: outside.backlog,
            printed: &mut outside.report.printed,
            preempts: self.chooser.explores(),
        };
        let barrier_events = round.units.barriers.events();
        let mut moved = resumed.is_some();
        let has_priorities =
            resumed.is_none() && !runs_ahead && self.grid.may_favour(*round.port.steps);
        for _ in 0..if has_priorities { self.chooser.favoured_turns() } else { 0 } {
            let Some(position) =
                round.take_first_useful_turn(&mut self.warps, &self.order, &mut moved)?
            else {
                break;
            };
            self.chooser.count_turn(&mut self.order, position);
            if round.units.signals.is_any_new {
                self.broke_off = Some(0);
                return Ok(true);
            }
        }
        for (position, &index) in self.order.iter().enumerate().skip(resumed.unwrap_or(0)) {
            moved |= round.take_turn(&mut self.warps[index], runs_ahead)?;
            if round.units.signals.is_any_new && resumed.is_none() {
                self.broke_off = Some(position);
                return Ok(true);
            }
        }
        moved |= round.units.barriers.events() != barrier_events;
        let in_flight = round.units.responses.in_flight();
        if round.port.cluster().mbarriers.has_late_phases() && in_flight <= MAX_RESPONSES_IN_FLIGHT
        {
            return Ok(true);
        }
        if !moved || runs_ahead || in_flight > MAX_RESPONSES_IN_FLIGHT {
            round.units.responses.land(&mut round.port).map_err(|(by, fault)| {
                fault.at(&program.sites[by.site], self.warps[by.actor as usize].actor())
            })?;
            moved |= in_flight > 0;
        }
        Ok(moved)
    }

    fn check_exit(&self) -> Result<(), Stop> {
        let Some((by, fault)) = self.memory.leaked_tmem() else { return Ok(()) };
        let fault = fault.with_advice(Advice::TensorMemoryLeak, self.grid.program.producer);
        Err(fault.at(&self.grid.program.sites[by.site], self.warps[by.actor as usize].actor()))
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
            self.has_cycled = true;
            return true;
        }
        self.quiet_rounds += 1;
        if self.quiet_rounds >= QUIET_BEFORE_WATCHING && self.quiet_rounds.is_power_of_two() {
            self.remembered = Some((warps.to_vec(), barriers.clone()));
            self.poll = None;
        }
        false
    }
}
