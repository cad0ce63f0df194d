//! Runs the clusters of a launch, on all its devices, to the same result at any number of threads.
//!
//! The resident clusters take turns in rounds. In a turn, a cluster sees global memory as it was last
//! published, and its own writes. This file picks the clusters, `cluster` their warps, and `warp` the
//! lanes. Every choice among them comes from the [`Chooser`].

mod chooser;
mod cluster;
mod deadlock;
mod deferring;
mod exploring;
mod grid;
mod limits;
mod partners;
mod publish;
mod resident;
mod sleepers;
mod usage;
mod warp;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use tilesim_isa::gpu::{Op, Program};

use self::chooser::Chooser;
use self::cluster::Turn;
pub use self::deferring::{may_defer, try_deferring};
use self::grid::Grid;
pub use self::limits::check_limits;
use self::resident::Resident;
use self::sleepers::Sleepers;
use self::usage::Usage;
use super::memory::Global;
use super::observers::{LaunchRaces, Trust, unwritten_outputs};
use super::units::Backlog;
use crate::{Options, Report, Stop, has_room};

/// A cluster that neither waits nor signals holds the others' signals back for only so many turns.
const TURNS_IN_A_ROW: usize = 16;
/// How often in a round a spinning cluster looks at a word that has changed.
const WAKES_PER_ROUND: u8 = 8;
/// Every so many rounds, spinning clusters run although the words that they last read are the same.
const ROUNDS_ASLEEP: u64 = 64;
/// So many clusters take their turns at once, or fewer if the process is short of memory.
const BATCH: usize = 256;
/// About the most that a turn allocates.
const BYTES_PER_TURN: usize = 4 << 20;
/// A round publishes before its end once this much has piled up.
const MAX_UNPUBLISHED_BYTES: usize = 256 << 20;

struct Scheduler<'a, 'g> {
    /// The first device's. The others differ only in their programs.
    grid: &'a Grid<'a>,
    grids: &'a [Grid<'a>],
    /// By place.
    residents: Vec<Resident<'a>>,
    /// The places in use, in the order of their turns.
    order: Vec<usize>,
    /// Clusters that synchronise share their device's. Otherwise each place has a part of its own.
    backlogs: Vec<Backlog>,
    chooser: Chooser,
    /// How many rounds in a row have ended no cluster.
    stalled_rounds: u64,
    sleepers: Sleepers,
    usage: Usage,
    /// The version of global memory when a cluster last got a head start.
    version_at_head_start: Option<u64>,
    global: Global<'g>,
    /// Absent only while a cluster has it.
    races: Option<Box<LaunchRaces>>,
    report: &'a mut Report,
    breaches: &'a mut u64,
}

/// It stops as if interrupted once it has `breaches`: buffers that do not deserve their `trust`.
pub fn run(
    programs: &[Program],
    global: Global,
    mut trust: Trust,
    breaches: &mut u64,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let synchronizes = programs.iter().any(communicates);
    let grids = programs.iter().map(|program| Grid::new(program, options, synchronizes));
    let mut grids: Vec<Grid> = grids.collect::<Result<_, _>>()?;
    // Clusters that synchronise read what others have written, often only at the very end.
    trust.writes = if synchronizes { 0 } else { trust.writes };
    grids.iter_mut().for_each(|grid| grid.observers.rules.trust = trust);
    grids.iter().for_each(|grid| options.progress.expect(grid.clusters));
    let done = options.progress.done();
    let result = Scheduler::new(&grids, global, report, breaches).run();
    if *breaches != 0 {
        options.progress.advance(grids[0].clusters.saturating_sub(options.progress.done() - done));
    }
    result?;
    report.evidence.rest_on(grids.iter().flat_map(|grid| grid.observers.rules.waivers.used()));
    Ok(())
}

fn communicates(program: &Program) -> bool {
    program.instructions.iter().any(|instruction| match &instruction.op {
        Op::Memory(op) => op.may_communicate(),
        Op::Heap(_) => true,
        Op::Tma(op) => op.may_communicate(),
        _ => false,
    })
}

/// Handing turns to other threads takes longer than a small block does.
fn is_worth_sharing(turns: usize) -> bool {
    turns > 1 && rayon::current_num_threads() > 1
}

impl<'a, 'g> Scheduler<'a, 'g> {
    fn new(
        grids: &'a [Grid],
        global: Global<'g>,
        report: &'a mut Report,
        breaches: &'a mut u64,
    ) -> Self {
        let (grid, mut chooser) = (&grids[0], Chooser::of_launch(grids[0].options.seed));
        let (mut residents, mut backlogs) = (Vec::new(), Vec::new());
        for grid in grids {
            let places = exploring::places_at_first(grid, &chooser);
            if grid.synchronizes {
                let mut backlog = Backlog::common(chooser.starters(grid.clusters), grid.clusters);
                let first = (0..places).map_while(|_| backlog.next());
                residents.extend(first.map(|number| Resident::new(grid, number)));
                backlogs.push(backlog);
            } else {
                let share =
                    |place| Backlog::dealt(place, places, grid.clusters, chooser.rotation());
                residents.extend((0..places).map(|place| Resident::new(grid, place)));
                backlogs.extend((0..places).map(share));
            }
        }
        let mut order = Vec::from_iter(0..residents.len());
        // One device's are in their order of starting, which serves as that of their priorities.
        if grid.synchronizes && grids.len() > 1 {
            chooser.rank(&mut order);
        }
        let sleepers = Sleepers::new(residents.len());
        let races = Some(Box::new(LaunchRaces::new(&grid.observers.rules)));
        Scheduler {
            grid,
            grids,
            residents,
            order,
            backlogs,
            chooser,
            stalled_rounds: 0,
            sleepers,
            usage: Usage::new(grid.options.step_limit()),
            version_at_head_start: None,
            global,
            races,
            report,
            breaches,
        }
    }

    fn run(mut self) -> Result<(), Stop> {
        let mut rounds = 0;
        while !self.order.is_empty() {
            rounds += 1;
            let version = self.global.version();
            let all_ran = if self.grid.synchronizes {
                self.round_in_turn(rounds % ROUNDS_ASLEEP == 0)?
            } else {
                self.round_side_by_side().map(|()| true)?
            };
            let has_admitted = self.admit_if_stalled();
            if all_ran && !has_admitted && self.global.version() == version {
                self.check_progress()?;
            }
            self.replace_finished();
        }
        self.finish()
    }

    fn finish(self) -> Result<(), Stop> {
        let Grid { program, options, observers, .. } = self.grid;
        let mut races = self.races.expect("no cluster runs");
        races.finish();
        let mut findings =
            races.take_findings(&observers.rules).chain(unwritten_outputs(program, &self.global));
        findings.try_for_each(|finding| self.report.add(finding, options))
    }

    /// For clusters that cannot synchronise. Their writes are published afterwards, in their order.
    fn round_side_by_side(&mut self) -> Result<(), Stop> {
        let (count, mut published, mut unpublished_bytes) = (self.order.len(), 0, 0);
        let mut batch = BATCH;
        while batch > 1 && !has_room((batch.min(count) * BYTES_PER_TURN) as u64) {
            batch /= 2;
        }
        for start in (0..count).step_by(batch) {
            let end = count.min(start + batch);
            let (mut has_failed, mut is_unobserved) = (false, published == start);
            for &place in &self.order[start..end] {
                self.residents[place].writes = self.global.overlay();
            }
            self.take_turns(self.order[start]..self.order[end - 1] + 1);
            for &place in &self.order[start..end] {
                let resident = &mut self.residents[place];
                self.usage.count_turn(resident);
                unpublished_bytes += resident.unpublished_bytes();
                has_failed |= resident.last_turn.is_err();
                is_unobserved &= resident.is_unobserved();
            }
            let is_full = batch < BATCH || unpublished_bytes > MAX_UNPUBLISHED_BYTES;
            if end == count || has_failed || is_full || is_unobserved || self.usage.is_overdue() {
                let places = self.order[published..end].to_vec();
                self.publish(&places)?;
                (published, unpublished_bytes) = (end, 0);
                self.give_head_start()?;
            }
        }
        Ok(())
    }

    /// The first failure in the order of the places is reported, so the clusters after it can give up.
    fn take_turns(&mut self, places: Range<usize>) {
        let (first_failure, global) = (AtomicUsize::new(usize::MAX), &self.global);
        let take_turn =
            |(position, (resident, backlog)): (usize, (&mut Resident, &mut Backlog))| {
                let is_abandoned = || first_failure.load(Ordering::Relaxed) < position;
                if !is_abandoned() {
                    resident.take_turn(global, backlog, &mut None, false, &is_abandoned);
                    if resident.last_turn.is_err() {
                        first_failure.fetch_min(position, Ordering::Relaxed);
                    }
                }
            };
        let turns = self.residents[places.clone()].iter_mut().zip(&mut self.backlogs[places]);
        let turns = turns.filter(|(resident, _)| !resident.is(Turn::Finished)).enumerate();
        let turns = Vec::from_iter(turns);
        if self.grid.options.probe.is_none() && is_worth_sharing(turns.len()) {
            turns.into_par_iter().with_max_len(1).for_each(take_turn);
        } else {
            turns.into_iter().for_each(take_turn);
        }
    }

    /// For clusters that may synchronise, which run on one thread and publish after every turn.
    ///
    /// A signal is held back until the other clusters have gone as far as they can, and those that
    /// wait for it run at once. So a wait sees no more signals than it needs, and what it fails to
    /// wait for is left unordered for the checker to find.
    ///
    /// Returns whether it woke all. Only such a round makes sure that a cluster spins.
    fn round_in_turn(&mut self, must_wake_all: bool) -> Result<bool, Stop> {
        self.chooser.order(&mut self.order);
        self.favour_clusters()?;
        let order = self.order.clone();
        let wakes_all = must_wake_all || order.iter().all(|&place| self.is_asleep(place));
        if wakes_all {
            self.sleepers.wake_all();
        }
        for &place in &order {
            let is_free =
                matches!(self.residents[place].last_turn, Ok(Turn::Paused | Turn::Spinning));
            if is_free && (wakes_all || !self.is_asleep(place)) {
                self.advance(place, !wakes_all)?;
            }
        }
        let (mut positions, mut wakes) = (vec![0; self.residents.len()], vec![0; order.len()]);
        // The positions of all that spin but may not be asleep.
        let mut stirring = BTreeSet::new();
        for (position, &place) in order.iter().enumerate() {
            positions[place] = position;
            if self.residents[place].is(Turn::Spinning) && !self.is_asleep(place) {
                stirring.insert(position);
            }
        }
        self.sleepers.disturbed.clear();
        for &sender in &order {
            if !self.residents[sender].is(Turn::Signalling) {
                continue;
            }
            self.advance(sender, !wakes_all)?;
            let mut next = 0;
            loop {
                stirring.extend(self.sleepers.disturbed.drain(..).map(|place| positions[place]));
                let Some(&position) = stirring.range(next..).next() else { break };
                stirring.remove(&position);
                next = position + 1;
                let place = order[position];
                let may_wake =
                    self.residents[place].is(Turn::Spinning) && wakes[position] < WAKES_PER_ROUND;
                if may_wake && !self.is_asleep(place) {
                    wakes[position] += 1;
                    self.advance(place, true)?;
                }
            }
        }
        Ok(wakes_all)
    }

    fn is_asleep(&mut self, place: usize) -> bool {
        self.residents[place].is(Turn::Spinning) && self.sleepers.is_unchanged(place, &self.global)
    }

    fn advance(&mut self, place: usize, may_sleep: bool) -> Result<(), Stop> {
        self.run_alone(place, may_sleep)?;
        self.give_head_start()
    }

    /// Clusters that loop for ever would all reach the step limit together, so a grid of them would
    /// take that many times as long. Once they have run long between them, the furthest goes on alone.
    /// It gives way when it may be waiting for another, unless all of them wait and nothing changes.
    fn give_head_start(&mut self) -> Result<(), Stop> {
        if !self.usage.is_overdue() {
            return Ok(());
        }
        self.usage.extend_patience();
        let version = Some(self.global.version());
        let polls = |&place: &usize| {
            self.residents[place].cluster.as_ref().is_some_and(|it| !it.memory().polls.is_empty())
        };
        let all_wait = self.version_at_head_start == version && self.order.iter().all(polls);
        self.version_at_head_start = version;
        let places = self.order.iter().copied().rev();
        let Some(leader) = places.max_by_key(|&place| self.residents[place].counted_steps) else {
            return Ok(());
        };
        self.residents[leader].cluster.as_mut().map(|it| it.take_has_looked_outside());
        loop {
            self.run_alone(leader, false)?;
            let resident = &mut self.residents[leader];
            let spins = resident.is(Turn::Spinning);
            let Some(cluster) = resident.cluster.as_mut().filter(|_| !spins) else { return Ok(()) };
            if cluster.take_has_looked_outside()
                && !(all_wait && version == Some(self.global.version()))
            {
                return Ok(());
            }
        }
    }

    /// Runs a cluster up to its next signal, a wait or its end.
    fn run_alone(&mut self, place: usize, may_sleep: bool) -> Result<(), Stop> {
        for _ in 0..TURNS_IN_A_ROW {
            let backlog = self.backlog_of(place);
            let (resident, backlog) = (&mut self.residents[place], &mut self.backlogs[backlog]);
            let races = if self.grid.synchronizes { &mut self.races } else { &mut None };
            resident.writes = self.global.overlay();
            resident.take_turn(&self.global, backlog, races, may_sleep, &|| false);
            self.usage.count_turn(resident);
            self.sleepers.disturb(&resident.writes);
            self.publish(&[place])?;
            if !self.residents[place].is(Turn::Paused) {
                break;
            }
        }
        let resident = &self.residents[place];
        if let Some(cluster) = resident.cluster.as_ref().filter(|_| resident.is(Turn::Spinning)) {
            let words = cluster.memory().polls.iter().map(|poll| (poll.buffer, poll.bytes.clone()));
            self.sleepers.fall_asleep(place, words.collect(), &self.global);
        }
        Ok(())
    }

    fn backlog_of(&self, place: usize) -> usize {
        if self.grid.synchronizes { self.residents[place].id.device as usize } else { place }
    }

    /// Gives each finished cluster's place to the next one, or else gives it up.
    fn replace_finished(&mut self) {
        let mut order = std::mem::take(&mut self.order);
        order.retain(|&place| {
            let backlog = self.backlog_of(place);
            let resident = &mut self.residents[place];
            !resident.is(Turn::Finished)
                || self.backlogs[backlog]
                    .next()
                    .map(|number| *resident = Resident::new(resident.grid, number))
                    .is_some()
        });
        self.order = order;
    }

    /// After a round in which all ran, and global memory did not change.
    fn check_progress(&self) -> Result<(), Stop> {
        let residents = self.order.iter().map(|&place| &self.residents[place]);
        if !residents.clone().all(|resident| resident.is(Turn::Spinning)) {
            return Ok(());
        }
        let mut residents = Vec::from_iter(residents);
        residents.sort_by_key(|resident| resident.id);
        let clusters = residents.iter().filter_map(|resident| resident.cluster.as_ref());
        let stuck = Vec::from_iter(clusters.clone().map(|cluster| cluster.stuck()));
        let of_devices = if self.grid.synchronizes { &self.backlogs[..] } else { &[] };
        let stop = deadlock::report(&stuck, &self.global, of_devices);
        clusters.for_each(|cluster| cluster.show(Some(Err(&stop))));
        Err(stop)
    }
}
