//! Finds threads that go round an aligned barrier. Mosaic never needs it.
//!
//! A barrier does not wait for threads that have exited. That is how an early `return` works, but a
//! thread that has exited from code after the barrier has gone round it.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::{LANES, Op, Program};

use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Flow, Issue, Pointer, Warp, members, warps_per_block};
use crate::{Finding, Kind, Party, Severity};

pub struct Divergence<'a> {
    program: &'a Program,
    /// By block, a mask of the warps that have exited.
    exited: Vec<u32>,
    warps: Vec<Progress>,
    /// A warp at a barrier and one whose threads have stored after it, each with its line.
    found: Vec<[(u32, SiteId); 2]>,
    seen: FxHashSet<[SiteId; 2]>,
    /// For a barrier and a store, whether the store comes after the barrier and never before it.
    follows: FxHashMap<(usize, usize), bool>,
}

#[derive(Clone, Default)]
struct Progress {
    /// The instruction of each lane's latest store to memory that others can see.
    last_stores: [Option<u32>; LANES],
    /// How many barriers of the whole block it has passed.
    barriers: u64,
}

impl Observer for Divergence<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Reached { warp, instruction, memory, .. } if warp.mask.lanes != 0 => {
                if let Op::Memory(MemoryOp::Store { address, .. }) = &instruction.op
                    && let Ok(Pointer::Shared(_) | Pointer::Global { .. }) =
                        memory.pointer(warp, address, warp.first_lane())
                {
                    let stores = &mut self.warps[warp.actor as usize].last_stores;
                    match warp.mask.lanes {
                        u32::MAX => *stores = [Some(warp.pc as u32); LANES],
                        _ => warp.lanes().for_each(|lane| stores[lane] = Some(warp.pc as u32)),
                    }
                }
            }
            Event::Ended { warp, instruction, flow: Ok(Flow::Next) } => {
                if let Op::Barrier(BarrierOp::Named { threads, aligned, .. }) = instruction.op {
                    self.warps[warp.actor as usize].barriers += u64::from(threads.is_none());
                    if aligned && (warp.live != u32::MAX || self.exited[warp.block] != 0) {
                        self.find_skippers(warp, threads.is_none());
                    }
                }
            }
            Event::WarpExited { block, index } => self.exited[block] |= 1 << index,
            _ => {}
        }
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let party = |(warp, site): (u32, SiteId), action: &str| Party {
            site: self.program.sites[site].clone(),
            actor: warps[warp as usize].actor(),
            action: action.to_owned(),
        };
        for [own, other] in self.found.drain(..) {
            let (severity, who) = match own.0 == other.0 {
                true => (Severity::Error, "lanes of the warp"),
                false => (Severity::Warning, "warps of the block"),
            };
            findings.push(Finding {
                kind: Kind::IllegalInstruction,
                severity,
                message: format!("a barrier is in divergent code: some {who} skip it"),
                at: party(own, "waits here"),
                other: Some(party(other, "has threads that get here without waiting at the barrier")),
                buffer: None,
                index: None,
                notes: vec![
                    "the barrier completes only because those threads exit, and it does not order their accesses"
                        .into(),
                ],
                seed: None,
                address: None,
                help: Some(
                    "move the barrier out of the condition, so that all threads reach it".into(),
                ),
            });
        }
    }
}

impl<'a> Divergence<'a> {
    pub fn new(program: &'a Program) -> Self {
        let blocks = program.shape.blocks_per_cluster() as usize;
        let warps = vec![Progress::default(); blocks * warps_per_block(&program.shape)];
        let (found, seen, follows) = Default::default();
        Divergence { program, exited: vec![0; blocks], warps, found, seen, follows }
    }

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
            let stores = members(lanes).filter_map(|lane| theirs.last_stores[lane]);
            let is_later = |&store: &usize| {
                *self.follows.entry((barrier, store)).or_insert_with(|| {
                    reaches(program, barrier, store) && !reaches(program, store, barrier)
                })
            };
            if let Some(store) = stores.filter(|_| has_missed).map(|pc| pc as usize).find(is_later)
            {
                let sites = [barrier, store].map(|pc| program.instructions[pc].site);
                let pair = [(issue.actor, sites[0]), (warp as u32, sites[1])];
                self.found.extend(self.seen.insert(sites).then_some(pair));
            }
        }
    }
}

fn reaches(program: &Program, from: usize, to: usize) -> bool {
    let (mut is_seen, mut pending) = (vec![false; program.instructions.len()], vec![from]);
    while let Some(at) = pending.pop() {
        let Some(instruction) = program.instructions.get(at) else { continue };
        if !std::mem::replace(&mut is_seen[at], true) {
            pending.extend(instruction.successors(at));
        }
    }
    is_seen[to]
}
