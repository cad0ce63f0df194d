//! Gives virtual registers slots by linear scan, so that a warp's registers stay in the cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tilesim_isa::gpu::{Instruction, Op, Reg};

use super::{Code, Definition};

/// From a register's first mention to the last instruction at which it matters.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub reg: Reg,
    pub first: usize,
    pub last: usize,
}

pub(super) fn assign_slots(mut instructions: Vec<Instruction>, definitions: &[Definition]) -> Code {
    let intervals = intervals(&mut instructions, definitions.len(), |target| target as usize);
    let mut assigned = vec![Reg::new(0, false); definitions.len()];
    let mut constants = Vec::new();
    let mut slots = 0;
    let mut new_register = |wide: bool| {
        let reg = Reg::new(slots, wide);
        slots += 1 + u32::from(wide);
        reg
    };
    // Narrow and wide registers are reused separately.
    let mut free = [Vec::new(), Vec::new()];
    let mut in_use = BinaryHeap::<Reverse<(usize, usize)>>::new();
    for Interval { reg, first, last } in intervals {
        if let Definition::Constant(value) = definitions[reg.slot()] {
            assigned[reg.slot()] = new_register(reg.is_wide());
            constants.push((assigned[reg.slot()], value));
            continue;
        }
        while let Some(&Reverse((end, ended))) = in_use.peek()
            && end < first
        {
            free[usize::from(assigned[ended].is_wide())].push(assigned[ended]);
            in_use.pop();
        }
        let reused = free[usize::from(reg.is_wide())].pop();
        assigned[reg.slot()] = reused.unwrap_or_else(|| new_register(reg.is_wide()));
        in_use.push(Reverse((last, reg.slot())));
    }
    for instruction in &mut instructions {
        instruction.visit_registers(|reg, _| *reg = assigned[reg.slot()]);
    }
    Code { instructions, constants, slots, stand_ins: Default::default() }
}

/// In the order of their starts. `position_of` says where a branch's target is.
pub(super) fn intervals(
    instructions: &mut [Instruction],
    registers: usize,
    position_of: impl Fn(u32) -> usize,
) -> Vec<Interval> {
    let mut intervals: Vec<Interval> = Vec::new();
    let (mut index_of, mut loops) = (vec![None; registers], Vec::new());
    for (position, instruction) in instructions.iter_mut().enumerate() {
        instruction.visit_registers(|reg, _| {
            let index = *index_of[reg.slot()].get_or_insert_with(|| {
                intervals.push(Interval { reg: *reg, first: position, last: position });
                intervals.len() - 1
            });
            intervals[index].last = position;
        });
        if let Op::Branch { target } = instruction.op
            && position_of(target) <= position
        {
            loops.push((position_of(target), position));
        }
    }
    // What enters a loop must last through all its iterations. `later` has the loops that start after
    // an interval does, from the last one back, with those that overlap merged.
    loops.sort_unstable();
    let mut later: Vec<(usize, usize)> = Vec::new();
    for interval in intervals.iter_mut().rev() {
        while let Some((start, mut end)) = loops.pop_if(|it| it.0 > interval.first) {
            while let Some(next) = later.pop_if(|next| next.0 <= end) {
                end = end.max(next.1);
            }
            later.push((start, end));
        }
        let entered = later.get(later.partition_point(|it| it.0 > interval.last));
        interval.last = entered.map_or(interval.last, |it| it.1.max(interval.last));
    }
    intervals
}
