//! What a probe sees of one cluster. Without a probe, each instruction pays two tests for it.

mod events;
mod intent;
mod numbers;
mod writers;

use std::sync::Arc;

use tilesim_isa::gpu::{Instruction, Program};
use tilesim_isa::{SiteId, Sites};

use self::events::Releases;
use self::intent::Intent;
pub(super) use self::numbers::{first_overflow, multiply_watched};
pub(super) use self::writers::{Space, Writers};
use super::limits::warps_per_block;
use super::step::{Flow, Step};
use super::warp::Warp;
use crate::probe::{NonFinite, Probe, Track};
use crate::{Actor, Fault, Options, Stop};

pub(super) struct Probed {
    pub probe: Arc<Probe>,
    options: Options,
    pub sites: Arc<Sites>,
    /// By the warp's number in its cluster.
    actors: Vec<Actor>,
    warps_per_block: usize,
    /// The last known line that each warp has run.
    lines: Vec<SiteId>,
    pub writers: Writers,
    releases: Releases,
    /// What the running instruction does, if it belongs on the timeline.
    intent: Option<Intent>,
    /// What the running instruction has made, if the probe stops at that.
    pub non_finite: Option<NonFinite>,
}

impl Probed {
    pub fn new(program: &Program, options: &Options, warps: &[Warp]) -> Option<Box<Probed>> {
        let probe = Arc::clone(options.probe.as_ref()?);
        let actor = |warp: &Warp| {
            let mut actor = warp.actor();
            if program.device.count > 1 {
                actor.place_on(program.device.index);
            }
            actor
        };
        Some(Box::new(Probed {
            options: options.clone(),
            sites: Arc::new(program.sites.clone()),
            actors: warps.iter().map(actor).collect(),
            warps_per_block: warps_per_block(&program.shape),
            lines: vec![SiteId::UNKNOWN; warps.len()],
            writers: Writers::new(program, &probe),
            releases: Releases::new(warps.len()),
            intent: None,
            non_finite: None,
            probe,
        }))
    }

    fn track(&self, warp: usize) -> Track {
        Track::of(&self.actors[warp]).expect("a warp has a track")
    }

    /// The name of the block with this rank.
    pub fn owner(&self, block: usize) -> String {
        self.track(block * self.warps_per_block).owner()
    }
}

impl Step<'_, '_> {
    fn probed(&mut self) -> &mut Probed {
        self.memory.probed().expect("only a probed run comes here")
    }

    #[cold]
    pub(super) fn before_probed(
        &mut self,
        instruction: &Instruction,
        active: u32,
    ) -> Result<(), Stop> {
        let (sites, warp) = (&self.program.sites, self.actor as usize);
        let probe = Arc::clone(&self.probed().probe);
        if sites[instruction.site].is_known() {
            let from = std::mem::replace(&mut self.probed().lines[warp], instruction.site);
            for watch in probe.watches_entered(&sites[from], &sites[instruction.site]) {
                self.hit(&probe, watch, instruction.site)?;
            }
        }
        if probe.is_recording() {
            let intent = self.intent(&instruction.op, active.trailing_zeros() as usize);
            self.probed().intend(intent);
        }
        if probe.stops_at_nan {
            self.probed().non_finite =
                numbers::made_by_alu(&instruction.op, self.registers, active);
        }
        Ok(())
    }

    #[cold]
    pub(super) fn after_probed(
        &mut self,
        site: SiteId,
        ended: &Result<Flow, Fault>,
    ) -> Result<(), Stop> {
        let (warp, copied) = (self.actor as usize, self.units.staging.len());
        let probed = self.probed();
        probed.record(warp, site, ended, copied);
        if let Some(made) = probed.non_finite.take() {
            made.stop(&probed.sites[site], probed.actors[warp].clone(), &probed.options)?;
        }
        let (hits, probe) = (probed.writers.take_hits(), Arc::clone(&probed.probe));
        hits.into_iter().try_for_each(|watch| self.hit(&probe, watch, site))
    }

    fn hit(&mut self, probe: &Probe, watch: usize, site: SiteId) -> Result<(), Stop> {
        let warp = self.actor as usize;
        let actor = self.probed().actors[warp].clone();
        let memory = || self.memory.snapshot(&self.units.mbarriers, self.block);
        probe.hit(watch, actor, &self.program.sites[site], memory)
    }
}
