//! Whether a thread that has looked at a word or an mbarrier only comes back to look again.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::{Instruction, Op, Program, Reg};

/// The most instructions in a poll's loop.
const MAX_LOOP: usize = 64;
/// A register that is not overwritten within so many instructions counts as used.
const MAX_LOOKS: usize = 1 << 12;

/// Whether the value that a register has before the instruction at `start` may be read.
pub fn is_live(program: &Program, start: usize, reg: Reg) -> bool {
    let (mut seen, mut pending) = (FxHashSet::default(), vec![start]);
    while let Some(pc) = pending.pop() {
        let Some(instruction) = program.instructions.get(pc).filter(|_| seen.insert(pc)) else {
            continue;
        };
        let (uses, is_it) = (instruction.uses(), |other: &Reg| other.slot() == reg.slot());
        if uses.reads.iter().any(is_it) || seen.len() > MAX_LOOKS {
            return true;
        }
        if instruction.guard.is_some() || !uses.writes.iter().any(is_it) {
            pending.extend(instruction.successors(pc));
        }
    }
    false
}

/// Repeating one of these changes nothing but registers.
fn is_idle(op: &Op) -> bool {
    matches!(op, Op::Alu { .. } | Op::Branch { .. } | Op::Fence(Fence::Memory(_)))
}

/// An instruction that may be repeated with nothing but arithmetic in between.
pub struct Loop {
    /// The start of its basic block, or of the arithmetic in that which leads up to it.
    head: usize,
    pc: usize,
    /// For each register that the loop assigns, whether its value at the head may be read.
    live: FxHashMap<usize, bool>,
}

impl Loop {
    /// `targets` are those of all the program's branches.
    pub fn at(program: &Program, pc: usize, targets: &FxHashSet<usize>) -> Option<Loop> {
        let is_head = |&at: &usize| {
            targets.contains(&at) || !matches!(program.instructions[at - 1].op, Op::Alu { .. })
        };
        let head =
            (1..=pc).rev().take(MAX_LOOP).find(is_head).unwrap_or(pc.saturating_sub(MAX_LOOP));
        let (mut seen, mut pending, mut returns) = (Vec::new(), vec![pc + 1], false);
        while let Some(at) = pending.pop().filter(|_| seen.len() < 4 * MAX_LOOP) {
            returns |= at == head;
            let is_new =
                |next: &&Instruction| at != head && is_idle(&next.op) && !seen.contains(&at);
            if let Some(next) = program.instructions.get(at).filter(is_new) {
                seen.push(at);
                let mut next = Vec::from_iter(next.successors(at));
                // Backward jumps first.
                next.sort_unstable_by(|one, other| other.cmp(one));
                pending.extend(next);
            }
        }
        let results = |at: usize| program.instructions[at].uses().writes;
        // What leads up to it has run already when a try is looked at, so it must leave no trace.
        if !returns || (head..pc).flat_map(results).any(|reg| is_live(program, head, reg)) {
            return None;
        }
        let assigned = seen.into_iter().chain([pc]).flat_map(results);
        let live = assigned.map(|reg| (reg.slot(), is_live(program, head, reg))).collect();
        Some(Loop { head, pc, live })
    }

    /// Whether a thread that gets `results` surely tries again, with all that it will read unchanged.
    /// `before` gives what a register held before the try, if that is known.
    pub fn repeats(
        &self,
        program: &Program,
        results: impl IntoIterator<Item = (Reg, u64)>,
        before: impl Fn(Reg) -> Option<u64>,
    ) -> bool {
        let mut assigned: SmallVec<[(Reg, Option<u64>); 16]> =
            results.into_iter().map(|it| (it.0, Some(it.1))).collect();
        let (mut pc, mut has_branched) = (self.pc + 1, false);
        for _ in 0..MAX_LOOP {
            let value = |reg: Reg| {
                assigned.iter().rfind(|it| it.0 == reg).map_or_else(|| before(reg), |it| it.1)
            };
            let Some(Instruction { op, guard, .. }) = program.instructions.get(pc) else { break };
            let runs =
                guard.map_or(Some(true), |it| Some((value(it.predicate)? != 0) != it.negated));
            if pc == self.head {
                let is_unchanged = |reg: Reg| value(reg).is_some() && value(reg) == before(reg);
                let is_dead = |reg: Reg| self.live.get(&reg.slot()) == Some(&false);
                return assigned.iter().all(|it| is_dead(it.0) || is_unchanged(it.0));
            }
            pc += 1;
            has_branched |= matches!(op, Op::Branch { .. });
            match (op, runs) {
                (_, None) => break,
                (op, _) if !is_idle(op) => break,
                // A fence that only failed tries reach orders nothing if the first try passes.
                (Op::Fence(_), _) if has_branched || guard.is_some() => break,
                (&Op::Branch { target }, Some(true)) => pc = target as usize,
                (&Op::Alu { op, dst, src }, Some(true)) => {
                    let [a, b, c] = src.map(value);
                    let width = if dst.is_wide() { u64::MAX } else { u32::MAX.into() };
                    assigned.push((dst, (|| Some(op.eval(a?, b?, c?) & width))()));
                }
                _ => {}
            }
        }
        false
    }
}
