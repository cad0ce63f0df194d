//! Follows the pointers among a kernel's parameters, to learn what it does with them.

use tilesim_isa::gpu::address::PARAMETERS;
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::{FillOp, MemoryOp};
use tilesim_isa::gpu::{Op, Reg, Space};

use super::Builder;

/// A mask below this asks for a pointer's alignment, and tells nothing else about it.
const PAGE: u64 = 4096;

/// Both err towards true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PointerUse {
    /// It stores one, prints one, or holds one against a number from elsewhere. So its results may
    /// depend on where the arrays are.
    pub exposes: bool,
    /// It reaches memory through a pointer that is no parameter, such as one from a table.
    pub follows: bool,
}

impl Builder {
    /// `pointers` are the offsets of the pointers in the parameters, in order.
    pub fn pointer_use(&self, pointers: &[u32]) -> PointerUse {
        let is_derived = self.derived_from(pointers);
        let own = |reg: &Reg| is_derived[reg.slot()];
        let foreign = |reg: &Reg| !own(reg) && self.value_in(*reg).is_none();
        let mut found =
            PointerUse { exposes: false, follows: self.mapped_addresses.iter().any(foreign) };
        for instruction in &self.instructions {
            let (stored, address): (&[Reg], _) = match &instruction.op {
                Op::Memory(MemoryOp::Load { address, .. }) => (&[], Some(address)),
                Op::Memory(MemoryOp::Store { src, address, .. }) => (src, Some(address)),
                Op::Memory(MemoryOp::Atomic { operands, address, .. }) => (operands, Some(address)),
                Op::Memory(MemoryOp::WideAtomic { words, address, .. }) => {
                    (&words.new, Some(address))
                }
                Op::Fill(FillOp::Discard { address }) => (&[], Some(address)),
                Op::Print { arguments, .. } => (arguments, None),
                Op::Alu {
                    op: AluOp::Compare(..) | AluOp::Int(IntOp::Sub | IntOp::Xor, _),
                    src,
                    ..
                } if src.iter().any(foreign) => (src, None),
                Op::Tma(_) | Op::ThreadAsync(_) => {
                    let reads = instruction.uses().reads;
                    found.follows |= reads.iter().any(|reg| reg.is_wide() && foreign(reg));
                    continue;
                }
                _ => continue,
            };
            found.exposes |= stored.iter().any(own);
            found.follows |=
                address.is_some_and(|it| it.space == Space::Generic && foreign(&it.base));
        }
        found
    }

    /// For each register, whether some assignment to it is computed from one of the pointers.
    fn derived_from(&self, pointers: &[u32]) -> Vec<bool> {
        let (mut flows, mut pending) = (Vec::new(), Vec::new());
        for instruction in &self.instructions {
            match &instruction.op {
                Op::Memory(MemoryOp::Load { dst, address, .. }) => {
                    let Some(start) = self.value_in(address.base) else { continue };
                    let words = dst.iter().zip((0..).map(|at: u64| start.wrapping_add(4 * at)));
                    pending.extend(words.filter_map(|(reg, word)| {
                        let offset = u32::try_from(word.wrapping_sub(PARAMETERS) & !7).ok()?;
                        pointers.binary_search(&offset).is_ok().then_some(reg.slot())
                    }));
                }
                Op::Alu { op: AluOp::Compare(..), .. } => {}
                Op::Alu { op: AluOp::Int(IntOp::And, _), src, .. }
                    if src.iter().any(|&reg| self.value_in(reg).is_some_and(|it| it < PAGE)) => {}
                Op::Alu { dst, src, .. } => flows.extend(src.map(|it| (it.slot(), dst.slot()))),
                Op::Warp(_) => {
                    let uses = instruction.uses();
                    for from in &uses.reads {
                        flows.extend(uses.writes.iter().map(|to| (from.slot(), to.slot())));
                    }
                }
                _ => {}
            }
        }
        flows.sort_unstable();
        let mut is_derived = vec![false; self.definitions.len()];
        while let Some(slot) = pending.pop() {
            if !std::mem::replace(&mut is_derived[slot], true) {
                let later = flows[flows.partition_point(|flow| flow.0 < slot)..].iter();
                pending.extend(later.take_while(|flow| flow.0 == slot).map(|flow| flow.1));
            }
        }
        is_derived
    }
}
