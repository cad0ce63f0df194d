//! What keeps one run from speaking for every schedule. See `docs/guides/determinism.md`.
//!
//! A run with no race proves the rest only if all that orders its accesses would do so again. This file
//! has the doubts and the conditions on single instructions. `proof_barriers` has those on barriers
//! and phases, `proof_words` those on strong accesses and twins, and `proof_polls` those on polls.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::heap::HeapOp;
use tilesim_isa::gpu::memory::{FillOp, MemoryOp};
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::{Caveat, LANES, Op, Program, Reg, Special};

use super::Races;
use super::proof_words::Role;
use super::record::Strong;
use crate::check::Epoch;
use crate::gpu::machine::Issue;
use crate::verdict::Evidence;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Doubt {
    FloatSum,
    BulkReduction,
    UsedResult,
    UnorderedWrites,
    UnorderedRead,
    /// An order that a strong read has picked up without looking at its value.
    Luck,
    SeveralValues,
    Residency,
    MbarrierTest,
    BarrierRound,
    Phase,
    Twin,
    Forgotten,
    WrittenInput,
    TryCancel,
    Timing,
    Allocation,
    Registers,
    TwoIssuers,
    LateCopy,
    CutShort,
    Heap,
    Discard,
    Caveat(Caveat),
}

/// Each has a line, and the other side's.
#[derive(Default)]
pub struct Doubts {
    new: Vec<(Doubt, [SiteId; 2])>,
    seen: FxHashSet<(Doubt, SiteId)>,
}

impl Doubts {
    /// One of a kind for each line is enough.
    #[cold]
    pub fn add(&mut self, doubt: Doubt, at: SiteId, other: SiteId) {
        if self.seen.insert((doubt, at)) {
            self.new.push((doubt, [at, other]));
        }
    }

    #[inline]
    pub fn has(&self, doubt: Doubt, at: SiteId) -> bool {
        !self.seen.is_empty() && self.seen.contains(&(doubt, at))
    }

    pub fn has_anywhere(&self, doubt: Doubt) -> bool {
        self.seen.iter().any(|it| it.0 == doubt)
    }

    pub fn hand_over(&mut self, program: &Program, evidence: &mut Evidence) {
        for (doubt, [at, other]) in self.new.drain(..) {
            let other = format!("{:#}", program.sites[other]);
            evidence.doubt(&program.sites[at], |at| sentence(doubt, at, &other));
        }
    }
}

fn sentence(doubt: Doubt, at: &str, other: &str) -> String {
    let both = if at == other { at.to_owned() } else { format!("{at} and {other}") };
    match doubt {
        Doubt::FloatSum => format!("float atomics at {both} add in any order"),
        Doubt::BulkReduction => format!("the bulk reductions at {both} apply in any order"),
        Doubt::UsedResult => format!(
            "the result of the atomic at {at} is used, and depends on which thread comes first"
        ),
        Doubt::UnorderedWrites => {
            format!("the atomics or strong stores at {both} come in any order, and do not commute")
        }
        Doubt::UnorderedRead => {
            format!("the load at {at} can come before or after the write at {other}")
        }
        Doubt::Luck => format!(
            "which release the read at {at} synchronises with depends on the schedule, and the kernel does not check the value that it reads"
        ),
        Doubt::SeveralValues => {
            format!(
                "the polling loop at {at} may end on another value, or its failed iterations have an effect"
            )
        }
        Doubt::Residency => format!(
            "the poll at {at} waits for another block, and not all blocks are resident at once"
        ),
        Doubt::MbarrierTest => format!(
            "the test of an mbarrier at {at} does more than wait, and its result depends on timing"
        ),
        Doubt::BarrierRound => {
            format!("the arrival at {at} could count towards another phase of its barrier")
        }
        Doubt::Phase => format!(
            "nothing fixes the order of the uses of an mbarrier at {both}, so its phases could differ"
        ),
        Doubt::Twin => format!(
            "several threads write the same bytes at {at}, and not all of these writes are ordered with the other accesses to those bytes"
        ),
        Doubt::Forgotten => format!(
            "the checker has dropped or merged records of earlier accesses, which the access at {at} could race with"
        ),
        Doubt::WrittenInput => format!(
            "the write at {at} goes to an input, whose earlier reads the checker has not recorded"
        ),
        Doubt::TryCancel => {
            format!("`try_cancel` at {at} hands out work to whichever block asks first")
        }
        Doubt::Timing => {
            format!(
                "the code at {at} reads a clock, a warp's place on the chip or the active lanes"
            )
        }
        Doubt::Allocation => {
            format!(
                "the tensor memory operations at {both} (`alloc`, `dealloc` or `relinquish_alloc_permit`) can run in either order"
            )
        }
        Doubt::Registers => format!(
            "the registers that `setmaxnreg` releases at {at} come too late for all requests to be met in any order"
        ),
        Doubt::LateCopy => format!("the copy at {at} may land after its block has exited"),
        Doubt::CutShort => {
            format!("the barrier at {at} ends only because the rest of its threads have exited")
        }
        Doubt::Heap => format!("`malloc` at {at} hands out memory to whichever thread asks first"),
        Doubt::Discard => format!("`discard` at {at} leaves bytes that can have any value"),
        Doubt::Caveat(Caveat::PendingCount) => {
            format!("the count of pending arrivals at {at} depends on which thread comes first")
        }
        Doubt::Caveat(Caveat::UnawaitedWrite) => {
            format!("the asynchronous write at {at} may land after its thread's later accesses")
        }
        Doubt::Caveat(Caveat::FenceOfReads) => {
            format!(
                "the fence at {at} orders only reads, but the checker assumes that it orders writes too"
            )
        }
        Doubt::TwoIssuers => {
            format!("different lanes start the tensor core's operations at {both}, in either order")
        }
    }
}

/// What the warps of one block have taken from its pools.
#[derive(Clone, Default)]
pub struct Pools {
    allocation: Option<(Epoch, SiteId)>,
    /// By warp, its count of registers, and when it first asked for more.
    registers: Vec<(u32, Option<Epoch>)>,
}

impl Races<'_> {
    /// Comes before an instruction.
    #[inline]
    pub(super) fn question(&mut self, warp: &Issue, op: &Op) {
        match op {
            Op::Special {
                which:
                    Special::Clock | Special::Drift | Special::Multiprocessor | Special::ActiveLanes,
                ..
            } => self.doubts.add(Doubt::Timing, warp.site, warp.site),
            Op::TryCancel { .. } => self.doubts.add(Doubt::TryCancel, warp.site, warp.site),
            Op::Heap(HeapOp::Allocate { .. }) => self.doubts.add(Doubt::Heap, warp.site, warp.site),
            Op::Fill(FillOp::Discard { .. }) => {
                self.doubts.add(Doubt::Discard, warp.site, warp.site)
            }
            &Op::Caveat(caveat) => self.doubts.add(Doubt::Caveat(caveat), warp.site, warp.site),
            Op::Mbarrier(_) if self.rules.busy_tests.contains(&warp.pc) => {
                self.doubts.add(Doubt::MbarrierTest, warp.site, warp.site)
            }
            Op::Memory(op) if !self.rules.has_lanes => self.question_lanes(warp, op),
            // Such a count stands for the warps that have not exited yet.
            &Op::Barrier(BarrierOp::Named { threads: Some(count), .. })
                if warp.word(count, warp.first_lane()) == 0 =>
            {
                self.doubts.add(Doubt::BarrierRound, warp.site, warp.site)
            }
            Op::Tcgen05(op) => self.question_allocation(warp, op),
            &Op::SetRegisters { count, increases } => {
                self.question_registers(warp, count, increases)
            }
            _ => {}
        }
    }

    /// Where a warp counts as one thread, the lanes of its strong writes still come in any order.
    #[inline]
    fn question_lanes(&mut self, warp: &Issue, op: &MemoryOp) {
        let Some(Strong { role, .. }) = self.current.manner.strong() else { return };
        let is_uniform = |reg: &Reg| warp.alike(*reg, warp.first_lane()) == warp.mask.lanes;
        let doubt = match (op, role) {
            _ if !op.writes() || role.commutes() => return,
            (_, Role::Used) => Doubt::UsedResult,
            (MemoryOp::Store { src, .. }, _) if src.iter().all(is_uniform) => return,
            (MemoryOp::Atomic { operands, .. }, _) if operands.iter().all(is_uniform) => return,
            (_, Role::FloatSum) => Doubt::FloatSum,
            _ => Doubt::UnorderedWrites,
        };
        let addresses = warp.lanes().map(|lane| warp.registers.get(op.address().base, lane));
        let mut addresses = SmallVec::<[u64; LANES]>::from_iter(addresses);
        addresses.sort_unstable();
        if addresses.windows(2).any(|pair| pair[0] == pair[1]) {
            self.doubts.add(doubt, warp.site, warp.site);
        }
    }

    #[inline]
    fn question_allocation(&mut self, warp: &Issue, op: &Tcgen05Op) {
        use Tcgen05Op::{Alloc, Dealloc, RelinquishAllocPermit};
        if !matches!(op, Alloc { .. } | Dealloc { .. } | RelinquishAllocPermit { .. }) {
            return;
        }
        if let Some((epoch, site)) = self.pools[warp.block].allocation
            && !self.has_executed(warp.actor, epoch)
        {
            self.doubts.add(Doubt::Allocation, warp.site, site);
        }
        if !matches!(op, RelinquishAllocPermit { .. }) {
            self.pools[warp.block].allocation = Some((self.now(warp.actor), warp.site));
        }
    }

    /// If nobody gives registers up only after some request has been met, any order meets them all.
    fn question_registers(&mut self, warp: &Issue, count: u32, increases: bool) {
        let (now, mut registers) =
            (self.now(warp.actor), std::mem::take(&mut self.pools[warp.block].registers));
        registers.resize(self.rules.warps_per_block as usize, (0, None));
        let mut requests = registers.iter().filter_map(|it| it.1);
        if !increases
            && registers[warp.index].0 != count
            && requests.any(|it| self.has_executed(warp.actor, it))
        {
            self.doubts.add(Doubt::Registers, warp.site, warp.site);
        }
        registers[warp.index] = (count, registers[warp.index].1.or(increases.then_some(now)));
        self.pools[warp.block].registers = registers;
    }
}
