//! Where the values that one instruction gives can go, lane by lane.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::{Op, Program, Reg, Uses};

use super::lanes::ALL;

/// A search that takes longer than this is given up.
const MAX_STEPS: usize = 1 << 20;

/// A choice among values that is longer than this counts as a branch like any other.
const MAX_CHOICE: usize = 512;

/// By slot, the lanes that hold such a value, or one computed from it.
type Holders = FxHashMap<usize, u32>;

/// Follows the results that `lanes` get from the instruction at `start`, on every path.
///
/// For an operation that [chooses](AluOp::chooses), `chosen` gives the lanes in which each of its two
/// alternatives has counted. `is_used` is asked about each instruction that is no arithmetic and reads
/// such a value or is under a branch on one, with the lanes that hold it, or with `None` if it is the guard. Returns whether it
/// said so, or may have.
pub fn follow(
    program: &Program,
    start: usize,
    lanes: u32,
    chosen: impl Fn(usize) -> [u32; 2],
    mut is_used: impl FnMut(usize, Option<u32>) -> bool,
) -> bool {
    let results = program.instructions[start].uses().writes;
    let mut pending =
        vec![(start + 1, Holders::from_iter(results.iter().map(|reg| (reg.slot(), lanes))))];
    let (mut at_targets, mut steps) = (FxHashMap::<usize, Holders>::default(), 0);
    let mut choices = FxHashMap::<usize, Option<Choice>>::default();
    while let Some((mut pc, mut holders)) = pending.pop() {
        while let Some(instruction) = program.instructions.get(pc).filter(|_| !holders.is_empty()) {
            steps += 1;
            let held = |reg: &Reg| holders.get(&reg.slot()).copied().unwrap_or(0);
            let guarded = instruction.guard.map_or(0, |guard| held(&guard.predicate));
            let Uses { reads, writes } = instruction.uses();
            let read = reads.iter().fold(0, |lanes, reg| lanes | held(reg));
            let mut assigned = Holders::default();
            let choice = match instruction.op {
                Op::Branch { target } if guarded != 0 => choices
                    .entry(pc)
                    .or_insert_with(|| Choice::at(program, pc, target as usize))
                    .as_ref(),
                _ => None,
            };
            for &at in choice.iter().flat_map(|choice| &choice.arms) {
                let writes = program.instructions[at].uses().writes;
                assigned.extend(writes.iter().map(|reg| (reg.slot(), guarded)));
                steps += 1;
            }
            let result = match instruction.op {
                Op::Alu { op, src, .. } if op.chooses() => {
                    let ([a, b, c], [first, second]) = (src.each_ref().map(held), chosen(pc));
                    guarded
                        | match op {
                            AluOp::Select => a | (b & first) | (c & second),
                            _ => (a & b) | (a & first) | (b & second),
                        }
                }
                Op::Alu { .. } => read,
                Op::Branch { .. } if choice.is_some() => 0,
                // A branch that the lanes have not taken, over code that has had no effect for them,
                // only chooses among the values that this code assigns.
                Op::Branch { target } if guarded != 0 && target as usize > pc => {
                    for (at, skipped) in (pc..).zip(&program.instructions[pc..target as usize]) {
                        if !matches!(skipped.op, Op::Alu { .. } | Op::Special { .. })
                            && is_used(at, Some(guarded))
                        {
                            return true;
                        }
                        assigned
                            .extend(skipped.uses().writes.iter().map(|reg| (reg.slot(), guarded)));
                    }
                    steps += target as usize - pc;
                    0
                }
                _ if guarded != 0 && is_used(pc, None) => return true,
                _ if read == 0 => 0,
                // A shuffle, a vote or a reduction only computes, though from all lanes.
                Op::Warp(ref op) if held(&op.members()) == 0 => ALL,
                _ if is_used(pc, Some(read)) => return true,
                _ => 0,
            };
            for slot in writes.iter().map(|reg| reg.slot()) {
                let kept = instruction.guard.and(holders.remove(&slot)).unwrap_or(0);
                holders.extend((result | kept != 0).then_some((slot, result | kept)));
            }
            if let Op::Branch { target } = instruction.op {
                for target in std::iter::once(target as usize).chain(choice.map(|it| it.join)) {
                    let known = at_targets.entry(target).or_default();
                    let mut has_grown = false;
                    for (&slot, &lanes) in holders.iter().chain(&assigned) {
                        let known = known.entry(slot).or_default();
                        has_grown |= lanes & !*known != 0;
                        *known |= lanes;
                    }
                    steps += known.len();
                    pending.extend(has_grown.then(|| (target, known.clone())));
                }
            }
            if steps > MAX_STEPS {
                return true;
            }
            if instruction.guard.is_none() && matches!(instruction.op, Op::Branch { .. } | Op::Exit)
            {
                break;
            }
            pc += 1;
        }
    }
    false
}

/// A branch whose paths only compute until they meet again, as in libdevice's functions. Whichever
/// a lane takes, it only chooses among the values that they assign.
struct Choice {
    arms: FxHashSet<usize>,
    join: usize,
}

impl Choice {
    /// Every path passes the join, so it is looked for along one. Cold arms lie out of line.
    fn at(program: &Program, branch: usize, target: usize) -> Option<Choice> {
        let path = std::iter::successors(Some(target), |&pc| Some(successors(program, pc)?[0]));
        path.take(MAX_CHOICE).find_map(|join| {
            let (mut arms, mut pending) = (FxHashSet::default(), vec![target, branch + 1]);
            while let Some(pc) = pending.pop() {
                if pc == branch || arms.len() > MAX_CHOICE {
                    return None;
                }
                if pc != join && arms.insert(pc) {
                    pending.extend(successors(program, pc)?);
                }
            }
            Some(Choice { arms, join })
        })
    }
}

/// Of an instruction that has no effect outside its warp's registers.
fn successors(program: &Program, pc: usize) -> Option<[usize; 2]> {
    let instruction = program.instructions.get(pc)?;
    match instruction.op {
        Op::Branch { target } if instruction.guard.is_none() => Some([target as usize; 2]),
        Op::Branch { target } => Some([target as usize, pc + 1]),
        Op::Alu { .. } | Op::Special { .. } => Some([pc + 1; 2]),
        _ => None,
    }
}
