//! What a probe sees of one cluster.

mod intent;
mod numbers;
mod snapshot;
mod timeline;
mod writers;

use std::sync::Arc;

use tilesim_isa::gpu::{Instruction, Program};
use tilesim_isa::{SiteId, Sites};

use self::intent::Intent;
use self::timeline::Releases;
use self::writers::{Space, Writers};
use super::definedness::Definedness;
use crate::check::NonFinite;
use crate::gpu::events::{Event, Extent, Observer};
use crate::gpu::machine::{Flow, Issue, Warp, warps_per_block};
use crate::gpu::memory::{ClusterMemory, Footprint, Memory};
use crate::probe::{Moment, Probe, Track};
use crate::{Actor, Fault, Options, Stop};

pub struct Probed<'a> {
    probe: &'a Probe,
    program: &'a Program,
    options: &'a Options,
    sites: Arc<Sites>,
    /// By the warp's number in its cluster.
    actors: Vec<Actor>,
    /// The last known line that each warp has run.
    lines: Vec<SiteId>,
    writers: Writers,
    releases: Releases,
    /// What the running instruction does, if it belongs on the timeline.
    intent: Option<Intent>,
    /// The size of the latest copy into shared memory.
    copied: usize,
    /// The cells that the tensor core is adding to, as they were, if the probe stops at overflows.
    accumulator: Vec<u32>,
    /// What the running instruction makes, if the probe stops at that.
    making: Option<NonFinite>,
    /// What the next checkpoint stops at: that, once it has ended, and these watches.
    made: Option<NonFinite>,
    hits: Vec<usize>,
}

impl Observer for Probed<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Reached { warp, instruction, memory, .. } if warp.mask.lanes != 0 => {
                self.before(warp, instruction, memory);
            }
            Event::Ended { warp, flow, .. } => self.after(warp, flow),
            Event::Access { by, effect, ref extent, .. } if effect.writes() => {
                if let Extent::Chunks { footprint, .. } = extent {
                    self.copied = footprint.chunks().len() * Footprint::CHUNK;
                }
                self.writers.written(extent, by.site);
            }
            Event::MbarrierSignalled { at, completes, .. } => self.note_signal(at, completes),
            Event::BarrierArrived { barrier, completes, .. } => {
                self.note_arrival(barrier, completes)
            }
            Event::Accumulating { d } if self.probe.stops_at_nan => {
                d.clone_into(&mut self.accumulator)
            }
            Event::Accumulated { arithmetic, ref factors, d, row_stride }
                if self.probe.stops_at_nan && self.making.is_none() =>
            {
                self.making =
                    numbers::made_by_mma(arithmetic, factors, [&self.accumulator, d], row_stride);
            }
            _ => {}
        }
    }

    fn follows_every_instruction(&self, _: u32) -> bool {
        true
    }
}

impl<'a> Probed<'a> {
    pub fn new(program: &'a Program, options: &'a Options, warps: &[Warp]) -> Option<Box<Self>> {
        let probe = options.probe.as_deref()?;
        let actor = |warp: &Warp| {
            let mut actor = warp.actor();
            if program.device.count > 1 {
                actor.place_on(program.device.index);
            }
            actor
        };
        Some(Box::new(Probed {
            probe,
            program,
            options,
            sites: Arc::new(program.sites.clone()),
            actors: warps.iter().map(actor).collect(),
            lines: vec![SiteId::UNKNOWN; warps.len()],
            writers: Writers::new(program, probe),
            releases: Releases::new(warps.len()),
            intent: None,
            copied: 0,
            accumulator: Vec::new(),
            making: None,
            made: None,
            hits: Vec::new(),
        }))
    }

    fn track(&self, warp: usize) -> Track {
        Track::of(&self.actors[warp]).expect("a warp has a track")
    }

    /// The name of the block with this rank.
    fn owner(&self, block: usize) -> String {
        self.track(block * warps_per_block(&self.program.shape)).owner()
    }

    #[cold]
    fn before(&mut self, warp: &Issue, instruction: &Instruction, memory: &Memory) {
        let sites = &self.program.sites;
        if sites[warp.site].is_known() {
            let from = std::mem::replace(&mut self.lines[warp.actor as usize], warp.site);
            self.hits = self.probe.watches_entered(&sites[from], &sites[warp.site]);
        }
        if self.probe.is_recording() {
            self.intend(Intent::of(&instruction.op, warp, memory));
        }
        if self.probe.stops_at_nan {
            self.making = numbers::made_by_alu(&instruction.op, warp.registers, warp.mask.lanes);
        }
    }

    #[cold]
    fn after(&mut self, warp: &Issue, flow: &Result<Flow, Fault>) {
        self.record(warp, flow);
        (self.made, self.hits) = (self.making.take(), self.writers.take_hits());
    }

    #[cold]
    pub fn stop_at_hits(
        &mut self,
        warp: &Issue,
        memory: &ClusterMemory,
        definedness: Option<&Definedness>,
    ) -> Result<(), Stop> {
        let (site, actor) = (&self.program.sites[warp.site], &self.actors[warp.actor as usize]);
        if let Some(made) = self.made.take() {
            made.stop(site, actor.clone(), self.options)?;
        }
        std::mem::take(&mut self.hits).into_iter().try_for_each(|watch| {
            self.probe
                .hit(watch, actor.clone(), site, || self.snapshot(memory, definedness, warp.block))
        })
    }

    pub fn show(
        &self,
        warps: &[Warp],
        memory: &ClusterMemory,
        definedness: Option<&Definedness>,
        end: Option<Result<(), &Stop>>,
    ) {
        let moment = end.map(|end| if end.is_ok() { Moment::End } else { Moment::Failure });
        if moment == Some(Moment::Failure) {
            self.record_waiters(warps);
        }
        let culprit = match end {
            Some(Err(Stop::Finding(finding))) => {
                Track::of(&finding.at.actor).and_then(|it| it.block)
            }
            _ => None,
        };
        let first =
            warps.iter().find(|warp| Some(warp.block_id) == culprit).map_or(0, |it| it.block);
        self.probe.offer_memory(moment, || self.snapshot(memory, definedness, first));
    }
}
