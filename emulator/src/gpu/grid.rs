//! Runs a launch's clusters, to the same result at any number of threads.
//!
//! In each round, every resident cluster takes a turn. It sees global memory as the round found it,
//! and its own writes, which are published afterwards in the order of the clusters. Kernels whose
//! blocks may be talking to each other publish after every turn instead, and so run on one thread.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use tilesim_isa::gpu::{Op, Program};

use super::cluster::{Cluster, Turn};
use super::launch_control::Backlog;
use super::limits;
use super::memory::{Global, Overlay};
use crate::{Options, Report, Stop};

/// The most clusters that `Options::resident_clusters` can ask for.
const MAX_RESIDENT: usize = 1 << 16;

/// What all clusters of a launch have in common.
pub(super) struct Grid<'a> {
    pub program: &'a Program,
    pub options: &'a Options,
    pub communicates: bool,
}

/// A cluster's place on the chip. Its state exists only from its first turn to its last.
struct Resident {
    id: u64,
    /// The clusters that it may cancel, or that start after it.
    backlog: Backlog,
    cluster: Option<Box<Cluster>>,
    writes: Overlay,
    printed: String,
    last_turn: Result<Turn, Stop>,
}

pub(super) fn run(
    program: &Program,
    mut global: Global,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let uses = |test: fn(&Op) -> bool| {
        program.instructions.iter().any(|instruction| test(&instruction.op))
    };
    let grid = Grid {
        program,
        options,
        communicates: uses(|op| matches!(op, Op::Memory(op) if op.may_communicate())),
    };
    let shape = program.shape;
    let total: u64 = (0..3).map(|axis| u64::from(shape.grid[axis] / shape.cluster[axis])).product();
    let room = options
        .resident_clusters
        .map_or_else(|| limits::resident_clusters(program), |count| count.get() as usize);
    let backlogs = Backlog::deal(total, room.min(MAX_RESIDENT) as u64, options.seed);
    let mut residents: Vec<Resident> = backlogs.filter_map(Resident::start).collect();
    while !residents.is_empty() {
        let version = global.version();
        if grid.communicates {
            for resident in &mut residents {
                resident.take_turn(&grid, &global, &|| false);
                resident.publish(&mut global, report)?;
            }
        } else {
            take_turns_in_parallel(&mut residents, &grid, &global);
            residents.iter_mut().try_for_each(|resident| resident.publish(&mut global, report))?;
        }
        if global.version() == version
            && residents.iter().all(|resident| resident.last_turn == Ok(Turn::Spinning))
        {
            let stuck = residents.iter().find_map(|resident| resident.cluster.as_ref());
            return stuck.map_or(Ok(()), |cluster| Err(cluster.deadlock(program)));
        }
        residents = replace_finished(residents);
    }
    Ok(())
}

/// The first failure in the order of the clusters is reported, so those after it can give up.
fn take_turns_in_parallel(residents: &mut [Resident], grid: &Grid, global: &Global) {
    let first_failure = AtomicUsize::new(usize::MAX);
    residents.par_iter_mut().enumerate().with_max_len(1).for_each(|(position, resident)| {
        resident.take_turn(grid, global, &|| first_failure.load(Ordering::Relaxed) < position);
        if resident.last_turn.is_err() {
            first_failure.fetch_min(position, Ordering::Relaxed);
        }
    });
}

/// A free place goes to the next cluster of its own backlog, or else of one that is held up.
fn replace_finished(residents: Vec<Resident>) -> Vec<Resident> {
    let mut free_places = 0;
    let mut next = Vec::with_capacity(residents.len());
    for resident in residents {
        let occupant = if resident.last_turn == Ok(Turn::Finished) {
            Resident::start(resident.backlog)
        } else {
            Some(resident)
        };
        free_places += usize::from(occupant.is_none());
        next.extend(occupant);
    }
    for _ in 0..free_places {
        let backlogs = next.iter_mut().map(|resident| &mut resident.backlog);
        let Some(taken) = Backlog::take_earliest(backlogs) else { break };
        next.extend(Resident::start(taken));
    }
    next
}

impl Resident {
    fn start(mut backlog: Backlog) -> Option<Resident> {
        let id = backlog.next()?;
        Some(Resident {
            id,
            backlog,
            cluster: None,
            writes: Overlay::default(),
            printed: String::new(),
            last_turn: Ok(Turn::Paused),
        })
    }

    fn take_turn(&mut self, grid: &Grid, global: &Global, is_abandoned: &dyn Fn() -> bool) {
        let cluster = self.cluster.get_or_insert_with(|| Box::new(Cluster::new(grid, self.id)));
        let outside = Outside {
            global,
            writes: &mut self.writes,
            backlog: &mut self.backlog,
            printed: &mut self.printed,
        };
        self.last_turn = cluster.take_turn(grid, outside, is_abandoned);
        if !matches!(self.last_turn, Ok(Turn::Paused | Turn::Spinning)) {
            self.cluster = None;
        }
    }

    fn publish(&mut self, global: &mut Global, report: &mut Report) -> Result<(), Stop> {
        global.publish(std::mem::take(&mut self.writes));
        super::print::append(&mut report.printed, &std::mem::take(&mut self.printed));
        self.last_turn.clone().map(|_| ())
    }
}

/// What a cluster can reach beyond itself during a turn.
pub(super) struct Outside<'a> {
    pub global: &'a Global<'a>,
    pub writes: &'a mut Overlay,
    pub backlog: &'a mut Backlog,
    pub printed: &'a mut String,
}
