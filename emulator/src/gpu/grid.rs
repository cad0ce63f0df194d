//! Runs a launch's clusters, to the same result at any number of threads.
//!
//! In each round, every resident cluster takes a turn. It sees global memory as the round found it,
//! and its own writes, which are published afterwards in the order of the clusters. Kernels whose
//! blocks may be talking to each other publish after every turn instead, and so run on one thread.
//! Only those share one backlog of unstarted clusters; the others each have a fixed part of it.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use tilesim_isa::gpu::{Instruction, Op, Program, Uses};

use super::cluster::{Cluster, Turn};
use super::launch_control::{Backlog, block_id};
use super::limits;
use super::memory::{Global, Overlay};
use super::order::{LaunchOrder, Touches};
use crate::{Actor, Checks, Options, Report, Stop};

/// The most clusters that `Options::resident_clusters` can ask for.
const MAX_RESIDENT: usize = 1 << 16;

/// What all clusters of a launch have in common.
pub(super) struct Grid<'a> {
    pub program: &'a Program,
    pub options: &'a Options,
    pub communicates: bool,
    /// Each instruction's registers, if the checker must follow them.
    pub uses: Vec<Uses>,
}

/// A cluster's place on the chip. Its state exists only from its first turn to its last.
struct Resident {
    id: u64,
    cluster: Option<Box<Cluster>>,
    writes: Overlay,
    touches: Touches,
    report: Report,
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
    let follows_registers = options.checks != Checks::Off && uses(|op| matches!(op, Op::Wgmma(_)));
    let mut order = LaunchOrder::default();
    let grid = Grid {
        uses: program
            .instructions
            .iter()
            .filter(|_| follows_registers)
            .map(Instruction::uses)
            .collect(),
        program,
        options,
        communicates: uses(|op| match op {
            Op::Memory(op) => op.may_communicate(),
            Op::Tma(op) => op.may_communicate(),
            _ => false,
        }),
    };
    let shape = program.shape;
    let total: u64 = (0..3).map(|axis| u64::from(shape.grid[axis] / shape.cluster[axis])).product();
    let room = options
        .resident_clusters
        .map_or_else(|| limits::resident_clusters(program), |count| count.get() as usize);
    let places = total.min(room.min(MAX_RESIDENT) as u64);
    let mut residents: Vec<Resident> = (0..places).map(Resident::new).collect();
    if grid.communicates {
        let mut backlog = Backlog::common(places, total);
        while !residents.is_empty() {
            let version = global.version();
            for resident in &mut residents {
                resident.take_turn(&grid, &global, &mut backlog, &|| false);
                resident.publish(&grid, &mut global, &mut order, report)?;
            }
            check_progress(program, &residents, global.version() != version)?;
            residents.retain_mut(|resident| resident.stays_or_is_replaced(&mut backlog));
        }
    } else {
        let backlogs = (0..places).map(|place| Backlog::dealt(place, places, total, options.seed));
        let mut backlogs: Vec<Backlog> = backlogs.collect();
        while !residents.is_empty() {
            let version = global.version();
            take_turns_in_parallel(&mut residents, &mut backlogs, &grid, &global);
            residents.iter_mut().try_for_each(|resident| {
                resident.publish(&grid, &mut global, &mut order, report)
            })?;
            check_progress(program, &residents, global.version() != version)?;
            let pairs = residents.into_iter().zip(backlogs);
            (residents, backlogs) = pairs
                .filter_map(|(mut resident, mut backlog)| {
                    resident.stays_or_is_replaced(&mut backlog).then_some((resident, backlog))
                })
                .unzip();
        }
    }
    Ok(())
}

fn check_progress(
    program: &Program,
    residents: &[Resident],
    memory_changed: bool,
) -> Result<(), Stop> {
    let all_spin = residents.iter().all(|resident| resident.last_turn == Ok(Turn::Spinning));
    match residents.iter().find_map(|resident| resident.cluster.as_ref()) {
        Some(cluster) if all_spin && !memory_changed => Err(cluster.deadlock(program)),
        _ => Ok(()),
    }
}

/// The first failure in the order of the clusters is reported, so those after it can give up.
fn take_turns_in_parallel(
    residents: &mut [Resident],
    backlogs: &mut [Backlog],
    grid: &Grid,
    global: &Global,
) {
    let first_failure = AtomicUsize::new(usize::MAX);
    let places = residents.par_iter_mut().zip(backlogs).enumerate().with_max_len(1);
    places.for_each(|(position, (resident, backlog))| {
        resident
            .take_turn(grid, global, backlog, &|| first_failure.load(Ordering::Relaxed) < position);
        if resident.last_turn.is_err() {
            first_failure.fetch_min(position, Ordering::Relaxed);
        }
    });
}

impl Resident {
    fn new(id: u64) -> Resident {
        Resident {
            id,
            cluster: None,
            writes: Overlay::default(),
            touches: Touches::default(),
            report: Report::default(),
            last_turn: Ok(Turn::Paused),
        }
    }

    /// Gives a finished cluster's place to the next one. Returns whether the place is still in use.
    fn stays_or_is_replaced(&mut self, backlog: &mut Backlog) -> bool {
        self.last_turn != Ok(Turn::Finished)
            || backlog.next().map(|id| *self = Resident::new(id)).is_some()
    }

    fn take_turn(
        &mut self,
        grid: &Grid,
        global: &Global,
        backlog: &mut Backlog,
        is_abandoned: &dyn Fn() -> bool,
    ) {
        let cluster = self.cluster.get_or_insert_with(|| Box::new(Cluster::new(grid, self.id)));
        let outside =
            Outside { global, writes: &mut self.writes, backlog, report: &mut self.report };
        self.last_turn = cluster.take_turn(grid, outside, is_abandoned);
        self.touches = cluster.take_touches();
        if !matches!(self.last_turn, Ok(Turn::Paused | Turn::Spinning)) {
            self.cluster = None;
        }
    }

    fn publish(
        &mut self,
        grid: &Grid,
        global: &mut Global,
        order: &mut LaunchOrder,
        report: &mut Report,
    ) -> Result<(), Stop> {
        let (writes, own) = (std::mem::take(&mut self.writes), std::mem::take(&mut self.report));
        let is_unchanged = |buffer, bytes| writes.leaves_unchanged(global, buffer, bytes);
        let conflicts = order.publish(self.id, std::mem::take(&mut self.touches), is_unchanged);
        global.publish(writes);
        super::print::append(&mut report.printed, &own.printed);
        own.findings.into_iter().try_for_each(|finding| report.add(finding, grid.options))?;
        self.last_turn.clone()?;
        conflicts.into_iter().try_for_each(|(conflict, other)| {
            let sides = [(self.id, conflict.at), (other, conflict.other.unwrap_or(conflict.at))];
            let actors = sides.map(|(cluster, side)| {
                let warps = limits::warps_per_block(&grid.program.shape) as u32;
                Actor::Warp {
                    block: block_id(&grid.program.shape, cluster, side.warp / warps),
                    warp: side.warp % warps,
                }
            });
            report.add(conflict.into_finding(grid.program, actors), grid.options)
        })
    }
}

/// What a cluster can reach beyond itself during a turn.
pub(super) struct Outside<'a> {
    pub global: &'a Global<'a>,
    pub writes: &'a mut Overlay,
    pub backlog: &'a mut Backlog,
    pub report: &'a mut Report,
}
