//! Finds the `wgmma`s whose result only the next one reads, so that it need not pass through registers.

use tilesim_isa::gpu::wgmma::{Wgmma, WgmmaOp};
use tilesim_isa::gpu::{Instruction, Op};

/// For a program whose `registers` have no slots yet.
pub(super) fn link(instructions: &mut [Instruction], registers: usize) {
    let (mut mentions, mut is_target) = (vec![0; registers], vec![false; instructions.len() + 1]);
    for instruction in instructions.iter_mut() {
        instruction.visit_registers(|reg, _| mentions[reg.slot()] += 1);
        if let Op::Branch { target } = instruction.op {
            is_target[target as usize] = true;
        }
    }
    let mut previous: Option<&mut Wgmma> = None;
    for (instruction, is_target) in instructions.iter_mut().zip(is_target) {
        previous = previous.filter(|_| !is_target);
        previous = match &mut instruction.op {
            // Any other instruction might let another warp have the tensor core.
            Op::Alu { .. } => previous,
            Op::Wgmma(WgmmaOp::Mma(mma)) if instruction.guard.is_none() => {
                if let Some(before) = previous
                    && (&before.d, before.arithmetic.d) == (&mma.c, mma.arithmetic.d)
                    && before.d.iter().all(|reg| mentions[reg.slot()] == 2)
                {
                    (before.chain.to_next, mma.chain.from_previous) = (true, true);
                }
                Some(mma)
            }
            _ => None,
        };
    }
}
