//! Synchronisation through words of memory: release and acquire patterns (8.8), release sequences
//! (8.9.2) and the order of `fence.sc` (8.9.3).
//!
//! A release and an acquire synchronise if the narrower of their scopes has both threads. So a word
//! carries what has been released into it once for each level of scope that the program uses, and
//! within that for each block, cluster or device.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};

use super::Races;
use super::causality::{Causality, Node};
use super::knowledge::Passage;
use super::lanes::ALL;
use super::memory::Space;
use super::record::{Operation, Record, Strong};
use crate::check::Waiver;
use crate::gpu::machine::Route;

/// A word forgets the oldest beyond so many. Only those of blocks that share no scope pile up.
const MAX_HEADS: usize = 64;
/// A release or a read goes on counting for so many later operations of its warp on other words.
const MAX_RECENT: usize = 8;
/// About what an entry of the table takes.
const WORD_BYTES: usize = 128;

pub type Word = (Space, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    /// The release sequence that its value belongs to.
    Released,
    /// The `fence.sc`s that came before the accesses to its present value.
    Fenced,
    /// Those that came before the accesses to its earlier values. They precede any `fence.sc` after an
    /// access to this one. No other order among those fences counts: another run could reverse it.
    Overwritten,
    /// How far its writers had come, which orders execution only.
    Executed,
}

#[derive(Clone, Copy)]
struct Head {
    channel: Channel,
    level: Scope,
    /// The block, the cluster or the device.
    domain: u64,
    node: Node,
}

#[derive(Default)]
struct Heads {
    all: SmallVec<[Head; 2]>,
    /// The cluster, the warp and the scope of the latest write.
    writer: Option<(u32, u32, Scope)>,
}

impl Heads {
    fn get(&self, channel: Channel, (level, domain): (Scope, u64)) -> Node {
        let is_it =
            |head: &&Head| (head.channel, head.level, head.domain) == (channel, level, domain);
        self.all.iter().find(is_it).map_or(Node::NONE, |head| head.node)
    }

    fn add(
        &mut self,
        channel: Channel,
        (level, domain): (Scope, u64),
        node: Node,
        causality: &mut Causality,
    ) {
        let is_it =
            |head: &&mut Head| (head.channel, head.level, head.domain) == (channel, level, domain);
        if let Some(head) = self.all.iter_mut().find(is_it) {
            head.node = causality.join(head.node, node);
        } else if node != Node::NONE {
            let narrow = self.all.iter().position(|head| head.level < Scope::Device);
            narrow.filter(|_| self.all.len() >= MAX_HEADS).map(|at| self.all.remove(at));
            self.all.push(Head { channel, level, domain, node });
        }
    }
}

/// The words that carry anything.
#[derive(Default)]
pub struct Words(BTreeMap<Word, Heads>);

impl Words {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A weak write ends the release sequences of the words that it covers.
    fn end(&mut self, space: Space, bytes: Range<u64>) {
        self.0
            .range_mut((space, bytes.start)..(space, bytes.end))
            .for_each(|(_, heads)| heads.all.clear());
    }
}

/// The lanes of the running instruction that have made one strong access to one word.
#[derive(Clone, Copy)]
pub struct Touch {
    word: Word,
    lanes: u32,
    changes: bool,
}

/// An earlier operation of some lanes on a word. A later one of theirs on it continues its pattern.
pub struct Recent {
    word: Word,
    lanes: u32,
    level: Scope,
    is_release: bool,
    node: Node,
}

impl Races<'_> {
    #[inline]
    pub(super) fn note_words(
        &mut self,
        record: &Record,
        lanes: u32,
        space: Space,
        bytes: Range<u64>,
    ) {
        match record.by.manner.strong() {
            Some(Strong { element, .. }) if record.by.route == Route::Generic => {
                let changes = record.writes() && !record.by.is_silent;
                for word in bytes.step_by(element.into()).map(|offset| (space, offset)) {
                    match self.touches.last_mut() {
                        Some(last) if (last.word, last.changes) == (word, changes) => {
                            last.lanes |= lanes
                        }
                        _ => self.touches.push(Touch { word, lanes, changes }),
                    }
                }
            }
            None | Some(Strong { operation: Operation::Store, .. })
                if record.writes() && !self.words_of(space).is_empty() =>
            {
                self.words_of(space).end(space, bytes)
            }
            _ => {}
        }
    }

    #[inline]
    fn words_of(&mut self, space: Space) -> &mut Words {
        match (&mut self.launch, space) {
            (Some(launch), Space::Global(_)) => &mut launch.words,
            _ => &mut self.words,
        }
    }

    /// Comes after all the accesses of a strong load, a strong store or an atomic.
    pub(super) fn synchronize(&mut self, warp: u32, op: &Op) {
        let mut touches = std::mem::take(&mut self.touches);
        if let (Op::Memory(op), Some(strong)) = (op, self.current.manner.strong())
            && let Some((mut semantics, _)) = op.synchronization()
        {
            // Many words at once are data, unless a release or a fence says otherwise.
            let is_flag = touches.iter().all(|touch| touch.word == touches[0].word);
            if is_flag && let Some(scope) = self.late_fence(semantics) {
                semantics = Semantics::new(Ordering::Release, scope);
            }
            let writes = op.writes();
            for touch in &touches {
                self.pass_through(warp, touch, Instruction { semantics, strong, writes, is_flag });
            }
            if let (Some(launch), (Space::Global(buffer), _)) = (&mut self.launch, touches[0].word)
                && writes
                && (is_flag || semantics.ordering.releases())
            {
                launch.excuse_signal(self.cluster, warp, buffer);
            }
        }
        touches.clear();
        self.touches = touches;
    }

    /// The scope of a release fence that directly follows a relaxed signal, if it counts for that.
    fn late_fence(&self, semantics: Semantics) -> Option<Scope> {
        let (waivers, later) =
            (&self.rules.waivers, &self.rules.program.instructions[self.current.pc + 1..]);
        if semantics.ordering != Ordering::Relaxed || !waivers.allow(Waiver::FenceAfterSignal) {
            return None;
        }
        match later.iter().find(|it| !matches!(it.op, Op::Alu { .. }))?.op {
            Op::Fence(Fence::Memory(Semantics { ordering: Ordering::Release, scope })) => {
                waivers.excuse(Waiver::FenceAfterSignal).then_some(scope.min(semantics.scope))
            }
            _ => None,
        }
    }

    fn pass_through(&mut self, warp: u32, touch: &Touch, instruction: Instruction) {
        let (Touch { word, lanes, changes }, operation) = (*touch, instruction.strong.operation);
        if let Some(everything) = self.causality.overflow() {
            self.words_of(word.0).0.clear();
            if operation.observes() {
                self.warps[warp as usize].threads.acquire_node(
                    lanes,
                    everything,
                    &mut self.causality,
                );
            }
            return;
        }
        let known = self.words_of(word.0).0.get_mut(&word).map(std::mem::take);
        let (is_known, mut heads) = (known.is_some(), known.unwrap_or_default());
        // A release sequence goes on only between accesses that are morally strong (8.9.2).
        let scope = instruction.strong.scope;
        let is_linked = heads.writer.is_none_or(|(cluster, other, theirs)| {
            scope.min(theirs) >= self.rules.distance([(cluster, other), (self.cluster, warp)])
        });
        if operation.observes() {
            let none = Heads::default();
            self.observe(warp, touch, instruction, if is_linked { &heads } else { &none });
        }
        // Nobody can tell whether they have read before or after an update that changes nothing.
        let writes = instruction.writes && (changes || !operation.updates());
        if writes {
            heads.writer = Some((self.cluster, warp, scope));
            if !operation.updates() || !is_linked {
                heads.all.retain(|head| head.channel != Channel::Released);
            }
            self.publish(warp, touch, instruction, &mut heads);
            // The lanes of one update follow each other.
            if operation.observes() && !lanes.is_power_of_two() && self.rules.has_lanes {
                self.observe(warp, touch, instruction, &heads);
            }
        }
        if self.rules.has_sequential_fence {
            self.order_fences(warp, lanes, writes, &mut heads);
        }
        if is_known || !heads.all.is_empty() {
            self.causality.charge(if is_known { 0 } else { WORD_BYTES });
            self.words_of(word.0).0.insert(word, heads);
        }
    }

    /// The acquire patterns: an acquire, or a read that one follows, or that a fence follows.
    fn observe(&mut self, warp: u32, touch: &Touch, instruction: Instruction, heads: &Heads) {
        let (Touch { word, lanes, .. }, Semantics { ordering, scope }) =
            (*touch, instruction.semantics);
        let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
        for &level in &self.rules.levels {
            let node = heads.get(Channel::Released, self.rules.domain(level, self.cluster, warp));
            if ordering.acquires() && level <= scope {
                state.threads.acquire_node(lanes, node, causality);
                for earlier in state
                    .recent
                    .iter()
                    .filter(|it| (it.word, it.level, it.is_release) == (word, level, false))
                {
                    state.threads.acquire_node(lanes & earlier.lanes, earlier.node, causality);
                }
            } else if node != Node::NONE {
                if self.rules.has_acquire_fence {
                    state.fences.observe(Channel::Released, level, lanes, |it| {
                        it.node = causality.join(it.node, node)
                    });
                }
                if instruction.is_flag {
                    remember(
                        &mut state.recent,
                        Recent { word, lanes, level, is_release: false, node },
                    );
                }
            }
        }
        let executed = heads.get(Channel::Executed, (Scope::System, 0));
        if !state.threads.known_to_all(lanes).any(|known| known.node == executed) {
            let executed = causality.through(executed, Passage::RELAXED);
            state.threads.acquire_node(ALL, executed, causality);
        }
    }

    /// The release patterns: a release, or a write that follows one, or that follows a fence.
    fn publish(&mut self, warp: u32, touch: &Touch, instruction: Instruction, heads: &mut Heads) {
        let (Touch { word, lanes, .. }, Semantics { ordering, scope }) =
            (*touch, instruction.semantics);
        let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
        let orders_execution =
            instruction.is_flag && self.rules.has_strong_read && !causality.is_half_full();
        let is_released = ordering.releases() && !self.rules.levels.is_empty();
        let own =
            (is_released || orders_execution).then(|| state.threads.release_node(lanes, causality));
        self.has_released |= own.is_some();
        for &level in &self.rules.levels {
            let domain = self.rules.domain(level, self.cluster, warp);
            if let Some(node) = own.filter(|_| is_released && level <= scope) {
                heads.add(Channel::Released, domain, node, causality);
                if instruction.is_flag {
                    remember(
                        &mut state.recent,
                        Recent { word, lanes, level, is_release: true, node },
                    );
                }
                continue;
            }
            let fenced = state.fences.release_node(&state.threads, lanes, level, false, causality);
            heads.add(Channel::Released, domain, fenced, causality);
            let is_own = |it: &&Recent| {
                (it.word, it.level, it.is_release) == (word, level, true) && it.lanes & lanes != 0
            };
            for earlier in state.recent.iter().filter(is_own) {
                heads.add(Channel::Released, domain, earlier.node, causality);
            }
        }
        if let Some(node) = own.filter(|_| orders_execution) {
            heads.add(Channel::Executed, (Scope::System, 0), node, causality);
        }
    }

    fn order_fences(&mut self, warp: u32, lanes: u32, writes: bool, heads: &mut Heads) {
        let (state, causality) = (&mut self.warps[warp as usize], &mut self.causality);
        while writes
            && let Some(at) = heads.all.iter().position(|head| head.channel == Channel::Fenced)
        {
            let Head { level, domain, node, .. } = heads.all.remove(at);
            heads.add(Channel::Overwritten, (level, domain), node, causality);
        }
        for &level in &self.rules.levels {
            let domain = self.rules.domain(level, self.cluster, warp);
            let earlier = heads.get(Channel::Overwritten, domain);
            if earlier != Node::NONE {
                state.fences.observe(Channel::Overwritten, level, lanes, |it| {
                    it.node = causality.join(it.node, earlier)
                });
            }
            let own = state.fences.release_node(&state.threads, lanes, level, true, causality);
            heads.add(Channel::Fenced, domain, own, causality);
        }
    }
}

/// What all the words of one instruction have in common.
#[derive(Clone, Copy)]
struct Instruction {
    semantics: Semantics,
    strong: Strong,
    writes: bool,
    is_flag: bool,
}

fn remember(recent: &mut Vec<Recent>, new: Recent) {
    let key = |it: &Recent| (it.word, it.lanes, it.level, it.is_release);
    // A later release has all of an earlier one, but a later read may have seen another sequence.
    recent.retain(|old| key(old) != key(&new) || !(new.is_release || old.node == new.node));
    if recent.len() == MAX_RECENT {
        recent.remove(0);
    }
    recent.push(new);
}
