//! The verdict on deferred atomics, which leave no records and order nothing.
//!
//! Atomics that are alike and reach the whole device are no race with each other. Integers commute,
//! and a float sum is in doubt once two clusters, or two lanes of one instruction, add to one word.
//! All else is left to a run that does not defer.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::semantics::Scope;
use tilesim_isa::gpu::{LANES, Op};

use super::proof::{Doubt, Doubts};
use super::proof_words::Role;
use super::{Races, Rules};
use crate::gpu::machine::members;
use crate::gpu::memory::Deferred;
use crate::has_room;
use crate::verdict::Evidence;

/// The words of a page.
const PAGE: usize = 128;
/// The process is asked for room again after so many pages.
const PAGES_AT_ONCE: usize = 1 << 15;

/// What atomics that are alike have in common.
#[derive(Clone, Copy, PartialEq)]
struct Class {
    op: AluOp,
    scope: Scope,
    returns: bool,
    /// For a float sum.
    site: Option<SiteId>,
}

/// Who has last updated a word.
#[derive(Clone, Copy, Default)]
struct Owner {
    cluster: u32,
    thread: u16,
    /// Counted from 1.
    class: u16,
}

pub struct Sums {
    classes: Vec<Class>,
    /// By instruction, its place among those.
    class_of: FxHashMap<usize, u16>,
    /// By buffer, the bytes of its words.
    sizes: FxHashMap<usize, usize>,
    /// By buffer and page.
    owners: FxHashMap<(usize, usize), Box<[Owner; PAGE]>>,
    /// The lines at which two threads have added to one word, and those at which nothing can have
    /// ordered them. Both are in the order in which that was seen.
    shared: Vec<SiteId>,
    unordered: Vec<SiteId>,
}

impl Sums {
    /// `None` unless clusters meet only in atomics that sum or commute, and whose results are unused.
    pub fn of(rules: &Rules) -> Option<Sums> {
        let (mut classes, mut class_of) = (Vec::new(), FxHashMap::default());
        for (pc, instruction) in rules.program.instructions.iter().enumerate() {
            match &instruction.op {
                Op::Memory(op) if op.may_communicate() => {
                    let &MemoryOp::Atomic { update, transfer, returns, .. } = op else {
                        return None;
                    };
                    let (role, scope) =
                        (Role::of(op, rules.used_results.contains(&pc)), transfer.semantics.scope);
                    let site = (role == Role::FloatSum).then_some(instruction.site);
                    if scope < Scope::Device || !(role.commutes() || site.is_some()) {
                        return None;
                    }
                    let class = Class { op: update, scope, returns, site };
                    let place = classes.iter().position(|&it| it == class).unwrap_or_else(|| {
                        classes.push(class);
                        classes.len() - 1
                    });
                    class_of.insert(pc, u16::try_from(place + 1).ok()?);
                }
                Op::Tma(op) if op.may_communicate() => return None,
                Op::Fence(Fence::Memory(_)) | Op::TryCancel { .. } | Op::Heap(_) => return None,
                _ => {}
            }
        }
        let (sizes, owners, shared, unordered) = Default::default();
        Some(Sums { classes, class_of, sizes, owners, shared, unordered })
    }

    /// Returns `None` if only a run that does not defer can judge the atomic.
    pub fn note(
        &mut self,
        cluster: u32,
        atomic: &Deferred,
        updates: &[(usize, u64)],
    ) -> Option<()> {
        let Deferred { by, pc, lanes, size, buffer, .. } = *atomic;
        if self.classes.len() == 1 && (self.classes[0].site.is_none() || !self.unordered.is_empty())
        {
            return Some(());
        }
        let class = *self.class_of.get(&pc)?;
        let count = self.owners.len() + LANES;
        if *self.sizes.entry(buffer).or_insert(size) != size
            || count % PAGES_AT_ONCE < LANES && !has_room((4 * count * PAGE * 8) as u64)
        {
            return None;
        }
        let (mut lanes, shift) = (members(lanes), size.ilog2());
        let (mut is_shared, mut is_unordered) = (false, false);
        let page = |update: &(usize, u64)| (update.0 >> shift) / PAGE;
        for run in updates.chunk_by(|one, other| page(one) == page(other)) {
            let vacant = || Box::new([Owner::default(); PAGE]);
            let owners = self.owners.entry((buffer, page(&run[0]))).or_insert_with(vacant);
            for (&(offset, _), lane) in run.iter().zip(&mut lanes) {
                let thread = (by.actor as usize * LANES + lane) as u16;
                let new = Owner { cluster, thread, class };
                let old = std::mem::replace(&mut owners[(offset >> shift) % PAGE], new);
                if old.class != 0 {
                    (old.class == class).then_some(())?;
                    is_unordered |= old.cluster != cluster;
                    is_shared |= old.cluster != cluster || old.thread != thread;
                }
            }
        }
        let site = self.classes[usize::from(class) - 1].site;
        if let Some(site) = site.filter(|it| is_shared && !self.unordered.contains(it)) {
            let repeats = |at: usize| updates[..at].iter().any(|it| it.0 == updates[at].0);
            self.shared.extend((!self.shared.contains(&site)).then_some(site));
            self.unordered
                .extend((is_unordered || (1..updates.len()).any(repeats)).then_some(site));
        }
        Some(())
    }

    /// Whether a barrier, of which a log knows nothing, cannot have changed the doubts or their order.
    pub fn are_judged(&self) -> bool {
        self.shared == self.unordered
    }

    pub fn doubt(&self, rules: &Rules, evidence: &mut Evidence) {
        let mut doubts = Doubts::default();
        self.unordered.iter().for_each(|&site| doubts.add(Doubt::FloatSum, site, site));
        doubts.hand_over(rules.program, evidence);
    }
}

impl Races<'_> {
    /// Does to the warp's own state what the atomic would.
    pub(super) fn defer(&mut self, &Deferred { by, pc, lanes, .. }: &Deferred, is_flag: bool) {
        self.warps[by.actor as usize].threads.note_access(lanes, true);
        let releases = matches!(&self.rules.program.instructions[pc].op,
            Op::Memory(MemoryOp::Atomic { transfer, .. }) if transfer.semantics.ordering.releases());
        self.has_released |=
            (releases && !self.rules.levels.is_empty()) || (is_flag && self.rules.has_strong_read);
        // Any order that is found through words of memory then raises a doubt, which ends the attempt.
        self.causality.lucky.get_or_insert(by.site);
    }
}
