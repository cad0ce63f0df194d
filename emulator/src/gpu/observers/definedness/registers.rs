//! The undefined bits of a warp's registers, and how instructions pass them on.

use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::stack::StackOp;
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{Instruction, LANES, Op, Reg};

use super::arithmetic::propagate;
use super::{Definedness, Mark, Sink, Source};
use crate::gpu::machine::{Access, Issue, Lanes, Route, members};

/// The undefined bits of a value. Its mark is `DEFINED` exactly if there are none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Taint {
    pub bits: u64,
    pub mark: Mark,
}

impl Taint {
    pub fn new(bits: u64, mark: Mark) -> Taint {
        if bits == 0 || mark.is_defined() { Taint::default() } else { Taint { bits, mark } }
    }

    /// Of at most eight bytes, lowest first.
    pub fn of_bytes(marks: &[Mark]) -> Taint {
        let byte = |mark: &Mark| if mark.is_defined() { 0 } else { 0xff };
        let bits = marks.iter().rev().fold(0, |bits, mark| (bits << 8) | byte(mark));
        Taint::new(bits, Mark::of_any(marks.iter().copied()))
    }

    /// Of one or two registers of a lane, lowest first.
    pub fn of_words(taints: &Taints, words: &[Reg], lane: usize) -> Taint {
        words.iter().rev().map(|&reg| taints.get(reg, lane)).fold(Taint::default(), |high, low| {
            Taint::new((high.bits << 32) | low.bits, low.mark.or(high.mark))
        })
    }

    /// A byte with a defined half counts as defined: that half may be a 4-bit element.
    pub fn bytes<const N: usize>(self) -> [Mark; N] {
        std::array::from_fn(|index| {
            let byte = self.bits >> (8 * index);
            if byte & 0x0f != 0 && byte & 0xf0 != 0 { self.mark } else { Mark::DEFINED }
        })
    }
}

#[derive(Clone, Default)]
struct Slot {
    /// The lanes that have undefined bits.
    lanes: u32,
    taints: Lanes<Taint>,
}

#[derive(Clone, Default)]
pub(super) struct Taints {
    slots: Vec<Option<Box<Slot>>>,
    /// How many slots are `Some`.
    live: usize,
}

impl Taints {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    pub fn bytes(&self) -> usize {
        self.live * size_of::<Slot>()
    }

    fn slot(&self, slot: usize) -> Option<&Slot> {
        self.slots.get(slot)?.as_deref()
    }

    /// The lanes in which a register has undefined bits.
    fn lanes(&self, reg: Reg) -> u32 {
        let of = |slot| self.slot(slot).map_or(0, |slot| slot.lanes);
        of(reg.slot()) | if reg.is_wide() { of(reg.slot() + 1) } else { 0 }
    }

    pub fn has_any(&self, regs: &[Reg]) -> bool {
        !self.is_empty() && regs.iter().any(|&reg| self.lanes(reg) != 0)
    }

    pub fn get(&self, reg: Reg, lane: usize) -> Taint {
        let of = |slot| self.slot(slot).map_or_else(Taint::default, |slot| slot.taints[lane]);
        let high = if reg.is_wide() { of(reg.slot() + 1) } else { Taint::default() };
        let low = of(reg.slot());
        Taint { bits: low.bits | (high.bits << 32), mark: low.mark.or(high.mark) }
    }

    pub fn set(&mut self, reg: Reg, lane: usize, Taint { bits, mark }: Taint) {
        self.set_word(reg.slot(), lane, Taint::new(bits & u64::from(u32::MAX), mark));
        if reg.is_wide() {
            self.set_word(reg.slot() + 1, lane, Taint::new(bits >> 32, mark));
        }
    }

    fn set_word(&mut self, index: usize, lane: usize, taint: Taint) {
        if self.slot(index).is_none() {
            if taint.bits == 0 {
                return;
            }
            self.slots.resize(self.slots.len().max(index + 1), None);
            self.live += 1;
        }
        let slot = self.slots[index].get_or_insert_default();
        slot.taints[lane] = taint;
        slot.lanes = (slot.lanes & !(1 << lane)) | (u32::from(taint.bits != 0) << lane);
        if slot.lanes == 0 {
            self.slots[index] = None;
            self.live -= 1;
        }
    }

    fn define(&mut self, regs: &[Reg], lanes: u32) {
        for &reg in regs {
            members(self.lanes(reg) & lanes).for_each(|lane| self.set(reg, lane, Taint::default()));
        }
    }

    /// Defines every register of a lane that has this mark.
    pub fn define_copies(&mut self, mark: Mark, lane: usize) {
        for index in 0..self.slots.len() {
            if self.slot(index).is_some_and(|slot| slot.taints[lane].mark == mark) {
                self.set_word(index, lane, Taint::default());
            }
        }
    }

    #[inline]
    pub fn shuffle(&mut self, [dst, in_range, value]: [Reg; 3], lanes: u32, sources: &Lanes) {
        if !self.is_empty() {
            let old: Lanes<Taint> = std::array::from_fn(|lane| self.get(value, lane));
            for lane in members(lanes) {
                self.set(dst, lane, old[sources[lane] as usize]);
            }
            self.define(&[in_range], lanes);
        }
    }

    pub fn combine_apart(&mut self, dst: Reg, lane: usize, parts: &[(Reg, u32)]) {
        let values = parts.iter().flat_map(|&(reg, lanes)| members(lanes).map(move |it| (reg, it)));
        let mark = Mark::of_any(values.map(|(reg, member)| self.get(reg, member).mark));
        self.set(dst, lane, Taint::new(u32::MAX.into(), mark.computed()));
    }

    pub fn combine(&mut self, dst: Reg, value: Reg, lanes: u32, groups: &Lanes) {
        if !self.is_empty() {
            let marks: Lanes<Mark> = std::array::from_fn(|lane| self.get(value, lane).mark);
            for lane in members(lanes) {
                let mark = Mark::of_any(members(groups[lane]).map(|member| marks[member]));
                self.set(dst, lane, Taint::new(u32::MAX.into(), mark.computed()));
            }
        }
    }
}

impl Definedness<'_> {
    /// Comes before an instruction of a warp that has tainted registers. What depends on memory is
    /// followed as the data moves.
    #[cold]
    pub(super) fn follow_registers(
        &mut self,
        warp: &Issue,
        instruction: &Instruction,
        reached: u32,
    ) {
        let (by, own, active) = (warp.access(Route::Generic), warp.actor as usize, warp.mask.lanes);
        if let Some(guard) = instruction.guard
            && !matches!(instruction.op, Op::Alu { .. })
        {
            self.require_defined(by, guard.predicate, reached, Sink::Branch);
        }
        let mut address = |reg, lanes| self.require_defined(by, reg, lanes, Sink::Address);
        match &instruction.op {
            &Op::Alu { op, dst, src } => {
                let taints = &self.taints[own];
                let tainted =
                    src.iter().fold(taints.lanes(dst), |all, &reg| all | taints.lanes(reg));
                for lane in members(tainted & active) {
                    let values = src.map(|reg| warp.registers.get(reg, lane));
                    let taints = &mut self.taints[own];
                    let taint = propagate(op, values, src.map(|reg| taints.get(reg, lane)));
                    taints.set(dst, lane, taint);
                }
            }
            Op::Memory(op) => {
                // Each matrix takes its addresses from eight lanes.
                let rows = |matrices: &[Reg]| active & (u32::MAX >> (LANES - 8 * matrices.len()));
                let (at, lanes, written) = match op {
                    MemoryOp::Load { dst, address, .. } => (address, active, &dst[..]),
                    MemoryOp::LoadMatrix { dst, address, .. } => (address, rows(dst), &dst[..]),
                    MemoryOp::StoreMatrix { src, address, .. } => (address, rows(src), &[][..]),
                    MemoryOp::WideAtomic { words, address, .. } => {
                        (address, active, &words.old[..])
                    }
                    MemoryOp::Store { address, .. } | MemoryOp::Atomic { address, .. } => {
                        (address, active, &[][..])
                    }
                };
                address(at.base, lanes);
                self.taints[own].define(written, active);
            }
            Op::Tcgen05(op) => match &**op {
                Tcgen05Op::Load(transfer) => {
                    address(transfer.address, active);
                    self.taints[own].define(&transfer.registers, active);
                }
                Tcgen05Op::Store(transfer) => address(transfer.address, active),
                _ => instruction.uses().reads.into_iter().for_each(|reg| address(reg, active)),
            },
            Op::ThreadAsync(op) => match &**op {
                ThreadAsyncOp::Store { dst, mbarrier, .. } => {
                    [dst, mbarrier].into_iter().for_each(|at| address(at.base, active))
                }
                _ => instruction.uses().reads.into_iter().for_each(|reg| address(reg, active)),
            },
            Op::Stack(StackOp::Push(_)) | Op::Caveat(_) => {}
            Op::Tma(_)
            | Op::Mbarrier(_)
            | Op::TryCancel { .. }
            | Op::Fill(_)
            | Op::Stack(_)
            | Op::Heap(_) => {
                let uses = instruction.uses();
                uses.reads.into_iter().for_each(|reg| address(reg, active));
                self.taints[own].define(&uses.writes, active);
            }
            Op::Special { .. }
            | Op::Barrier(_)
            | Op::Warp(WarpOp::Ballot { .. } | WarpOp::Elect { .. }) => {
                self.taints[own].define(&instruction.uses().writes, active);
            }
            Op::Warp(_)
            | Op::MmaSync(_)
            | Op::WmmaAccess(_)
            | Op::Wgmma(_)
            | Op::Branch { .. }
            | Op::Exit
            | Op::Trap { .. }
            | Op::RequireMultiple { .. }
            | Op::SetRegisters { .. }
            | Op::Unsupported { .. }
            | Op::Print { .. }
            | Op::PrintFromMemory(_)
            | Op::FailAssertion(_)
            | Op::Fence(_) => {}
        }
    }

    /// What a shuffle reads from a lane that takes no part is undefined (9.7.9.6).
    #[cold]
    pub(super) fn follow_strays(&mut self, by: Access, dst: Reg, strays: u32, sources: &Lanes) {
        for lane in members(strays) {
            let from = Source::AbsentLane { reader: lane as u8, source: sources[lane] as u8 };
            // Unlike a copy of unwritten memory, storing it is never harmless.
            let mark = self.readings.read(Mark::UNWRITTEN, by, from).computed();
            self.taints[by.actor as usize].set(dst, lane, Taint::new(u32::MAX.into(), mark));
        }
    }

    fn require_defined(&mut self, by: Access, reg: Reg, lanes: u32, sink: Sink) {
        let taints = &self.taints[by.actor as usize];
        if let Some(lane) = members(taints.lanes(reg) & lanes).next() {
            self.escape(taints.get(reg, lane).mark, by, sink);
        }
    }
}
