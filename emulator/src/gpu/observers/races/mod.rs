//! The race checker: races, missing fences and misused mbarriers. See `docs/reference/ordering.md`.
//!
//! It is built on [`crate::check`], with asynchronous units as timelines of their own: a lane's bulk
//! groups, an mbarrier's phases. An access ends in the epoch that its timeline has open, and a wait
//! acquires that epoch. Proxy fences are timelines too, so they pass along barriers like all else.
//!
//! `knowledge` is what happens before a warp, a lane or a barrier. `barriers`, `phases`, `groups`,
//! `fences` and `words` pass it on, and `judge` holds each access against it.

mod accumulators;
mod advice;
mod barriers;
mod causality;
mod coarse;
mod conflict;
mod consumed;
mod copies;
mod dataflow;
mod dropped;
mod exits;
mod fences;
mod groups;
mod history;
mod judge;
mod knowledge;
mod lanes;
mod launch;
mod logged;
mod mbarriers;
mod memory;
mod phases;
mod proof;
mod proof_barriers;
mod proof_polls;
mod proof_sums;
mod proof_words;
mod record;
mod report;
mod rules;
mod shared;
mod spin;
mod tensor_memory;
mod timelines;
mod trust;
mod warp;
mod words;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::{Instruction, Op, Reg};

use self::causality::Causality;
pub use self::conflict::Side;
use self::conflict::{Conflict, Found, Hazard, Place};
use self::knowledge::Knowledge;
use self::lanes::{ALL, Patterns};
pub use self::launch::LaunchRaces;
pub use self::logged::AccessLog;
pub use self::proof_sums::Sums;
use self::record::{Manner, Record};
pub use self::rules::Rules;
use self::timelines::Timelines;
use self::trust::Dealings;
pub use self::trust::Trust;
use self::warp::Threads;
use crate::check::Epoch;
use crate::check::shadow::Shadow;
use crate::gpu::events::{Event, Move, Observer};
use crate::gpu::machine::{self, Access, ClusterId, Flow, Issue, Route, SharedPointer, Warp};
use crate::gpu::memory::Memory;
use crate::verdict::Evidence;
use crate::{Fault, Finding};

struct WarpState {
    threads: Threads,
    fences: fences::Fences,
    recent: Vec<words::Recent>,
    /// What it knew at its last `tcgen05.fence::after_thread_sync`.
    taken_over: Knowledge,
    /// The lanes that have issued bulk copies.
    bulk_lanes: u32,
    /// The blocks that it knows to have started.
    started_blocks: u32,
    /// What a wait for one of its latest `wgmma` groups acquires, by the group's time.
    wgmma_groups: Vec<Knowledge>,
    accumulators: accumulators::InFlight,
}

/// The instruction that is running.
struct Current {
    pc: usize,
    lanes: u32,
    manner: Manner,
    /// The mbarrier that it has last signalled, and with which lanes.
    signalled: Option<(SharedPointer, machine::Threads)>,
    /// The buffer and the offset of its latest access to global memory.
    map: (usize, u64),
    /// Whether it is a try of a poll, and the lanes in which that fails.
    is_poll: bool,
    failed: u32,
}

/// One cluster's checker.
pub struct Races<'a> {
    rules: &'a Rules<'a>,
    /// As [`Rules::number`] gives it.
    cluster: u32,
    warps: Vec<WarpState>,
    current: Current,
    /// Whether the running instruction has released its warp's epoch, which then ends with it.
    has_released: bool,
    timelines: Timelines,
    /// The launch's own while that is lent.
    causality: Causality,
    shadow: Shadow<Record>,
    /// By block, the part of shared memory that is not in `shadow`.
    coarse: Vec<coarse::Coarse>,
    patterns: Patterns,
    /// The lanes of the latest access.
    last_lanes: u32,
    objections: Vec<judge::Objection>,
    words: words::Words,
    touches: Vec<words::Touch>,
    barriers: barriers::Table,
    mbarriers: FxHashMap<(usize, u32), Box<phases::Phases>>,
    map_acquires: fences::MapAcquires,
    /// Each block's latest allocation of tensor memory as one of a pair.
    paired_allocations: FxHashMap<usize, (Epoch, Side)>,
    consumed: consumed::ConsumedLoads,
    /// For each response on its way, what its lanes knew at the request.
    requests: VecDeque<Knowledge>,
    /// While one lands, the present state of its warp.
    landing: Option<Threads>,
    outstanding: exits::Outstanding,
    /// The same for copies into their own block, which only the verdict asks about.
    incoming: exits::Outstanding,
    suspects: dropped::Suspects,
    pub log: AccessLog,
    pub dealings: Dealings,
    /// Lent for a turn, if clusters synchronise with each other.
    launch: Option<Box<LaunchRaces>>,
    found: Found,
    doubts: proof::Doubts,
    pools: Vec<proof::Pools>,
    logs: proof_polls::Logs,
}

impl Observer for Races<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Reached { warp, instruction, memory, .. }
                if warp.mask.lanes != 0 && !matches!(instruction.op, Op::Alu { .. }) =>
            {
                self.begin(warp, &instruction.op, memory)
            }
            Event::Ended { warp, instruction, flow } => self.end(warp, instruction, flow),
            Event::Chosen { warp, pc, op, src, lanes } if self.rules.has_lanes => self
                .suspects
                .chosen(&self.rules.noted, (warp.actor, pc, lanes), op, src, warp.registers),
            Event::ClusterExited => {
                self.convict();
                self.exit();
            }
            Event::Access { by, effect, ref extent, memory } => {
                self.access(by, effect, extent, memory)
            }
            Event::Moved { by, data: Move::Update { update, old }, memory }
                if !self.rules.polls.is_empty() =>
            {
                self.log_update(by.actor, update, old, memory)
            }
            Event::Deferred { atomic, is_flag, .. } => self.defer(atomic, is_flag),
            Event::Spilled { by, row, bytes } => self.spill(by, row, bytes),
            Event::Collided { by, at, lanes } => self.collide(by, at, lanes),
            Event::Fence { warp, fence } => self.fence(warp, fence),
            Event::TensorMapAcquired { warp, at } => self.acquire_map(warp, at),
            Event::GroupCommitted { warp, queue } => self.commit_group(warp, queue),
            Event::GroupsAwaited { warp, queue, newest_pending } => {
                self.await_groups(warp, queue, newest_pending)
            }
            Event::Shifting => self.current.manner = Manner::Shift,
            Event::TmemAwaited { warp, loads } => self.await_tmem(warp, loads),
            Event::BarrierArrived { warp, barrier, will_wait, relaxed, completes } => {
                self.arrive(warp, barrier, will_wait, relaxed);
                if completes {
                    self.complete(barrier);
                }
            }
            Event::BarrierPassed { warp, barrier } => self.pass(warp, barrier),
            Event::BarrierCutShort => {
                self.doubts.add(proof::Doubt::CutShort, self.current_site(), self.current_site())
            }
            Event::HeapAllocated(span) => self.forget(span),
            Event::MbarrierExamined { by, at } => self.examine_mbarrier(by, at),
            Event::MbarrierInitialized { by, at } => self.initialize_mbarrier(by, at),
            Event::MbarrierInvalidated { by, at } => self.invalidate_mbarrier(by, at),
            Event::MbarrierSignalled { by, at, arrives, bytes, completes } => {
                self.signal_mbarrier(by, at, arrives, bytes, completes)
            }
            Event::MbarrierAwaited { by, at, passes } => self.await_mbarrier(by, at, passes),
            Event::ResponseRequested { warp } => self.request(warp),
            Event::ResponseLanding { warp } => self.start_landing(warp),
            Event::ResponseLanded { warp } => {
                self.landing
                    .take()
                    .into_iter()
                    .for_each(|it| self.warps[warp as usize].threads = it);
                self.has_released = false;
            }
            Event::TmemAllocated { by, block, paired: true, .. } => self.allocate_paired(by, block),
            Event::TmemFreed { by, block, ref columns, paired } => {
                self.free_tmem(by, block, columns, paired)
            }
            _ => {}
        }
    }

    #[inline]
    fn follows_every_instruction(&self, warp: u32) -> bool {
        !self.rules.uses.is_empty() && self.has_wgmma_in_flight(warp)
    }

    #[inline]
    fn follows_arithmetic(&self, warp: u32, registers: [Reg; 4]) -> bool {
        self.is_any_in_flight(warp, registers)
    }

    fn record_bytes(&self) -> usize {
        let of_warps: usize =
            self.warps.iter().map(|it| it.threads.size() + it.fences.size()).sum();
        let clocks =
            of_warps + 4 * self.mbarriers.len() + self.requests.len() + self.map_acquires.len();
        let tables = self.patterns.bytes()
            + self.coarse.iter().map(coarse::Coarse::bytes).sum::<usize>()
            + self.suspects.bytes()
            + self.logs.bytes()
            + self.causality.bytes();
        let lent = self.launch.as_ref().map_or(0, |launch| launch.record_bytes());
        self.shadow.bytes()
            + clocks * self.timelines.count as usize * size_of::<u32>()
            + tables
            + lent
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let Rules { program, noted, .. } = self.rules;
        self.suspects.review(program, noted, &mut self.found);
        let actor = |side: Side| warps[side.warp as usize].actor();
        findings.extend(self.found.new.drain(..).map(|it| it.into_finding(self.rules, actor)));
        if std::mem::take(&mut self.causality.has_guessed) {
            findings.push(report::too_many_releases(program));
        }
    }

    #[inline]
    fn doubt(&mut self, evidence: &mut Evidence) {
        if let Some(site) = self.causality.lucky.filter(|_| self.causality.has_answered) {
            self.doubts.add(proof::Doubt::Luck, site, site);
        }
        self.doubts.hand_over(self.rules.program, evidence);
    }
}

impl<'a> Races<'a> {
    pub fn new(rules: &'a Rules, cluster: ClusterId) -> Self {
        let (count, cluster) = (rules.warps_per_cluster(), rules.number(cluster));
        let timelines = Timelines::new(count);
        let warp = |warp| WarpState {
            threads: Threads::new(cluster, warp, timelines.count),
            fences: Default::default(),
            recent: Vec::new(),
            taken_over: Knowledge::default(),
            bulk_lanes: 0,
            started_blocks: 1 << rules.block_of(warp),
            wgmma_groups: Vec::new(),
            accumulators: Default::default(),
        };
        Races {
            rules,
            cluster,
            warps: (0..count).map(warp).collect(),
            current: Current {
                pc: 0,
                lanes: ALL,
                manner: Manner::Weak,
                signalled: None,
                map: (0, 0),
                is_poll: false,
                failed: 0,
            },
            has_released: false,
            timelines,
            causality: Causality::new(count),
            shadow: Shadow::default(),
            coarse: (0..rules.program.shape.blocks_per_cluster())
                .map(|_| Default::default())
                .collect(),
            patterns: Patterns::default(),
            last_lanes: ALL,
            objections: Vec::new(),
            words: Default::default(),
            touches: Vec::new(),
            barriers: Default::default(),
            mbarriers: FxHashMap::default(),
            map_acquires: FxHashMap::default(),
            paired_allocations: FxHashMap::default(),
            consumed: consumed::ConsumedLoads::default(),
            requests: VecDeque::new(),
            landing: None,
            outstanding: Default::default(),
            incoming: Default::default(),
            suspects: dropped::Suspects::new(&rules.noted, count),
            log: AccessLog::default(),
            dealings: Dealings::default(),
            launch: None,
            found: Found::default(),
            doubts: Default::default(),
            pools: vec![Default::default(); rules.program.shape.blocks_per_cluster() as usize],
            logs: Default::default(),
        }
    }

    /// Borrows the launch's checker, or gives it back.
    pub fn swap_launch(&mut self, launch: &mut Option<Box<LaunchRaces>>) {
        std::mem::swap(&mut self.launch, launch);
        if let Some(launch) = self.launch.as_mut().or(launch.as_mut()) {
            std::mem::swap(&mut self.causality, &mut launch.causality);
            self.dealings.add(launch.dealings);
        }
    }

    pub fn take_log(&mut self) -> AccessLog {
        let mut log = std::mem::take(&mut self.log);
        log.dealings = self.dealings;
        log
    }

    /// Who has signalled the open phase of an mbarrier, and whether with an arrival.
    pub fn signallers(&self, at: SharedPointer) -> impl Iterator<Item = (Side, bool)> {
        let phases = self.mbarriers.get(&(at.block, at.offset));
        phases.into_iter().flat_map(|phases| phases.signallers()).map(|it| (it.side, it.arrives))
    }

    #[inline]
    fn begin(&mut self, warp: &Issue, op: &Op, memory: &Memory) {
        let lanes = if self.rules.has_lanes { warp.mask.lanes | warp.partners } else { ALL };
        let manner = Manner::of(op, warp, self.rules);
        self.current = Current {
            pc: warp.pc,
            lanes,
            manner,
            signalled: None,
            is_poll: false,
            failed: 0,
            ..self.current
        };
        let threads = &mut self.warps[warp.actor as usize].threads;
        if matches!(op, Op::ThreadAsync(op) if matches!(**op, ThreadAsyncOp::Copy { .. })) {
            threads.copies.issue(lanes);
        }
        if self.rules.has_lanes {
            threads.live = warp.live;
            self.suspects.executed(
                &self.rules.noted,
                warp.actor,
                warp.pc,
                lanes,
                threads.now().time,
            );
            self.gather(warp, op);
            if warp.partners != 0 {
                self.suspects.has_lost_track |=
                    !self.rules.program.instructions[warp.pc].uses().writes.is_empty();
            }
        }
        self.question(warp, op);
        if let (Op::Memory(op), Manner::Strong(_), false) =
            (op, manner, self.rules.polls.is_empty())
        {
            self.question_poll(warp, op, memory);
        }
    }

    #[inline]
    fn end(&mut self, warp: &Issue, instruction: &Instruction, flow: &Result<Flow, Fault>) {
        if !self.touches.is_empty() {
            self.synchronize(warp.actor, &instruction.op);
        }
        if std::mem::take(&mut self.has_released) {
            self.warps[warp.actor as usize].threads.tick();
        }
        match (flow, &instruction.op) {
            // A racing value may be what has gone wrong.
            (Err(_), _) => self.convict(),
            (Ok(Flow::Next), Op::Warp(op)) if self.rules.has_lanes => self.exchange(warp, op),
            _ => {}
        }
        if let (Some(uses), Ok(Flow::Next)) = (self.rules.uses.get(warp.pc), flow) {
            self.follow_registers(warp.actor, instruction, uses);
        }
    }

    #[cold]
    fn convict(&mut self) {
        self.suspects.convict(self.rules.program, &self.rules.noted, &mut self.found);
    }

    fn request(&mut self, warp: u32) {
        let mut known = Knowledge::default();
        self.warps[warp as usize].threads.release(
            self.current.lanes,
            &mut known,
            &mut self.causality,
        );
        self.requests.push_back(known);
        self.has_released = true;
    }

    /// A response carries what its lanes knew when they asked, and nothing since.
    fn start_landing(&mut self, warp: u32) {
        let then =
            Threads::knowing(self.cluster, warp, self.requests.pop_front().unwrap_or_default());
        self.landing = Some(std::mem::replace(&mut self.warps[warp as usize].threads, then));
        (self.current.lanes, self.current.manner) = (ALL, Manner::Weak);
    }

    fn current_site(&self) -> SiteId {
        self.rules.program.instructions[self.current.pc].site
    }

    fn now(&self, warp: u32) -> Epoch {
        self.warps[warp as usize].threads.now()
    }

    /// Whether a warp is ordered after `epoch` in execution, if not in memory.
    fn has_executed(&mut self, warp: u32, epoch: Epoch) -> bool {
        self.warps[warp as usize].threads.has_executed(epoch, &mut self.causality)
    }

    fn side(&self, Access { actor, route, site, .. }: Access, writes: bool) -> Side {
        Side { cluster: self.cluster, warp: actor, lane: None, route, writes, site }
    }

    fn own_side(&self, warp: u32, instruction: &Instruction) -> Side {
        let (route, site) = (Route::Generic, instruction.site);
        Side { cluster: self.cluster, warp, lane: None, route, writes: false, site }
    }

    #[cold]
    fn find(&mut self, hazard: Hazard, place: Place, at: Side, other: Option<Side>) {
        self.found.add(Conflict { hazard, place, at, other });
    }
}
