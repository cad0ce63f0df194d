//! A cluster's place on a chip: its turns, and what it hands to the launch after each.

use super::cluster::{Cluster, Outside, Turn};
use super::deferring::Guesses;
use super::grid::Grid;
use crate::gpu::machine::ClusterId;
use crate::gpu::memory::{AtomicLog, Global, Overlay};
use crate::gpu::observers::{AccessLog, LaunchRaces};
use crate::gpu::units::Backlog;
use crate::{Finding, Report, Stop};

pub struct Resident<'a> {
    pub grid: &'a Grid<'a>,
    pub id: ClusterId,
    /// It exists only from its first turn to its last.
    pub cluster: Option<Box<Cluster<'a>>>,
    pub writes: Overlay,
    pub atomics: AtomicLog,
    pub guesses: Guesses,
    log: AccessLog,
    report: Report,
    pub last_turn: Result<Turn, Stop>,
    /// As the scheduler last counted them.
    pub counted_steps: u64,
    pub counted_bytes: u64,
}

impl<'a> Resident<'a> {
    pub fn new(grid: &'a Grid<'a>, number: u64) -> Self {
        Resident {
            grid,
            id: ClusterId { device: grid.program.device.index as u32, number },
            cluster: None,
            writes: Overlay::default(),
            atomics: AtomicLog::default(),
            guesses: Guesses::default(),
            log: AccessLog::default(),
            report: Report::default(),
            last_turn: Ok(Turn::Paused),
            counted_steps: 0,
            counted_bytes: 0,
        }
    }

    pub fn is(&self, turn: Turn) -> bool {
        matches!(self.last_turn, Ok(last) if last == turn)
    }

    pub fn unpublished_bytes(&self) -> usize {
        self.writes.bytes() + self.log.bytes()
    }

    /// With the `launch`'s checker, its accesses are held against those of other clusters at once.
    /// Without, that happens when it publishes.
    pub fn take_turn(
        &mut self,
        global: &Global,
        backlog: &mut Backlog,
        launch: &mut Option<Box<LaunchRaces>>,
        may_sleep: bool,
        is_abandoned: &dyn Fn() -> bool,
    ) {
        let cluster =
            self.cluster.get_or_insert_with(|| Box::new(Cluster::new(self.grid, self.id)));
        let (writes, report, unstarted) = (&mut self.writes, &mut self.report, backlog.remaining());
        cluster.observers.swap_launch(launch);
        let guesses = &mut self.guesses;
        let outside = Outside { global, writes, backlog, report, guesses, may_sleep, is_abandoned };
        self.last_turn = cluster.take_turn(outside);
        self.atomics = cluster.take_atomics();
        cluster.observers.swap_launch(launch);
        self.log = cluster.observers.take_log();
        let end = match &self.last_turn {
            Ok(Turn::Finished) => Some(Ok(())),
            other => other.as_ref().err().map(Err),
        };
        cluster.show(end);
        // It has taken over the work of the clusters that it has cancelled.
        let done = unstarted - backlog.remaining() + usize::from(end == Some(Ok(())));
        self.grid.options.progress.advance(done as u64);
        if end.is_some() {
            self.cluster = None;
        }
    }

    /// Whether no cluster can tell when its writes are published, since none reads their buffers.
    pub fn is_unobserved(&self) -> bool {
        self.grid.observers.rules.trust.writes != 0
            && self.writes.is_within(self.log.dealings.written)
    }

    pub fn take_accesses(&mut self) -> (Overlay, AccessLog) {
        (std::mem::take(&mut self.writes), std::mem::take(&mut self.log))
    }

    /// Comes after its accesses have been published.
    pub fn report(&mut self, races: &mut LaunchRaces, report: &mut Report) -> Result<(), Stop> {
        let Grid { options, observers, .. } = self.grid;
        let own = std::mem::take(&mut self.report);
        crate::printed::append(&mut report.printed, &own.printed);
        report.evidence.absorb(own.evidence);
        races.doubts.hand_over(observers.rules.program, &mut report.evidence);
        // A race with another cluster came before whatever ended the turn, and may be its cause.
        let own = own.findings.into_iter().map(|finding| self.placed(finding));
        own.chain(races.take_findings(&observers.rules))
            .try_for_each(|it| report.add(it, options))?;
        match self.last_turn.clone() {
            Err(Stop::Finding(finding)) => Err(Stop::Finding(Box::new(self.placed(*finding)))),
            other => other.map(drop),
        }
    }

    fn placed(&self, mut finding: Finding) -> Finding {
        if self.grid.program.device.count > 1 {
            finding.place_on(self.id.device as usize);
        }
        finding
    }
}
