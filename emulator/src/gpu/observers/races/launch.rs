//! What the clusters of a launch share, which is global memory.
//!
//! Clusters that may synchronise take turns, and borrow all this to judge their accesses at once.
//! Those that cannot run side by side and log theirs, and nothing orders those of two of them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::causality::{Causality, Node};
use super::knowledge::Knowledge;
use super::logged::{AccessLog, Flaw, Piece, Shards};
use super::proof::{Doubt, Doubts};
use super::proof_polls::Logs;
use super::record::{Record, execution_of, side_of};
use super::timelines::Own;
use super::trust::Dealings;
use super::words::Words;
use super::{Conflict, Found, Hazard, Place, Rules, Side};
use crate::check::Epoch;
use crate::check::shadow::Shadow;
use crate::gpu::machine::{ClusterId, block_id};
use crate::gpu::memory::Overlay;
use crate::{Actor, Finding};
use tilesim_isa::gpu::Device;

pub struct LaunchRaces {
    /// The place of any one of them.
    devices: Device,
    pub(super) shadow: Shadow<Record>,
    pub(super) words: Words,
    pub(super) causality: Causality,
    pub(super) found: Found,
    pub(super) logs: Logs,
    pub doubts: Doubts,
    pub dealings: Dealings,
    logged: Shards,
    flaws: VecDeque<(Piece, Flaw)>,
    /// By cluster, timeline and buffer, the latest access to another device's memory.
    remote: FxHashMap<(u32, u32, usize), (Epoch, Side, usize)>,
    /// By device, what its warps knew when they exited.
    exits: Vec<Knowledge>,
}

impl LaunchRaces {
    pub fn new(rules: &Rules) -> LaunchRaces {
        let (shadow, words, found, logs, doubts, logged, remote) = Default::default();
        let (devices, causality) =
            (rules.program.device, Causality::new(rules.warps_per_cluster()));
        let exits = vec![Knowledge::default(); devices.count];
        LaunchRaces {
            devices,
            shadow,
            words,
            causality,
            found,
            logs,
            doubts,
            dealings: Dealings::default(),
            logged,
            flaws: VecDeque::new(),
            remote,
            exits,
        }
    }

    pub fn record_bytes(&self) -> usize {
        let remote = self.remote.capacity() * 2 * size_of::<Record>();
        self.shadow.bytes()
            + self.logged.bytes()
            + self.causality.bytes()
            + self.logs.bytes()
            + remote
    }

    /// Takes the logs of some turns, whose `writes` have been published.
    pub fn publish(&mut self, logs: &[AccessLog], writes: &[Overlay]) {
        logs.iter().for_each(|log| self.dealings.add(log.dealings));
        let accesses = logs.iter().filter(|_| self.devices.count > 1).flat_map(|log| &log.accesses);
        for &(side, buffer, ref bytes) in accesses {
            if self.devices.owner(buffer) != side.cluster as usize % self.devices.count {
                // No cluster of this launch can hear of it.
                let never = Epoch { timeline: 0, time: u32::MAX };
                self.remote.insert((side.cluster, 0, buffer), (never, side, bytes.start));
            }
        }
        self.flaws = self.logged.publish(logs, writes, self.devices.count as u32).into();
    }

    /// Makes known what is wrong with one of those turns. They come in order.
    pub fn reveal(&mut self, turn: usize) {
        while let Some(&(_, flaw)) = self.flaws.front().filter(|it| it.0.turn == turn) {
            match flaw {
                Flaw::Race(conflict) => self.found.add(conflict),
                Flaw::Twin(site) => self.doubts.add(Doubt::Twin, site, site),
            }
            self.flaws.pop_front();
        }
    }

    #[inline]
    fn is_remote(&self, cluster: u32, buffer: usize) -> bool {
        self.devices.count > 1
            && self.devices.owner(buffer) != cluster as usize % self.devices.count
    }

    #[inline]
    pub(super) fn note_remote(&mut self, record: &Record, buffer: usize, offset: usize) {
        if self.is_remote(record.by.cluster, buffer) {
            let end = execution_of(record);
            self.remote
                .insert((record.by.cluster, end.timeline, buffer), (end, side_of(record), offset));
        }
    }

    /// A device need not wait for every signal that it is sent.
    pub(super) fn excuse_signal(&mut self, cluster: u32, warp: u32, buffer: usize) {
        self.remote.remove(&(cluster, Own::Issued.at(warp, 0).timeline, buffer));
    }

    pub(super) fn note_exit(&mut self, cluster: u32, known: Node, causality: &mut Causality) {
        if self.devices.count > 1 {
            let exit = &mut self.exits[cluster as usize % self.devices.count].node;
            *exit = causality.join(*exit, known);
        }
    }

    /// Finds the accesses to a device's memory that do not happen before its exit.
    pub fn finish(&mut self) {
        let mut remote = Vec::from_iter(self.remote.drain());
        remote.sort_by_key(|access| access.0);
        for ((cluster, _, buffer), (end, at, offset)) in remote {
            if !self.causality.has_executed(&self.exits[self.devices.owner(buffer)], cluster, end) {
                let (hazard, place) = (Hazard::OutlivesOwner, Place::Global { buffer, offset });
                self.found.add(Conflict { hazard, place, at, other: None });
            }
        }
    }

    /// `rules` are those of any device.
    pub fn take_findings(&mut self, rules: &Rules) -> impl Iterator<Item = Finding> {
        let actor = |side: Side| {
            let (ClusterId { device, number }, warps) =
                (rules.cluster(side.cluster), rules.warps_per_block);
            let block = block_id(&rules.program.shape, number, side.warp / warps);
            let mut actor = Actor::Warp { block, warp: side.warp % warps };
            if rules.program.device.count > 1 {
                actor.place_on(device as usize);
            }
            actor
        };
        self.found.new.drain(..).map(move |conflict| conflict.into_finding(rules, actor))
    }
}
