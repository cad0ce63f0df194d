//! Fences. A memory fence orders nothing by itself: it makes a release of a later strong write or
//! relaxed arrival of its thread, and an acquire of an earlier strong read or relaxed wait (8.8).

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};

use super::Races;
use super::causality::{Causality, Node};
use super::knowledge::{Knowledge, Passage};
use super::lanes::ByLanes;
use super::proof::Doubt;
use super::warp::{Past, Threads};
use super::words::Channel;
use crate::check::Epoch;
use crate::gpu::machine::Pointer;

/// By block and by a tensor map's place: each warp's latest acquire of it, and what that knew.
pub type MapAcquires = FxHashMap<(usize, (usize, u64)), Vec<(Epoch, Knowledge)>>;

/// The latest release fence of its kind that some lanes have executed.
struct Fenced {
    lanes: u32,
    scope: Scope,
    is_sequential: bool,
    is_restricted: bool,
    past: Past,
}

/// Of one warp.
#[derive(Default)]
pub struct Fences {
    releases: Vec<Fenced>,
    /// What lanes have read, and would acquire with a fence of at least this scope. That of
    /// [`Channel::Overwritten`] takes a `fence.sc`.
    observed: Vec<(Channel, Scope, ByLanes<Knowledge>)>,
}

impl Fences {
    /// How many clocks it has.
    pub fn size(&self) -> usize {
        self.releases.len() + self.observed.iter().map(|it| it.2.len()).sum::<usize>()
    }

    pub fn observe(
        &mut self,
        channel: Channel,
        level: Scope,
        lanes: u32,
        learn: impl FnMut(&mut Knowledge),
    ) {
        let known = self.observed.iter().position(|it| (it.0, it.1) == (channel, level));
        let at = known.unwrap_or_else(|| {
            self.observed.push((channel, level, ByLanes::default()));
            self.observed.len() - 1
        });
        self.observed[at].2.split(lanes).for_each(learn);
    }

    /// What the fences of `lanes` whose scope is at least `level` release through a barrier.
    pub fn release(
        &self,
        warp: u32,
        lanes: u32,
        level: Scope,
        into: &mut Knowledge,
        causality: &mut Causality,
    ) {
        for fence in self.releases.iter().filter(|it| it.lanes & lanes != 0 && it.scope >= level) {
            fence.past.release(warp, fence.lanes & lanes, into, causality);
        }
    }

    /// The same through a word, of all such fences or only of `fence.sc`.
    #[inline]
    pub fn release_node(
        &mut self,
        warp: &Threads,
        lanes: u32,
        level: Scope,
        is_sequential: bool,
        causality: &mut Causality,
    ) -> Node {
        let fences =
            self.releases.iter_mut().filter(|it| it.lanes & lanes != 0 && it.scope >= level);
        fences.filter(|it| it.is_sequential || !is_sequential).fold(Node::NONE, |all, fence| {
            let node = fence.past.release_node(warp, fence.lanes & lanes, causality);
            causality.join(all, node)
        })
    }
}

impl Races<'_> {
    pub(super) fn fence(&mut self, warp: u32, fence: Fence) {
        self.has_released = true;
        let passage = match fence {
            Fence::Memory(semantics) => return self.memory_fence(warp, semantics, false),
            Fence::SharedMemory(semantics) => return self.memory_fence(warp, semantics, true),
            Fence::MbarrierInit => return self.release_initializations(warp),
            Fence::BeforeThreadSync => return self.hand_over(warp),
            Fence::AfterThreadSync => return self.take_over(warp),
            Fence::TensorMapAcquire(_) => return,
            Fence::TensorMapRelease => Passage::MAP_RELEASE,
            Fence::AsyncProxy { shared: true, global: false } => Passage::SHARED_FENCE,
            Fence::AsyncProxy { shared: false, .. } => Passage::GLOBAL_FENCE,
            Fence::AsyncProxy { .. } => Passage::SHARED_FENCE.with(Passage::GLOBAL_FENCE),
        };
        let warps = self.warps.len() as u32;
        self.warps[warp as usize].threads.fence(
            self.current.lanes,
            passage,
            warps,
            &mut self.causality,
        );
    }

    fn memory_fence(
        &mut self,
        warp: u32,
        Semantics { ordering, scope }: Semantics,
        is_restricted: bool,
    ) {
        let (state, causality, lanes) =
            (&mut self.warps[warp as usize], &mut self.causality, self.current.lanes);
        let (Fences { releases, observed }, threads) = (&mut state.fences, &mut state.threads);
        let is_sequential = ordering == Ordering::Sequential;
        for (channel, level, seen) in observed.iter_mut().filter(|_| ordering.acquires()) {
            if *level > scope || !(is_sequential || *channel == Channel::Released) {
                continue;
            }
            if is_restricted {
                for (lanes, seen) in seen.among(lanes) {
                    threads.acquire(lanes, &seen.clone().restricted(), causality);
                }
            } else {
                seen.among(lanes).for_each(|(lanes, seen)| threads.acquire(lanes, seen, causality));
                seen.remove(lanes);
            }
        }
        if ordering.releases() {
            releases.retain_mut(|old| {
                let is_replaced = old.scope <= scope
                    && (is_sequential || !old.is_sequential)
                    && (old.is_restricted || !is_restricted);
                old.lanes &= if is_replaced { !lanes } else { u32::MAX };
                old.lanes != 0
            });
            for lanes in threads.groups(lanes) {
                let past = threads.past(lanes, causality);
                if is_restricted && past.is_of_several_lanes() {
                    let site = self.rules.program.instructions[self.current.pc].site;
                    self.doubts.add(Doubt::Forgotten, site, site);
                }
                let past = if is_restricted { past.restricted(warp) } else { past };
                releases.push(Fenced { lanes, scope, is_sequential, is_restricted, past });
            }
        }
    }

    /// Keeps what the warp knows, for the copies of its block that use this tensor map.
    pub(super) fn acquire_map(&mut self, warp: u32, at: Pointer) {
        let Pointer::Global { buffer, offset } = at else { return };
        let (now, key) = (self.now(warp), (self.rules.block_of(warp), (buffer, offset as u64)));
        let acquires = self.map_acquires.entry(key).or_default();
        if acquires.iter().all(|earlier| earlier.0 != now) {
            let mut known = Knowledge::default();
            self.warps[warp as usize].threads.release(
                self.current.lanes,
                &mut known,
                &mut self.causality,
            );
            acquires.retain(|earlier| earlier.0.timeline != now.timeline);
            acquires.push((now, known));
        }
        self.has_released = true;
    }
}
