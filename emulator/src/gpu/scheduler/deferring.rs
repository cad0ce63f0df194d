//! Runs clusters side by side although they have atomics, if nobody uses the results.
//!
//! The clusters log their atomics, and the logs are applied in the order that [`round_in_turn`] has
//! when nobody waits. So a float sum gets the bits that one thread gives it. The attempt is given up
//! as soon as it has anything to report, or a cluster could tell the difference.
//!
//! [`round_in_turn`]: Scheduler::round_in_turn

use rayon::prelude::*;
use tilesim_isa::gpu::Program;

use super::cluster::Turn;
use super::grid::Grid;
use super::resident::Resident;
use super::{BATCH, BYTES_PER_TURN, Scheduler};
use crate::gpu::memory::{Global, Totals};
use crate::gpu::observers::{Sums, Trust};
use crate::gpu::units::Backlog;
use crate::verdict::Evidence;
use crate::{Checks, EXPLORING_SEEDS, Options, Report, Stop, has_room};

/// What a cluster's schedule has rested on that one thread might have had otherwise.
#[derive(Clone, Copy, Default)]
pub struct Guesses {
    /// It has had enough rounds in a row with no effect but atomics to count as waiting, if those
    /// changed nothing.
    pub has_been_quiet: bool,
    /// The atomics of some round have changed nothing.
    pub has_been_silent: bool,
    /// A turn has ended early, or lanes have run ahead at a point that depends on other clusters.
    pub is_wrong: bool,
}

/// Whether an attempt is worth making. An exploring seed's choices depend on what atomics change.
pub fn may_defer(program: &Program, options: &Options) -> bool {
    let is_open = options.probe.is_none() && !EXPLORING_SEEDS.contains(&options.seed);
    is_open && program.shape.grid != program.shape.cluster && super::communicates(program)
}

/// Returns `None` if the launch must run in turn instead, once its writes and its report are taken back.
pub fn try_deferring(
    program: &Program,
    global: Global,
    trust: Trust,
    breaches: &mut u64,
    options: &Options,
    report: &mut Report,
) -> Option<Result<(), Stop>> {
    let mut grid = Grid { defers: true, ..Grid::new(program, options, true).ok()? };
    grid.observers.rules.trust = Trust { writes: 0, ..trust };
    let (mut sums, rules) = (Sums::of(&grid.observers.rules)?, &grid.observers.rules);
    if !has_room((BATCH.min(grid.places as usize) * BYTES_PER_TURN) as u64) {
        return None;
    }
    options.progress.expect(grid.clusters);
    let mut scheduler = Scheduler::new(std::slice::from_ref(&grid), global, report, breaches);
    if scheduler.run_deferring(&mut sums).is_none() {
        let residents = scheduler.order.iter().map(|&place| &scheduler.residents[place]);
        let has_ended = |it: &&Resident| it.is(Turn::Finished);
        let unfinished = scheduler.order.len() - residents.filter(has_ended).count();
        options.progress.advance((unfinished + scheduler.backlogs[0].remaining()) as u64);
        return None;
    }
    sums.doubt(rules, &mut scheduler.report.evidence);
    let result = scheduler.finish();
    report.evidence.rest_on(rules.waivers.used());
    Some(result)
}

impl Scheduler<'_, '_> {
    fn run_deferring(&mut self, sums: &mut Sums) -> Option<()> {
        let mut totals = Totals::default();
        while !self.order.is_empty() {
            self.chooser.order(&mut self.order);
            for turn in [Turn::Paused, Turn::Signalling] {
                let due = self.order.iter().copied().filter(|&it| self.residents[it].is(turn));
                for places in Vec::from_iter(due).chunks(BATCH) {
                    self.advance_side_by_side(places);
                    places.iter().try_for_each(|&place| self.settle(place, sums, &mut totals))?;
                    totals.buffers.iter().all(|it| self.global.is_untouched(it.0)).then_some(())?;
                }
            }
            sums.are_judged().then_some(())?;
            self.replace_finished();
        }
        totals.publish(&mut self.global);
        Some(())
    }

    fn advance_side_by_side(&mut self, places: &[usize]) {
        let mut all = Vec::from_iter(self.residents.iter_mut().map(Some));
        let residents = Vec::from_iter(places.iter().filter_map(|&place| all[place].take()));
        let advance = |resident: &mut Resident| {
            let nobody = &mut Backlog::common(Vec::new(), 0);
            resident.take_turn(&self.global, nobody, &mut None, true, &|| false)
        };
        if super::is_worth_sharing(residents.len()) {
            residents.into_par_iter().with_max_len(1).for_each(advance);
        } else {
            residents.into_iter().for_each(advance);
        }
    }

    /// Publishes a cluster's turn, and applies its atomics.
    fn settle(&mut self, place: usize, sums: &mut Sums, totals: &mut Totals) -> Option<()> {
        let (Grid { program, options, .. }, resident) = (self.grid, &mut self.residents[place]);
        let log = std::mem::take(&mut resident.atomics);
        (!log.is_incomplete && !resident.is(Turn::Spinning)).then_some(())?;
        // The latest round with atomics, and whether they have changed anything.
        let mut latest = (u32::MAX, true);
        for (atomic, round, updates) in log.iter() {
            if options.checks != Checks::Off {
                sums.note(resident.id.number as u32, atomic, updates)?;
            }
            if latest.0 != round {
                resident.guesses.has_been_silent |= !latest.1;
                latest = (round, false);
            }
            latest.1 |= totals.apply(atomic, updates, program, &self.global)?;
        }
        resident.guesses.has_been_silent |= !latest.1;
        let Guesses { has_been_quiet, has_been_silent, is_wrong } = resident.guesses;
        totals.may_be_out_of_order |= is_wrong || (has_been_quiet && has_been_silent);
        let is_out_of_order = totals.may_be_out_of_order;
        self.usage.count_turn(resident);
        self.publish(&[place]).ok()?;
        let is_in_doubt = self.report.evidence != Evidence::default();
        (!(is_in_doubt || self.usage.is_overdue() || (is_out_of_order && totals.depend_on_order)))
            .then_some(())
    }
}
