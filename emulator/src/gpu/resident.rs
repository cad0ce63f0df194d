//! A cluster's place on a chip: its turns, and what it hands to the launch after each.

use super::cluster::{Cluster, Turn};
use super::deadlock::Stuck;
use super::grid::{Grid, Outside};
use super::launch_control::{Backlog, block_id};
use super::limits;
use super::memory::{Global, Overlay};
use super::order::{ClusterId, Crossing, LaunchOrder, Side, Touches};
use crate::{Actor, Finding, Report, Stop};

/// The cluster's state exists only from its first turn to its last.
pub(super) struct Resident<'a> {
    grid: &'a Grid<'a>,
    number: u64,
    cluster: Option<Box<Cluster>>,
    writes: Overlay,
    touches: Touches,
    report: Report,
    polled: Vec<u8>,
    pub last_turn: Result<Turn, Stop>,
}

impl<'a> Resident<'a> {
    pub fn new(grid: &'a Grid<'a>, number: u64) -> Self {
        Resident {
            grid,
            number,
            cluster: None,
            writes: Overlay::default(),
            touches: Touches::default(),
            report: Report::default(),
            polled: Vec::new(),
            last_turn: Ok(Turn::Paused),
        }
    }

    pub fn device(&self) -> usize {
        self.grid.program.device.index
    }

    pub fn id(&self) -> ClusterId {
        ClusterId { device: self.device() as u32, number: self.number }
    }

    pub fn stuck(&self) -> Option<Stuck<'_>> {
        Some(self.cluster.as_ref()?.stuck(self.grid.program))
    }

    pub fn show_failure(&self, stop: &Stop) {
        self.cluster.iter().for_each(|it| it.show_probe(self.grid.program, Some(Err(stop))));
    }

    /// Gives a finished cluster's place to the next one. Returns whether the place is still in use.
    pub fn stays_or_is_replaced(&mut self, backlog: &mut Backlog) -> bool {
        self.last_turn != Ok(Turn::Finished)
            || backlog.next().map(|number| *self = Resident::new(self.grid, number)).is_some()
    }

    /// A turn beside others. Its accesses are held against theirs when it publishes.
    pub fn take_turn(
        &mut self,
        global: &Global,
        backlog: &mut Backlog,
        is_abandoned: &dyn Fn() -> bool,
    ) {
        let (mut cluster, unstarted) = (self.start_turn(), backlog.remaining());
        self.last_turn = cluster.take_turn(self.grid, self.outside(global, backlog), is_abandoned);
        if let Some(order) = cluster.order() {
            self.touches = std::mem::take(order.touches());
        }
        self.end_turn(cluster, unstarted - backlog.remaining());
    }

    /// A turn with no other at the same time, for which the cluster's checker borrows the launch's.
    pub fn take_linked_turn(
        &mut self,
        global: &Global,
        backlog: &mut Backlog,
        launch: &mut LaunchOrder,
        may_doze: bool,
    ) {
        let (mut cluster, unstarted) = (self.start_turn(), backlog.remaining());
        if let Some(order) = cluster.order() {
            order.link(self.id(), launch);
        }
        let grid = self.grid;
        let outside = Outside { may_doze, ..self.outside(global, backlog) };
        self.last_turn = cluster.take_turn(grid, outside, &|| false);
        if let Some(order) = cluster.order() {
            order.unlink(launch, self.last_turn == Ok(Turn::Finished));
        }
        self.end_turn(cluster, unstarted - backlog.remaining());
    }

    pub fn note_polled_words(&mut self, global: &Global) {
        self.polled = self.polled_words(global).copied().collect();
    }

    /// Whether it spins, and the words that it last read have not changed since they were noted.
    pub fn is_asleep(&self, global: &Global) -> bool {
        self.last_turn == Ok(Turn::Spinning) && self.polled_words(global).eq(&self.polled)
    }

    fn polled_words<'t>(&'t self, global: &'t Global) -> impl Iterator<Item = &'t u8> {
        let polls = self.stuck().into_iter().flat_map(|stuck| &stuck.memory.polls);
        polls.flat_map(|(_, buffer, bytes)| &global.bytes(*buffer)[bytes.clone()])
    }

    fn start_turn(&mut self) -> Box<Cluster> {
        self.cluster.take().unwrap_or_else(|| Box::new(Cluster::new(self.grid, self.number)))
    }

    fn outside<'t>(&'t mut self, global: &'t Global<'t>, backlog: &'t mut Backlog) -> Outside<'t> {
        Outside {
            global,
            writes: &mut self.writes,
            backlog,
            report: &mut self.report,
            may_doze: false,
        }
    }

    /// `cancelled` counts the clusters whose work it has taken over.
    fn end_turn(&mut self, cluster: Box<Cluster>, cancelled: usize) {
        cluster.show_probe(self.grid.program, Some(self.last_turn.as_ref().copied()));
        let finished = u64::from(self.last_turn == Ok(Turn::Finished));
        self.grid.options.progress.advance(finished + cancelled as u64);
        let goes_on =
            matches!(self.last_turn, Ok(Turn::Paused | Turn::Signalling | Turn::Spinning));
        self.cluster = goes_on.then_some(cluster);
    }

    pub fn publish(
        &mut self,
        grids: &[Grid],
        global: &mut Global,
        order: &mut LaunchOrder,
        report: &mut Report,
    ) -> Result<(), Stop> {
        let (writes, own) = (std::mem::take(&mut self.writes), std::mem::take(&mut self.report));
        let is_unchanged = |buffer, bytes| writes.leaves_unchanged(global, buffer, bytes);
        order.publish(self.id(), std::mem::take(&mut self.touches), is_unchanged);
        global.publish(writes);
        crate::printed::append(&mut report.printed, &own.printed);
        for finding in own.findings {
            report.add(self.placed(finding), self.grid.options)?;
        }
        // A race with another cluster came before whatever ended the turn, and may be its cause.
        report_crossings(grids, order.take_crossings(), report)?;
        match self.last_turn.clone() {
            Err(Stop::Finding(finding)) => Err(Stop::Finding(Box::new(self.placed(*finding)))),
            other => other.map(drop),
        }
    }

    fn placed(&self, mut finding: Finding) -> Finding {
        if self.grid.program.device.count > 1 {
            finding.place_on(self.device());
        }
        finding
    }
}

pub(super) fn report_crossings(
    grids: &[Grid],
    crossings: Vec<Crossing>,
    report: &mut Report,
) -> Result<(), Stop> {
    let Grid { program, options, .. } = grids[0];
    let warps = limits::warps_per_block(&program.shape) as u32;
    let actor = |cluster: ClusterId, side: Side| {
        let block = block_id(&program.shape, cluster.number, side.warp / warps);
        let mut actor = Actor::Warp { block, warp: side.warp % warps };
        if grids.len() > 1 {
            actor.place_on(cluster.device as usize);
        }
        actor
    };
    crossings.into_iter().try_for_each(|Crossing { conflict, clusters: [own, other] }| {
        let actors = [actor(own, conflict.at), actor(other, conflict.other.unwrap_or(conflict.at))];
        report.add(conflict.into_finding(program, actors), options)
    })
}
