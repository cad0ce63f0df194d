//! What happens before a point of a kernel: a vector clock, and what a vector clock cannot say.

use super::causality::{Causality, Node};
use super::lanes::ALL;
use super::timelines::Own;
use crate::check::{Clock, Epoch};

/// What order has passed through on its way, as a set.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Passage(u8);

impl Passage {
    pub const SHARED_FENCE: Passage = Passage(1);
    pub const GLOBAL_FENCE: Passage = Passage(2);
    pub const MAP_RELEASE: Passage = Passage(4);
    /// A signal that orders execution, but not memory.
    pub const RELAXED: Passage = Passage(8);

    pub fn with(self, other: Passage) -> Passage {
        Passage(self.0 | other.0)
    }

    pub fn has(self, other: Passage) -> bool {
        self.0 & other.0 == other.0
    }

    /// For each of its fences, the timeline that it covers and the one that records so.
    pub fn fences(self) -> impl Iterator<Item = (Own, Own)> {
        let all = [
            (Passage::SHARED_FENCE, Own::Generic, Own::SharedFenced),
            (Passage::SHARED_FENCE, Own::Copied, Own::CopiedFenced),
            (Passage::GLOBAL_FENCE, Own::Generic, Own::GlobalFenced),
            (Passage::MAP_RELEASE, Own::Generic, Own::MapReleased),
        ];
        all.into_iter().filter(move |fence| self.has(fence.0)).map(|fence| (fence.1, fence.2))
    }
}

/// An epoch of a warp, as far as some of its lanes are concerned.
#[derive(Clone, Copy)]
struct Part {
    epoch: Epoch,
    lanes: u32,
}

#[derive(Clone, Default)]
pub struct Knowledge {
    /// What precedes it in causality order (PTX 8.9.5), among the timelines of its cluster.
    pub clock: Clock,
    /// What does so for some lanes only. Those of one timeline share no lane.
    parts: Vec<Part>,
    /// What else does so as far as shared memory is concerned.
    shared: Clock,
    /// What else has surely been executed, though its effects need not be visible.
    executed: Clock,
    /// What it has acquired through words of memory, from any cluster.
    pub node: Node,
}

impl Knowledge {
    /// The lanes for which `epoch` happens before it, whatever its node may add.
    #[inline]
    pub fn lanes_before(&self, epoch: Epoch) -> u32 {
        if epoch.happens_before(&self.clock) {
            return ALL;
        }
        let covers =
            |part: &&Part| part.epoch.timeline == epoch.timeline && part.epoch.time >= epoch.time;
        self.parts.iter().filter(covers).fold(0, |lanes, part| lanes | part.lanes)
    }

    /// The same for an access to shared memory, or to another.
    #[inline]
    pub fn lanes_before_in(&self, epoch: Epoch, is_shared: bool) -> u32 {
        if is_shared && epoch.happens_before(&self.shared) { ALL } else { self.lanes_before(epoch) }
    }

    /// What passes through a fence for shared memory only. Lanes are no longer told apart.
    pub fn restricted(mut self) -> Knowledge {
        self.parts.drain(..).for_each(|part| self.shared.include(part.epoch));
        self.shared.join(&self.clock);
        self.executed.join(&std::mem::take(&mut self.clock));
        self
    }

    #[inline]
    pub fn has_executed(&self, epoch: Epoch) -> bool {
        epoch.happens_before(&self.clock) || epoch.happens_before(&self.executed)
    }

    /// Whether a relaxed signal has told it of `epoch`.
    pub fn has_passed(&self, epoch: Epoch) -> bool {
        epoch.happens_before(&self.executed)
    }

    /// The latest time of a timeline that has been executed.
    pub fn executed_time(&self, timeline: u32) -> u32 {
        self.clock.get(timeline as usize).max(self.executed.get(timeline as usize))
    }

    pub fn is_only_node(&self) -> bool {
        self.clock.is_empty() && self.executed.is_empty() && self.parts.is_empty()
    }

    #[inline]
    pub fn include(&mut self, epoch: Epoch, lanes: u32) {
        if lanes == ALL {
            return self.clock.include(epoch);
        }
        let mut lanes = lanes & !self.lanes_before(epoch);
        if lanes == 0 {
            return;
        }
        self.parts.retain_mut(|part| {
            if part.epoch == epoch {
                lanes |= std::mem::take(&mut part.lanes);
            } else if part.epoch.timeline == epoch.timeline {
                part.lanes &= !lanes;
            }
            part.lanes != 0
        });
        match lanes {
            ALL => self.clock.include(epoch),
            _ => self.parts.push(Part { epoch, lanes }),
        }
    }

    #[inline]
    pub fn join(&mut self, other: &Knowledge, causality: &mut Causality) {
        self.join_clocks(other);
        self.node = causality.join(self.node, other.node);
    }

    /// Learns only that `other` has been executed.
    pub fn join_relaxed(&mut self, other: &Knowledge, causality: &mut Causality) {
        self.join_executed(other);
        let relaxed = causality.through(other.node, Passage::RELAXED);
        self.node = causality.join(self.node, relaxed);
    }

    #[inline]
    pub fn join_clocks(&mut self, other: &Knowledge) {
        self.clock.join(&other.clock);
        self.shared.join(&other.shared);
        self.executed.join(&other.executed);
        if !(self.parts.is_empty() && other.parts.is_empty()) {
            self.join_parts(other);
        }
    }

    fn join_parts(&mut self, other: &Knowledge) {
        self.parts.retain(|part| !part.epoch.happens_before(&self.clock));
        other.parts.iter().for_each(|part| self.include(part.epoch, part.lanes));
    }

    pub fn join_executed(&mut self, other: &Knowledge) {
        self.executed.join(&other.clock);
        self.executed.join(&other.executed);
    }

    /// Lets the fences of `passage` cover all that its clocks know of a cluster's `warps`.
    pub fn fence_clocks(&mut self, passage: Passage, warps: u32) {
        for (covered, fenced) in passage.fences() {
            for warp in 0..warps {
                for clock in [&mut self.clock, &mut self.shared] {
                    let time = clock.get(covered.at(warp, 0).timeline as usize);
                    if time != 0 {
                        clock.include(fenced.at(warp, time));
                    }
                }
            }
            for Part { epoch, lanes } in self.parts.clone() {
                if let Some(warp) = covered.warp_of(epoch.timeline) {
                    self.include(fenced.at(warp, epoch.time), lanes);
                }
            }
        }
    }

    /// Keeps its memory.
    pub fn clear(&mut self) {
        self.clock.clear();
        self.parts.clear();
        self.shared.clear();
        self.executed.clear();
        self.node = Node::NONE;
    }

    pub fn bytes(&self) -> usize {
        size_of::<Knowledge>()
            + self.clock.bytes()
            + self.shared.bytes()
            + self.executed.bytes()
            + size_of_val(&self.parts[..])
    }
}
