//! Removes what nothing uses. JAX emits dead loads, which a chip never performs.

use tilesim_isa::gpu::{Instruction, Op, Role};

/// `labels` are positions in `instructions`, and move with them.
pub(super) fn retain(instructions: &mut Vec<Instruction>, labels: &mut [u32], live: Vec<bool>) {
    let mut new_positions = vec![0];
    for &is_live in &live {
        new_positions.push(new_positions[new_positions.len() - 1] + u32::from(is_live));
    }
    for label in labels {
        *label = new_positions[*label as usize];
    }
    let mut live = live.into_iter();
    instructions.retain(|_| live.next() == Some(true));
}

pub(super) fn find_live(
    instructions: &mut [Instruction],
    registers: usize,
    keeps_exchanges: bool,
) -> Vec<bool> {
    let mut writers = vec![Vec::new(); registers];
    let mut pending = Vec::new();
    for (position, instruction) in instructions.iter_mut().enumerate() {
        if !instruction.op.is_removable()
            || (keeps_exchanges && matches!(instruction.op, Op::Warp(_)))
        {
            pending.push(position);
            continue;
        }
        instruction.visit_registers(|reg, role| {
            if role == Role::Written {
                writers[reg.slot()].push(position);
            }
        });
    }
    let mut live = vec![false; instructions.len()];
    while let Some(position) = pending.pop() {
        if !std::mem::replace(&mut live[position], true) {
            instructions[position].visit_registers(|reg, role| {
                if role == Role::Read {
                    pending.append(&mut writers[reg.slot()]);
                }
            });
        }
    }
    live
}
