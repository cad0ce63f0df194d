//! Finds the registers that must wait on the stack during a recursive call.
//!
//! Such a call is a branch back to its function's start, so it runs over the caller's own registers.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::stack::StackOp;

use super::allocate::{Interval, intervals};
use super::{Builder, Definition, Label};

pub(super) struct RecursiveCall {
    /// No register from before this is written by the call.
    entry: Label,
    push: Label,
    pop: Label,
}

impl Builder {
    fn emit_labelled(&mut self, op: StackOp) -> Label {
        let label = self.label();
        self.bind(label);
        self.emit(Op::Stack(op));
        label
    }

    /// Whatever `call` emits leaves the registers from `entry` on as they were.
    pub fn preserving_registers<T>(
        &mut self,
        entry: Label,
        call: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let push = self.emit_labelled(StackOp::Push(Box::default()));
        let result = call(self);
        let pop = self.emit_labelled(StackOp::Pop(Box::default()));
        self.recursive_calls.push(RecursiveCall { entry, push, pop });
        result
    }

    /// Comes after dead code has gone, and before any register takes another's place.
    pub(super) fn list_preserved_registers(&mut self) {
        if self.recursive_calls.is_empty() {
            return;
        }
        let position = |label: u32| self.labels[label as usize] as usize;
        let mut all = intervals(&mut self.instructions, self.definitions.len(), position);
        all.retain(|it| !matches!(self.definitions[it.reg.slot()], Definition::Constant(_)));
        for RecursiveCall { entry, push, pop } in &self.recursive_calls {
            let [entry, push, pop] = [entry, push, pop].map(|label| position(label.0));
            let [start, end] = [entry, push].map(|at| all.partition_point(|it| it.first < at));
            let later = all[start..end].iter().filter(|it| it.last > pop);
            let registers: Box<[_]> = later.map(|&Interval { reg, .. }| reg).collect();
            self.instructions[push].op = Op::Stack(StackOp::Push(registers.clone()));
            self.instructions[pop].op = Op::Stack(StackOp::Pop(registers));
        }
    }
}
