//! The life of an mbarrier: its bytes are its own from `init` to `inval` (9.7.13.15.2).

use super::phases::{Phases, Signal};
use super::proof::Doubt;
use super::timelines::Own;
use super::warp::Earlier;
use super::{Hazard, Place, Races, Side};
use crate::check::{Epoch, Waiver};
use crate::gpu::machine::{Access, Effect, Route, SharedPointer};

const BYTES: u32 = 8;

pub struct Life {
    initializer: Side,
    /// The lanes and the time of the initialisation.
    lanes: u32,
    time: u32,
    /// The `fence.mbarrier_init` after it.
    released: Option<Epoch>,
    /// The warps that are known to be ordered after it, with all their lanes.
    informed: Vec<bool>,
    overwriter: Option<Side>,
}

impl Races<'_> {
    pub(super) fn initialize_mbarrier(&mut self, access: Access, at: SharedPointer) {
        let (initializer, mut lanes) = (self.side(access, true), self.lanes_of(access, 0));
        let time = self.now(access.actor).time;
        if let Some(old) = self.mbarriers.remove(&(at.block, at.offset)) {
            let earlier = old.life.initializer;
            // All the threads of a block may run one initialisation.
            let is_twin = earlier.site == access.site && old.uses().next().is_none();
            if is_twin && (earlier.warp, old.life.time) == (access.actor, time) {
                lanes |= old.life.lanes;
            } else if !is_twin
                && old.life.overwriter.is_none()
                && !self.rules.waivers.excuse(Waiver::MbarrierLeftValid)
            {
                self.find(
                    Hazard::ReinitializedMbarrier,
                    Place::Mbarrier(at),
                    initializer,
                    Some(earlier),
                );
            }
            if is_twin && (earlier.warp, old.life.time) != (access.actor, time) {
                self.doubts.add(Doubt::Twin, access.site, access.site);
            }
            let ending = self.use_by(access, true);
            self.retire(&old, ending, at);
        }
        let informed = vec![false; self.warps.len()];
        let life = Life { initializer, lanes, time, released: None, informed, overwriter: None };
        self.mbarriers.insert((at.block, at.offset), Box::new(Phases::new(life)));
    }

    pub(super) fn invalidate_mbarrier(&mut self, access: Access, at: SharedPointer) {
        if let Some(phases) = self.use_mbarrier(access, at) {
            let ending = self.use_by(access, true);
            self.retire(&phases, ending, at);
            self.shared_bytes(access, Effect::Write, at, BYTES as usize);
        }
    }

    pub(super) fn examine_mbarrier(&mut self, access: Access, at: SharedPointer) {
        if let Some(phases) = self.use_mbarrier(access, at) {
            self.mbarriers.insert((at.block, at.offset), phases);
        }
    }

    /// A write has reached `cell`, which an mbarrier has had.
    pub(super) fn overwrite_mbarrier(&mut self, cell: SharedPointer, writer: Side) {
        let at = SharedPointer { offset: cell.offset / BYTES * BYTES, ..cell };
        let Some(mut phases) = self.mbarriers.remove(&(at.block, at.offset)) else { return };
        if phases.life.overwriter.replace(writer).is_none() {
            if !self.rules.waivers.excuse(Waiver::MbarrierLeftValid) {
                self.find(
                    Hazard::OverwrittenMbarrier,
                    Place::Mbarrier(at),
                    writer,
                    Some(phases.life.initializer),
                );
            }
            let (now, lanes) = (self.now(writer.warp), self.current.lanes);
            let ending = Signal {
                issued: now,
                lanes,
                epoch: now,
                settled: now,
                side: writer,
                arrives: false,
            };
            self.retire(&phases, ending, at);
        }
        self.mbarriers.insert((at.block, at.offset), phases);
    }

    /// Every use must be over before whatever ends an mbarrier's life.
    fn retire(&mut self, phases: &Phases, ending: Signal, at: SharedPointer) {
        let by = ending.side;
        self.question_order(&ending, phases.uses());
        let is_late = |it: &&Signal| {
            let is_commit = matches!(it.side.route, Route::TensorCore { .. });
            !(self.has_executed(by.warp, it.settled)
                || (is_commit
                    && self.has_executed(by.warp, it.issued)
                    && self.rules.waivers.excuse(Waiver::InvalUnderCommit)))
        };
        if let Some(late) = phases.uses().find(is_late) {
            self.find(Hazard::RetiredMbarrier, Place::Mbarrier(at), by, Some(late.side));
        }
    }

    /// `fence.mbarrier_init`
    pub(super) fn release_initializations(&mut self, warp: u32) {
        let (now, threads) = (self.now(warp), &self.warps[warp as usize].threads);
        for life in self.mbarriers.values_mut().map(|phases| &mut phases.life) {
            let written = Own::Generic.at(life.initializer.warp, life.time);
            let is_own = life.initializer.warp == warp && life.lanes & self.current.lanes != 0;
            if is_own
                || threads
                    .known_to_any(self.current.lanes)
                    .any(|it| it.lanes_before(written) & life.lanes != 0)
            {
                life.released.get_or_insert(now);
            }
        }
    }

    /// Checks that an mbarrier may be used, and takes it out of the table.
    pub(super) fn use_mbarrier(
        &mut self,
        access: Access,
        at: SharedPointer,
    ) -> Option<Box<Phases>> {
        let mut phases = self.mbarriers.remove(&(at.block, at.offset))?;
        let (life, warp) = (&mut phases.life, access.actor);
        if let Some(writer) = life.overwriter {
            self.find(
                Hazard::ClobberedMbarrier,
                Place::Mbarrier(at),
                self.side(access, true),
                Some(writer),
            );
        }
        if !life.informed[warp as usize] {
            let (lanes, live) = (self.lanes_of(access, 0), self.warps[warp as usize].threads.live);
            life.informed[warp as usize] = self.knows_initialization(life, warp, live);
            if !self.knows_initialization(life, warp, lanes) {
                let is_after = warp != life.initializer.warp
                    && self.has_executed(warp, Own::Issued.at(life.initializer.warp, life.time));
                let hazard = if is_after { Hazard::MbarrierFence } else { Hazard::EarlyMbarrier };
                let mut others = self.mbarriers.iter().filter(|it| it.0.0 == at.block);
                if is_after
                    && others.any(|it| it.1.life.released.is_some())
                    && self.rules.waivers.excuse(Waiver::InitAfterFence)
                {
                    return Some(phases);
                }
                let (side, initializer) = (self.side(access, true), Some(life.initializer));
                self.find(hazard, Place::Mbarrier(at), side, initializer);
            }
        }
        Some(phases)
    }

    fn knows_initialization(&mut self, life: &Life, warp: u32, lanes: u32) -> bool {
        let (threads, own) = (&self.warps[warp as usize].threads, life.initializer.warp);
        let (epoch, causality) = (Own::Generic.at(own, life.time), &mut self.causality);
        let written = Earlier { cluster: self.cluster, epoch, is_shared: true };
        let strangers = lanes & if warp == own { !life.lanes } else { u32::MAX };
        threads.groups(strangers).all(|lanes| {
            threads.lanes_before(lanes, written, life.lanes, causality) & life.lanes != 0
        }) || life.released.is_some_and(|fence| match warp == own {
            // A warp's own timeline says nothing of its lanes, unless it has come back by a barrier.
            true => threads.known_to_all(lanes).any(|it| it.has_passed(fence)),
            false => threads.has_executed(fence, causality),
        })
    }
}
