//! Runs arithmetic over a warp.
//!
//! [`AluOp::eval`] says what an operation gives. A launch turns each instruction into a closure.
//! `narrow`, `wide` and `float` make those of the common operations, which are a few vector
//! instructions each, and `formulas` applies `eval` itself to the rest.

mod float;
mod formulas;
mod narrow;
#[cfg(test)]
pub mod tests;
mod vectors;
mod wide;

use fearless_simd::{Level, dispatch};
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::{Guard, Instruction, Op, Reg};

use self::vectors::Operands;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Issue, Registers, WriteMask};

type Action = Box<dyn Fn(&mut Registers, WriteMask) + Send + Sync>;

struct Step {
    action: Action,
    guard: Option<Guard>,
    chooses: bool,
}

/// The arithmetic of a program.
pub struct Alu<'a> {
    instructions: &'a [Instruction],
    steps: Vec<Option<Step>>,
}

impl<'a> Alu<'a> {
    pub fn new(instructions: &'a [Instruction]) -> Self {
        let level = Level::new();
        let step = |instruction: &Instruction| {
            let &Instruction { op: Op::Alu { op, dst, src }, guard, .. } = instruction else {
                return None;
            };
            Some(Step { action: action(level, op, dst, src), guard, chooses: op.chooses() })
        };
        Alu { instructions, steps: instructions.iter().map(step).collect() }
    }

    /// Executes the instructions from `pc` on, up to `end` or the first that is no arithmetic, in
    /// those of `lanes` that their guards leave. Returns where it has stopped.
    #[inline(never)]
    pub fn run(
        &self,
        mut pc: usize,
        end: usize,
        lanes: u32,
        warp: &mut Issue,
        observer: &mut impl Observer,
    ) -> usize {
        let steps = &self.steps[..end.min(self.steps.len())];
        while let Some(Some(step)) = steps.get(pc) {
            let lanes = warp.registers.guarded(step.guard, lanes);
            if lanes != 0 {
                if step.chooses
                    && let Op::Alu { op, src, .. } = self.instructions[pc].op
                {
                    observer.observe(&Event::Chosen { warp, pc, op, src, lanes });
                }
                (step.action)(warp.registers, WriteMask { lanes, is_whole: lanes == warp.live });
            }
            pc += 1;
        }
        pc
    }
}

fn action(level: Level, op: AluOp, dst: Reg, src: [Reg; 3]) -> Action {
    let is_wide = dst.is_wide() || src.iter().any(|reg| reg.is_wide());
    let action = dispatch!(level, simd => {
        let operands = Operands { simd, op, dst, src };
        if is_wide { wide::action(operands) } else { narrow::action(operands) }
    });
    let action = action.unwrap_or_else(|| {
        Box::new(move |registers, mask| formulas::execute(&op, dst, src, registers, mask))
    });
    match op {
        // This is how a warp's or a warpgroup's number comes from the thread's.
        AluOp::Int(IntOp::ShiftRightUnsigned, _) if !is_wide => Box::new(move |registers, mask| {
            action(registers, mask);
            registers.notice_uniform(dst);
        }),
        _ => action,
    }
}
