//! Runs the clusters of a launch, on all its devices, to the same result at any number of threads.
//!
//! In each round, every resident cluster takes a turn. It sees global memory as the round found it,
//! and its own writes, which are published afterwards in the order of the clusters. Kernels whose
//! blocks may be talking to each other are left to `signals`, and publish after every turn instead.
//! Only those share a device's backlog of unstarted clusters; the others each have a fixed part of it.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use tilesim_isa::gpu::{Instruction, Op, Program, Uses};

use super::cluster::Turn;
use super::definedness::unwritten_outputs;
use super::launch_control::Backlog;
use super::memory::{Global, Overlay};
use super::order::LaunchOrder;
use super::resident::{Resident, report_crossings};
use super::signals::run_in_turn;
use super::{deadlock, limits};
use crate::{Checks, Options, Report, Stop};

/// The most clusters that `Options::resident_clusters` can ask for.
const MAX_RESIDENT: usize = 1 << 16;

/// What all clusters of one device have in common.
pub(super) struct Grid<'a> {
    pub program: &'a Program,
    pub options: &'a Options,
    pub communicates: bool,
    /// Each instruction's registers, if the checker must follow them.
    pub uses: Vec<Uses>,
    pub clusters: u64,
    /// How many of them are resident at once.
    pub places: u64,
}

/// What a cluster can reach beyond itself during a turn.
pub(super) struct Outside<'a> {
    pub global: &'a Global<'a>,
    pub writes: &'a mut Overlay,
    pub backlog: &'a mut Backlog,
    pub report: &'a mut Report,
    /// Whether it may count as spinning before that is certain, since it will be woken anyway.
    pub may_doze: bool,
}

pub(super) fn run(
    programs: &[Program],
    mut global: Global,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let instructions = programs.iter().flat_map(|program| &program.instructions);
    let communicates = instructions.map(|instruction| &instruction.op).any(|op| match op {
        Op::Memory(op) => op.may_communicate(),
        Op::Tma(op) => op.may_communicate(),
        _ => false,
    });
    let grids = programs.iter().map(|program| Grid::new(program, options, communicates));
    let grids: Vec<Grid> = grids.collect::<Result<_, _>>()?;
    grids.iter().for_each(|grid| options.progress.expect(grid.clusters));
    let residents =
        grids.iter().flat_map(|grid| (0..grid.places).map(|id| Resident::new(grid, id)));
    let mut order = LaunchOrder::new(programs[0].device);
    if communicates {
        run_in_turn(&grids, residents.collect(), &mut global, &mut order, report)?;
    } else {
        run_in_parallel(&grids, residents.collect(), &mut global, &mut order, report)?;
    }
    report_crossings(&grids, order.finish(), report)?;
    unwritten_outputs(&programs[0], &global).try_for_each(|finding| report.add(finding, options))
}

fn run_in_parallel(
    grids: &[Grid],
    mut residents: Vec<Resident>,
    global: &mut Global,
    order: &mut LaunchOrder,
    report: &mut Report,
) -> Result<(), Stop> {
    let backlogs = grids.iter().flat_map(|&Grid { places, clusters, options, .. }| {
        (0..places).map(move |place| Backlog::dealt(place, places, clusters, options.seed))
    });
    let mut backlogs: Vec<Backlog> = backlogs.collect();
    while !residents.is_empty() {
        let version = global.version();
        match grids[0].options.probe {
            Some(_) => take_turns_here(&mut residents, &mut backlogs, global),
            None => take_turns_in_parallel(&mut residents, &mut backlogs, global),
        }
        residents.iter_mut().try_for_each(|it| it.publish(grids, global, order, report))?;
        check_progress(&residents, &backlogs, global, version)?;
        let pairs = residents.into_iter().zip(backlogs);
        (residents, backlogs) = pairs
            .filter_map(|(mut resident, mut backlog)| {
                resident.stays_or_is_replaced(&mut backlog).then_some((resident, backlog))
            })
            .unzip();
    }
    Ok(())
}

impl<'a> Grid<'a> {
    fn new(program: &'a Program, options: &'a Options, communicates: bool) -> Result<Self, Stop> {
        let follows_registers = options.checks != Checks::Off
            && program.instructions.iter().any(|it| matches!(it.op, Op::Wgmma(_)));
        let followed = program.instructions.iter().filter(|_| follows_registers);
        let shape = program.shape;
        let clusters: u64 =
            (0..3).map(|axis| u64::from(shape.grid[axis] / shape.cluster[axis])).product();
        let room = options
            .resident_clusters
            .map_or_else(|| limits::resident_clusters(program), |count| count.get() as usize);
        let wanted = clusters.min(room.min(MAX_RESIDENT) as u64);
        let places = limits::affordable(program, wanted, communicates)?;
        let uses = followed.map(Instruction::uses).collect();
        Ok(Grid { program, options, communicates, uses, clusters, places })
    }
}

/// `version` is that of global memory before the round.
pub(super) fn check_progress(
    residents: &[Resident],
    backlogs: &[Backlog],
    global: &Global,
    version: u64,
) -> Result<(), Stop> {
    let all_spin = residents.iter().all(|resident| resident.last_turn == Ok(Turn::Spinning));
    if !all_spin || global.version() != version {
        return Ok(());
    }
    let mut residents: Vec<&Resident> = residents.iter().collect();
    residents.sort_by_key(|resident| resident.id());
    let stuck: Vec<_> = residents.iter().filter_map(|resident| resident.stuck()).collect();
    let stop = deadlock::report(&stuck, global, backlogs.iter().map(Backlog::remaining).sum());
    residents.iter().for_each(|resident| resident.show_failure(&stop));
    Err(stop)
}

/// The first failure in the order of the clusters is reported, so those after it can give up.
fn take_turns_in_parallel(residents: &mut [Resident], backlogs: &mut [Backlog], global: &Global) {
    let first_failure = AtomicUsize::new(usize::MAX);
    let places = residents.par_iter_mut().zip(backlogs).enumerate().with_max_len(1);
    places.for_each(|(position, (resident, backlog))| {
        resident.take_turn(global, backlog, &|| first_failure.load(Ordering::Relaxed) < position);
        if resident.last_turn.is_err() {
            first_failure.fetch_min(position, Ordering::Relaxed);
        }
    });
}

fn take_turns_here(residents: &mut [Resident], backlogs: &mut [Backlog], global: &Global) {
    for (resident, backlog) in residents.iter_mut().zip(backlogs) {
        resident.take_turn(global, backlog, &|| false);
        if resident.last_turn.is_err() {
            break;
        }
    }
}
