//! The checks among the lanes of one warp, which `races` takes for one agent. Mosaic never needs them.
//!
//! Each lane is a timeline and has a clock. An access is kept until the whole warp has synchronised.

mod report;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::memory::{MemoryOp, Ordering};
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{LANES, Op, Program};

use self::report::Hazard;
use crate::Finding;
use crate::check::{Clock, Epoch, Waiver, Waivers};
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Flow, Issue, Pointer, Warp, members, warps_per_block};
use crate::gpu::memory::Memory;

/// A warp that has touched more words than this without synchronising forgets them.
const MAX_WORDS: usize = 1 << 14;

pub struct LaneChecker<'a> {
    program: &'a Program,
    waivers: Waivers,
    /// By block, a mask of the warps that have exited.
    exited: Vec<u32>,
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
    /// Counts the synchronisations of some lanes only. Each ends an epoch of every lane.
    epochs: u32,
    /// By lane. They say nothing while `epochs` is 0.
    clocks: Vec<Clock>,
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
            (self.has_global_words, self.epochs) = (false, 0);
            return;
        }
        if self.epochs == 0 {
            self.clocks.resize(LANES, Clock::default());
            self.clocks.iter_mut().for_each(Clock::clear);
        }
        let mut released = Clock::default();
        for lane in members(lanes) {
            released.include(Epoch { timeline: lane as u32, time: self.time() });
            released.join(&self.clocks[lane]);
        }
        members(lanes).for_each(|lane| self.clocks[lane].join(&released));
        self.epochs = self.epochs.saturating_add(1);
    }

    /// That of every lane's open epoch.
    fn time(&self) -> u32 {
        self.epochs.saturating_add(1)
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
        let happens_before = |old: &Touch, other: usize| {
            let epoch = Epoch { timeline: other as u32, time: old.time };
            other == lane || (self.epochs > 0 && epoch.happens_before(&self.clocks[lane]))
        };
        let races = |old: &Touch| {
            old.bits & new.bits != 0 && !members(old.lanes).any(|other| happens_before(old, other))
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

impl Observer for LaneChecker<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Reached { warp, instruction, memory, .. } => {
                if let Op::Memory(op) = &instruction.op {
                    self.check(warp, op, memory);
                }
            }
            Event::Ended { warp, instruction, flow: Ok(Flow::Next) } => {
                self.order(warp, &instruction.op)
            }
            Event::WarpExited { block, index } => self.exited[block] |= 1 << index,
            _ => {}
        }
    }

    fn record_bytes(&self) -> usize {
        self.warps.iter().map(|it| it.words.capacity() * size_of::<((usize, i64), Word)>()).sum()
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let actor = |warp: u32| warps[warp as usize].actor();
        findings.extend(self.hazards.drain(..).map(|it| it.into_finding(self.program, actor)));
    }
}

impl<'a> LaneChecker<'a> {
    pub fn new(program: &'a Program, waivers: Waivers) -> Self {
        let blocks = program.shape.blocks_per_cluster() as usize;
        let warps = vec![Lanes::default(); blocks * warps_per_block(&program.shape)];
        let (hazards, seen, follows) = Default::default();
        LaneChecker { program, waivers, exited: vec![0; blocks], warps, hazards, seen, follows }
    }

    fn add(&mut self, sites: [SiteId; 2], hazard: Hazard) {
        self.hazards.extend(self.seen.insert(sites).then_some(hazard));
    }

    /// Comes before a load or a store.
    fn check(&mut self, issue: &Issue, op: &MemoryOp, memory: &Memory) {
        let (address, transfer, source) = match op {
            MemoryOp::Load { address, transfer, .. } => (address, transfer, None),
            MemoryOp::Store { address, transfer, src } => (address, transfer, Some(src)),
            _ => return,
        };
        let Issue { actor: warp, pc, site, .. } = *issue;
        let active = issue.mask.lanes;
        // A volatile access by many lanes, each to a place of its own, carries data and not a signal.
        let is_volatile = transfer.ordering == Ordering::Relaxed;
        let is_data = transfer.ordering == Ordering::Weak
            || (is_volatile
                && !active.is_power_of_two()
                && !issue.registers.is_uniform(address.base));
        for lane in members(active) {
            let own = &mut self.warps[warp as usize];
            let (pointer, space, start) = match memory.pointer(issue, address, lane) {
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
                own.synchronize(u32::MAX, issue.live);
                continue;
            }
            let bytes = source.map_or([0; _], |source| issue.registers.bytes(source, lane));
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
                    time: own.time(),
                    site,
                    writes: source.is_some(),
                    is_volatile,
                };
                earlier = earlier
                    .or(own.touch((space, word), new, value, space % 2 == 0).map(|old| [new, old]));
            }
            if let Some(touches) = earlier {
                self.add(
                    touches.map(|touch| touch.site),
                    Hazard::Race { warp, pointer, touches: Box::new(touches) },
                );
            }
        }
    }

    /// Comes after an instruction that has been completed.
    fn order(&mut self, issue: &Issue, op: &Op) {
        let (warp, live, present) =
            (issue.actor as usize, issue.live, issue.mask.lanes | issue.partners);
        let own = &mut self.warps[warp];
        match op {
            Op::Warp(op)
                if self.waivers.excuse(Waiver::CollectiveOrdersLanes)
                    || matches!(op, WarpOp::Sync { .. }) =>
            {
                let mut left = present;
                while left != 0 {
                    let lane = left.trailing_zeros();
                    let group = (issue.word(op.members(), lane as usize) & present) | (1 << lane);
                    own.synchronize(if issue.partners == 0 { group } else { present }, live);
                    left &= if issue.partners == 0 { !group } else { 0 };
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
                self.find_skippers(issue, threads.is_none());
            }
        }
    }

    /// A barrier does not wait for threads that have exited. That is how an early `return` works, but
    /// a thread that has exited from code after the barrier has gone round it.
    fn find_skippers(&mut self, issue: &Issue, is_for_all: bool) {
        let (program, barrier, warps) =
            (self.program, issue.pc, warps_per_block(&self.program.shape));
        let exited = self.exited[issue.block];
        let others = members(if is_for_all { exited } else { 0 })
            .map(|warp| (issue.block * warps + warp, u32::MAX));
        for (warp, lanes) in others.chain([(issue.actor as usize, !issue.live)]) {
            let is_own = warp == issue.actor as usize;
            let theirs = &self.warps[warp];
            let has_missed = is_own || theirs.barriers < self.warps[issue.actor as usize].barriers;
            let mut stores =
                members(lanes).filter_map(|lane| theirs.last_stores[lane]).filter(|_| has_missed);
            let is_later = |&store: &usize| {
                *self.follows.entry((barrier, store)).or_insert_with(|| {
                    reaches(program, barrier, store) && !reaches(program, store, barrier)
                })
            };
            if let Some(store) = stores.find(is_later) {
                let sites = [barrier, store].map(|pc| program.instructions[pc].site);
                self.add(
                    sites,
                    Hazard::SkippedBarrier { warps: [issue.actor, warp as u32], sites },
                );
            }
        }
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
