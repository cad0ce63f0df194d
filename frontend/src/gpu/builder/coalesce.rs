//! Computes a value in the variable that it is assigned to, where that saves the move.
//!
//! A loop that carries an accumulator would otherwise spend most of its instructions on copying it.

use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::wgmma::WgmmaOp;
use tilesim_isa::gpu::{Instruction, Op, Reg, Role};

/// Bounds the search for branches between a value and its move.
const MAX_DISTANCE: usize = 2048;

/// Where a register is mentioned, up to the instruction in hand.
#[derive(Clone, Copy, Default)]
struct Mentions {
    first: Option<usize>,
    last: Option<usize>,
    last_write: Option<usize>,
    writes: u32,
    /// Those that are yet to come.
    left: u32,
}

/// Returns which instructions stay. Branches must still name their `labels`.
pub(super) fn rename(
    instructions: &mut [Instruction],
    labels: &[u32],
    registers: usize,
) -> Vec<bool> {
    let mut mentions = vec![Mentions::default(); registers];
    // By position, the lowest and the highest at the other end of a branch.
    let mut reach: Vec<_> = (0..=instructions.len()).map(|at| (at, at)).collect();
    for (at, instruction) in instructions.iter_mut().enumerate() {
        instruction.visit_registers(|reg, _| mentions[reg.slot()].left += 1);
        if let Op::Branch { target } = instruction.op {
            let target = labels[target as usize] as usize;
            for (end, other) in [(at, target), (target, at)] {
                reach[end] = (reach[end].0.min(other), reach[end].1.max(other));
            }
        }
    }
    let mut renamed: Vec<Option<Reg>> = vec![None; registers];
    let mut stays = vec![true; instructions.len()];
    for at in 0..instructions.len() {
        if let Instruction { op: Op::Alu { op: AluOp::Move, dst, src }, guard: None, .. } =
            instructions[at]
            && let (value, variable) = (mentions[src[0].slot()], mentions[dst.slot()])
            && let Some(origin) = value.first.filter(|&origin| at - origin <= MAX_DISTANCE)
            && (value.last_write, value.writes, value.left) == (Some(origin), 1, 3)
            && dst.is_wide() == src[0].is_wide()
            && variable.last <= Some(origin)
            && variable.last_write < Some(origin)
            && reads_before_it_writes(&instructions[origin])
            && reach[origin + 1..=at].iter().all(|&(low, high)| origin < low && high <= at)
        {
            (renamed[src[0].slot()], stays[at]) = (Some(dst), false);
        }
        instructions[at].visit_registers(|reg, role| {
            let mentions = &mut mentions[reg.slot()];
            mentions.first.get_or_insert(at);
            (mentions.last, mentions.left) = (Some(at), mentions.left - 1);
            if role == Role::Written {
                (mentions.last_write, mentions.writes) = (Some(at), mentions.writes + 1);
            }
        });
    }
    for instruction in instructions {
        instruction.visit_registers(|reg, _| *reg = renamed[reg.slot()].unwrap_or(*reg));
    }
    stays
}

/// It must also write every lane, and be no move, which may itself have been dropped.
fn reads_before_it_writes(instruction: &Instruction) -> bool {
    instruction.guard.is_none()
        && match instruction.op {
            Op::Alu { op, .. } => op != AluOp::Move,
            Op::Wgmma(WgmmaOp::Mma(_)) => true,
            _ => false,
        }
}
