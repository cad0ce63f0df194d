//! The checks among the lanes of one warp, which `order` takes for one actor. Mosaic never needs them.
//!
//! Each lane has a vector clock. An access is kept until the whole warp has synchronised.

mod report;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::memory::{MemoryOp, Ordering};
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{LANES, Op, Program};

pub(super) use self::report::Hazard;
use super::limits::warps_per_block;
use super::members;
use super::memory::Pointer;
use super::step::Step;

/// A warp that has touched more words than this without synchronising forgets them.
const MAX_WORDS: usize = 1 << 14;

pub(super) struct LaneChecker {
    strict: bool,
    warps: Vec<Lanes>,
    hazards: Vec<Hazard>,
    seen: FxHashSet<[SiteId; 2]>,
    /// For a barrier and a store, whether the store comes after the barrier and never before it.
    follows: FxHashMap<(usize, usize), bool>,
}

#[derive(Clone, Default)]
struct Lanes {
    /// By memory and word. Only shared memory's reads are kept.
    words: FxHashMap<(usize, i64), Word>,
    has_global_words: bool,
    /// Counts the synchronisations of some lanes only.
    time: u32,
    /// For each lane and each other, the first time that it does not know. Empty if all are 0.
    known: Vec<[u32; LANES]>,
    /// The instruction of each lane's latest store.
    last_stores: [Option<usize>; LANES],
    /// How many barriers of the whole block it has passed.
    barriers: u64,
}

#[derive(Clone, Copy, Default)]
struct Word {
    write: Touch,
    value: u32,
    /// The latest, and the one before by other lanes.
    reads: [Touch; 2],
}

#[derive(Clone, Copy, Default)]
struct Touch {
    /// Several, if they all wrote the same.
    lanes: u32,
    /// A mask of the word's bits.
    bits: u32,
    time: u32,
    site: SiteId,
    writes: bool,
    is_volatile: bool,
}

impl Lanes {
    fn synchronize(&mut self, lanes: u32, live: u32) {
        if live & !lanes == 0 {
            if !self.words.is_empty() {
                self.words.clear();
            }
            (self.has_global_words, self.time) = (false, 0);
            return self.known.clear();
        }
        self.time = self.time.saturating_add(1);
        self.known.resize(LANES, [0; LANES]);
        let joined = std::array::from_fn(|other| match lanes >> other & 1 {
            0 => members(lanes).map(|lane| self.known[lane][other]).max().unwrap_or(0),
            _ => self.time,
        });
        members(lanes).for_each(|lane| self.known[lane] = joined);
    }

    /// Returns an earlier touch that nothing orders before this one.
    fn touch(
        &mut self,
        key: (usize, i64),
        new: Touch,
        value: u32,
        keeps_reads: bool,
    ) -> Option<Touch> {
        let lane = new.lanes.trailing_zeros() as usize;
        let word = match self.words.get_mut(&key) {
            Some(word) => word,
            None if new.writes || keeps_reads => self.words.entry(key).or_default(),
            None => return None,
        };
        let is_known = |old: &Touch, other: usize| {
            other == lane || self.known.get(lane).is_some_and(|it| it[other] > old.time)
        };
        let races = |old: &Touch| {
            old.bits & new.bits != 0 && !members(old.lanes).any(|other| is_known(old, other))
        };
        if !new.writes {
            if keeps_reads {
                word.reads = [new, word.reads[usize::from(word.reads[0].lanes == new.lanes)]];
            }
            return Some(word.write).filter(races);
        }
        if word.write.bits == new.bits && (word.value ^ value) & new.bits == 0 {
            word.write.lanes |= new.lanes;
            return None;
        }
        let earlier = [word.write, word.reads[0], word.reads[1]].into_iter().find(races);
        (word.write, word.value) = (new, value);
        earlier
    }
}

impl LaneChecker {
    pub fn new(warps: usize, strict: bool) -> LaneChecker {
        let (hazards, seen, follows) = Default::default();
        LaneChecker { strict, warps: vec![Lanes::default(); warps], hazards, seen, follows }
    }

    pub fn take_hazards(&mut self) -> Vec<Hazard> {
        std::mem::take(&mut self.hazards)
    }

    fn add(&mut self, sites: [SiteId; 2], hazard: Hazard) {
        self.hazards.extend(self.seen.insert(sites).then_some(hazard));
    }
}

fn reaches(program: &Program, from: usize, to: usize) -> bool {
    let (mut is_seen, mut pending) = (vec![false; program.instructions.len()], vec![from]);
    while let Some(at) = pending.pop() {
        let Some(instruction) = program.instructions.get(at) else { continue };
        if !std::mem::replace(&mut is_seen[at], true) {
            let ends = matches!(instruction.op, Op::Branch { .. } | Op::Exit | Op::Trap { .. });
            pending.extend((instruction.guard.is_some() || !ends).then_some(at + 1));
            if let Op::Branch { target } = instruction.op {
                pending.push(target as usize);
            }
        }
    }
    is_seen[to]
}

impl Step<'_, '_> {
    /// Comes before a load or a store.
    pub(super) fn check_lanes(&mut self, pc: usize, op: &MemoryOp, active: u32) {
        let (address, transfer, source) = match op {
            MemoryOp::Load { address, transfer, .. } => (address, transfer, None),
            MemoryOp::Store { address, transfer, src } => (address, transfer, Some(src)),
            _ => return,
        };
        let Some(mut checker) = self.units.lanes.take() else { return };
        let (warp, site) = (self.actor, self.program.instructions[pc].site);
        // A volatile access by many lanes, each to a place of its own, carries data and not a signal.
        let is_volatile = transfer.ordering == Ordering::Relaxed;
        let is_data = transfer.ordering == Ordering::Weak
            || (is_volatile
                && !active.is_power_of_two()
                && !self.registers.is_uniform(address.base));
        for lane in members(active) {
            let own = &mut checker.warps[warp as usize];
            let (pointer, memory, start) = match self.pointer(address, lane) {
                Ok(pointer @ Pointer::Shared(at)) => (pointer, 2 * at.block, at.offset.into()),
                Ok(pointer @ Pointer::Global { buffer, offset })
                    if source.is_some() || own.has_global_words =>
                {
                    own.has_global_words = true;
                    (pointer, 2 * buffer + 1, offset)
                }
                _ => continue,
            };
            own.last_stores[lane] = source.map_or(own.last_stores[lane], |_| Some(pc));
            if !is_data || own.words.len() > MAX_WORDS {
                own.synchronize(u32::MAX, self.live);
                continue;
            }
            let bytes = source.map_or([0; _], |source| self.registers.bytes(source, lane));
            let (end, mut earlier) = (start + i64::from(transfer.bytes), None);
            for word in start.div_euclid(4)..(end + 3).div_euclid(4) {
                let (mut bits, mut value) = (0, 0);
                for at in (4 * word).max(start)..(4 * word + 4).min(end) {
                    bits |= 0xff << (8 * (at & 3));
                    value |= u32::from(bytes[(at - start) as usize]) << (8 * (at & 3));
                }
                let new = Touch {
                    lanes: 1 << lane,
                    bits,
                    time: own.time,
                    site,
                    writes: source.is_some(),
                    is_volatile,
                };
                earlier = earlier.or(own
                    .touch((memory, word), new, value, memory % 2 == 0)
                    .map(|old| [new, old]));
            }
            if let Some(touches) = earlier {
                checker.add(
                    touches.map(|touch| touch.site),
                    Hazard::Race { warp, pointer, touches: Box::new(touches) },
                );
            }
        }
        self.units.lanes = Some(checker);
    }

    /// Comes after an instruction that has been completed.
    pub(super) fn order_lanes(&mut self, pc: usize, op: &Op) {
        let (warp, live, present) =
            (self.actor as usize, self.live, self.mask.lanes | self.partners);
        let Some(mut checker) = self.units.lanes.take() else { return };
        let own = &mut checker.warps[warp];
        match op {
            // The manual lets only `bar.warp.sync` order memory, but the others make lanes meet as well.
            Op::Warp(op) if !checker.strict || matches!(op, WarpOp::Sync { .. }) => {
                let mut left = present;
                while left != 0 {
                    let lane = left.trailing_zeros();
                    let group = (self.word(op.members(), lane as usize) & present) | (1 << lane);
                    own.synchronize(if self.partners == 0 { group } else { present }, live);
                    left &= if self.partners == 0 { !group } else { 0 };
                }
            }
            Op::Memory(MemoryOp::Load { .. } | MemoryOp::Store { .. }) => {}
            // What these may order is not followed lane by lane, so they are taken to order all.
            Op::Memory(_)
            | Op::Barrier(_)
            | Op::Mbarrier(_)
            | Op::MmaSync(_)
            | Op::Wgmma(_)
            | Op::Tcgen05(_) => own.synchronize(u32::MAX, live),
            _ => {}
        }
        if let &Op::Barrier(BarrierOp::Named { threads, aligned, .. }) = op {
            own.barriers += u64::from(threads.is_none());
            if aligned {
                self.find_skippers(&mut checker, pc, threads.is_none());
            }
        }
        self.units.lanes = Some(checker);
    }

    /// A barrier does not wait for threads that have exited. That is how an early `return` works, but
    /// a thread that has exited from code after the barrier has gone round it.
    fn find_skippers(&self, checker: &mut LaneChecker, barrier: usize, is_for_all: bool) {
        let (program, warps) = (self.program, warps_per_block(&self.program.shape));
        let exited = !self.units.barriers.live_warps(self.block) & (u32::MAX >> (32 - warps));
        let others = members(if is_for_all { exited } else { 0 })
            .map(|warp| (self.block * warps + warp, u32::MAX));
        for (warp, lanes) in others.chain([(self.actor as usize, !self.live)]) {
            let is_own = warp == self.actor as usize;
            let theirs = &checker.warps[warp];
            let has_missed =
                is_own || theirs.barriers < checker.warps[self.actor as usize].barriers;
            let mut stores =
                members(lanes).filter_map(|lane| theirs.last_stores[lane]).filter(|_| has_missed);
            let is_later = |&store: &usize| {
                *checker.follows.entry((barrier, store)).or_insert_with(|| {
                    reaches(program, barrier, store) && !reaches(program, store, barrier)
                })
            };
            if let Some(store) = stores.find(is_later) {
                let sites = [barrier, store].map(|pc| program.instructions[pc].site);
                checker
                    .add(sites, Hazard::SkippedBarrier { warps: [self.actor, warp as u32], sites });
            }
        }
    }
}
