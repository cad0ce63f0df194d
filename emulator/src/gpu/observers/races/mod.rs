//! The race checker: races, missing fences and skipped phases. `docs/ordering.md` has its rules.
//!
//! It is built on [`crate::check`], with asynchronous units as timelines of their own: a lane's bulk
//! groups, an mbarrier's phases. An access ends in the epoch that its timeline has open, and a wait
//! acquires that epoch. Fences are timelines too, so they pass along barriers like everything else.
//!
//! The lanes of a warp are one agent here. Races between clusters are judged in `launch`, with what
//! `sync_variables` knows of their releases and acquires.

mod accumulators;
mod conflict;
mod exits;
mod launch;
mod memory;
mod phases;
mod report;
mod sync_variables;
mod synchronization;
mod timelines;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::gpu::{Program, Uses};

pub use self::accumulators::uses;
pub use self::conflict::Side;
use self::conflict::{Conflict, Found, Hazard, Place};
pub use self::launch::{AccessLog, LaunchRaces};
use self::timelines::{Own, Timeline, Timelines, own};
use crate::Finding;
use crate::check::shadow::Shadow;
use crate::check::{Agent, Clock, Epoch, Waivers};
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{ClusterId, Flow, Warp, warps_per_block};

/// A warp further ahead of its warpgroup than this passes on more than it should, which hides races.
const REMEMBERED_GROUPS: usize = 8;

struct WarpClocks {
    agent: Agent,
    /// Its clock as of its last `tcgen05.fence::after_thread_sync`.
    taken_over: Clock,
    /// The lanes that have issued bulk copies.
    bulk_lanes: u32,
    /// The `cp.async` groups that it has not awaited, oldest first.
    copy_groups: VecDeque<Epoch>,
    /// What a wait for one of its latest `wgmma` groups acquires, by the group's time.
    wgmma_groups: [Clock; REMEMBERED_GROUPS],
    accumulators: accumulators::InFlight,
}

/// One cluster's checker.
pub struct Races<'a> {
    program: &'a Program,
    waivers: Waivers,
    uses: &'a [Uses],
    cluster: ClusterId,
    warps_per_block: u32,
    warps: Vec<WarpClocks>,
    /// Whether the running instruction has released its warp's epoch, which then ends with it.
    has_released: bool,
    timelines: Timelines,
    shadow: Shadow<memory::Record>,
    barriers: synchronization::Barriers,
    mbarriers: FxHashMap<(usize, u32), phases::Phases>,
    /// The mbarriers whose block has released nothing to the cluster since it initialised them.
    unreleased: FxHashSet<(usize, u32)>,
    /// For each response on its way, the clock of its warp at the request.
    requests: VecDeque<Clock>,
    remote_accesses: exits::RemoteAccesses,
    pub log: AccessLog,
    /// Lent for a turn, if clusters synchronise with each other.
    pub launch: Option<Box<LaunchRaces>>,
    ordered_accesses: sync_variables::OrderedAccesses,
    found: Found,
}

impl Observer for Races<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Ended { warp, instruction, flow } => {
                if std::mem::take(&mut self.has_released) {
                    self.warps[warp.actor as usize].agent.tick();
                }
                if let (Some(uses), Ok(Flow::Next)) = (self.uses.get(warp.pc), flow) {
                    self.follow_registers(warp.actor, instruction, uses);
                }
            }
            Event::ClusterExited => self.exit(),
            Event::Access { by, effect, ref extent, memory } => {
                self.access(by, effect, extent, memory)
            }
            Event::Spilled { by, row, bytes } => self.spill(by, row, bytes),
            Event::Acquire { warp, address } => self.acquire_at(warp, address),
            Event::Release { warp, address } => self.release_at(warp, address),
            Event::Synchronized { warp, ordering, observes } => {
                self.synchronize_clusters(warp, ordering, observes)
            }
            Event::Fence { warp, fence } => self.fence(warp, fence),
            Event::GroupCommitted { warp, queue } => self.commit_group(warp, queue),
            Event::GroupsAwaited { warp, queue, newest_pending } => {
                self.await_groups(warp, queue, newest_pending)
            }
            Event::TmemAwaited { warp, loads } => self.await_tmem(warp, loads),
            Event::BarrierArrived { warp, barrier, will_wait, relaxed, completes } => {
                self.arrive(warp, barrier, will_wait, relaxed);
                if completes {
                    self.complete(barrier);
                }
            }
            Event::BarrierPassed { warp, barrier } => self.pass(warp, barrier),
            Event::MbarrierInitialized { by, at } => self.initialize_mbarrier(by, at),
            Event::MbarrierSignalled { by, at, completes } => {
                self.signal_mbarrier(by, at, completes)
            }
            Event::MbarrierAwaited { by, at, passes } => self.await_mbarrier(by, at, passes),
            Event::ResponseRequested { warp } => {
                self.requests.push_back(self.clock(warp).clone());
                self.has_released = true;
            }
            // A response carries what its warp knew when it asked, and nothing since.
            Event::ResponseLanding { warp } => {
                std::mem::swap(&mut self.warps[warp as usize].agent.clock, &mut self.requests[0]);
            }
            Event::ResponseLanded { warp } => {
                self.warps[warp as usize].agent.clock =
                    self.requests.pop_front().unwrap_or_default();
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
        !self.uses.is_empty() && self.has_wgmma_in_flight(warp)
    }

    fn record_bytes(&self) -> usize {
        let clocks = self.warps.len() + 2 * self.mbarriers.len() + self.requests.len();
        self.shadow.bytes() + clocks * self.timelines.count as usize * size_of::<u32>()
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        for conflict in self.found.new.drain(..).filter(|it| !it.is_excused(self.waivers)) {
            let sides = [conflict.at, conflict.other.unwrap_or(conflict.at)];
            let actors = sides.map(|side| warps[side.warp as usize].actor());
            findings.push(conflict.into_finding(self.program, actors));
        }
    }
}

impl<'a> Races<'a> {
    pub fn new(
        program: &'a Program,
        waivers: Waivers,
        uses: &'a [Uses],
        cluster: ClusterId,
    ) -> Self {
        let warps_per_block = warps_per_block(&program.shape) as u32;
        let count = program.shape.blocks_per_cluster() * warps_per_block;
        let warp = |warp| WarpClocks {
            agent: Agent::new(own(warp, Own::Generic) as u32),
            taken_over: Clock::default(),
            bulk_lanes: 0,
            copy_groups: VecDeque::new(),
            wgmma_groups: Default::default(),
            accumulators: Default::default(),
        };
        Races {
            program,
            waivers,
            uses,
            cluster,
            warps_per_block,
            warps: (0..count).map(warp).collect(),
            has_released: false,
            timelines: Timelines::new(count),
            shadow: Shadow::default(),
            barriers: Default::default(),
            mbarriers: FxHashMap::default(),
            unreleased: FxHashSet::default(),
            requests: VecDeque::new(),
            remote_accesses: Default::default(),
            log: AccessLog::default(),
            launch: None,
            ordered_accesses: Default::default(),
            found: Found::default(),
        }
    }

    fn now(&self, warp: u32) -> Epoch {
        self.warps[warp as usize].agent.now()
    }

    fn clock(&self, warp: u32) -> &Clock {
        &self.warps[warp as usize].agent.clock
    }

    fn block_of(&self, warp: u32) -> usize {
        (warp / self.warps_per_block) as usize
    }
}
