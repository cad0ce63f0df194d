//! Removes unused values, and lets values whose lives do not overlap share a slot.

use rustc_hash::FxHashMap;
use tilesim_isa::tpu::{Function, Op, Slot};

pub(super) fn optimize(mut function: Function) -> Function {
    remove_unused(&mut function);
    share_slots(&mut function);
    function
}

/// Among the unused values is the load that JAX puts before a store.
fn remove_unused(function: &mut Function) {
    let mut uses = vec![0usize; function.lanes.len()];
    function.results.iter().for_each(|slot| uses[slot.0] += 1);
    for instruction in &mut function.code {
        instruction.op.for_each_operand(|slot| uses[slot.0] += 1);
    }
    let mut kept = vec![true; function.code.len()];
    for (instruction, kept) in function.code.iter_mut().zip(&mut kept).rev() {
        if !instruction.op.changes_state()
            && instruction.op.result_mut().is_some_and(|slot| uses[slot.0] == 0)
        {
            instruction.op.for_each_operand(|slot| uses[slot.0] -= 1);
            *kept = false;
        }
    }
    let mut new_position = vec![0];
    for (at, &kept) in kept.iter().enumerate() {
        new_position.push(new_position[at] + usize::from(kept));
    }
    let mut kept = kept.into_iter();
    function.code.retain(|_| kept.next() == Some(true));
    for target in function.code.iter_mut().filter_map(|at| at.op.jump_target_mut()) {
        *target = new_position[*target];
    }
}

/// The first and the last instruction at which each slot is needed.
fn lives(function: &mut Function) -> Vec<Option<(usize, usize)>> {
    let mut lives = vec![None; function.lanes.len()];
    let mut loops = Vec::new();
    let mut mention = |slot: Slot, at| lives[slot.0].get_or_insert((at, at)).1 = at;
    for (at, instruction) in function.code.iter_mut().enumerate() {
        instruction.op.for_each_operand(|slot| mention(*slot, at));
        instruction.op.result_mut().into_iter().for_each(|slot| mention(*slot, at));
        if let Op::Jump { target } = instruction.op
            && target <= at
        {
            loops.push((target, at));
        }
    }
    function.results.iter().for_each(|&slot| mention(slot, function.code.len()));
    // What enters a loop is needed again on the next turn.
    for (head, tail) in loops {
        for (first, last) in lives.iter_mut().flatten() {
            if *first < head && (head..tail).contains(last) {
                *last = tail;
            }
        }
    }
    lives
}

fn share_slots(function: &mut Function) {
    let lives = lives(function);
    let mut dying = vec![Vec::new(); function.code.len() + 1];
    for (value, life) in lives.iter().enumerate() {
        life.iter().for_each(|&(_, last)| dying[last].push(Slot(value)));
    }
    let old_lanes = std::mem::take(&mut function.lanes);
    let mut assigned = vec![Slot(0); old_lanes.len()];
    let mut free: FxHashMap<usize, Vec<Slot>> = FxHashMap::default();
    for (at, (instruction, dying)) in function.code.iter_mut().zip(&mut dying).enumerate() {
        let overwritable = overwritable_operand(&instruction.op);
        if let Some(result) = instruction.op.result_mut() {
            if lives[result.0].is_some_and(|(first, _)| first == at) {
                let lanes = old_lanes[result.0];
                let inherited = dying.iter().position(|&value| Some(value) == overwritable);
                let inherited = inherited.map(|position| assigned[dying.swap_remove(position).0]);
                let reused = inherited.or_else(|| free.get_mut(&lanes)?.pop());
                assigned[result.0] = reused.unwrap_or_else(|| {
                    function.lanes.push(lanes);
                    Slot(function.lanes.len() - 1)
                });
            }
            *result = assigned[result.0];
        }
        instruction.op.for_each_operand(|slot| *slot = assigned[slot.0]);
        for value in dying {
            free.entry(old_lanes[value.0]).or_default().push(assigned[value.0]);
        }
    }
    function.results.iter_mut().for_each(|slot| *slot = assigned[slot.0]);
}

/// The operand that `op` could turn into its result where it lies.
fn overwritable_operand(op: &Op) -> Option<Slot> {
    let Op::Compute { function, operands, .. } = op else { return None };
    let (first, others) = operands.split_first()?;
    (function.works_in_place() && !others.contains(first)).then_some(*first)
}
