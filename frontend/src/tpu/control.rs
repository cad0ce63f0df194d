//! Structured control flow as jumps, and the operations that only observe a run.
//!
//! A value that crosses a region's edge gets a *variable*: a slot that is written more than once.

use tilesim_isa::tpu::{Binary, Compute, Iteration, Op, Slot};

use super::Lowered;
use super::builder::Builder;
use super::elementwise::LESS;
use crate::mlir::{Attribute, Operation, Region, Value};

const TERMINATORS: &[&str] = &["scf.yield", "scf.condition", "tpu.yield", "func.return"];

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn control_operation(&mut self, op: &Operation) -> Lowered<bool> {
        match (op.name, &op.regions[..]) {
            ("scf.if", [then, otherwise]) => self.conditional(op, then, otherwise)?,
            ("scf.for", [body]) => self.for_loop(op, body)?,
            ("scf.while", [before, after]) => self.while_loop(op, before, after)?,
            ("tpu.region", [body]) => {
                let results = self.region(body)?;
                self.bind_all(op, &op.results, &self.slots(results)?)?;
            }
            ("tpu.iteration_bound", []) => {
                let (axis, result) = (self.axis(op, "dim", self.grid_rank)?, self.new_slot(1));
                self.emit(Op::GridSize { result, axis });
                self.bind(self.result(op)?, result)?;
            }
            ("cf.assert", []) => {
                let [condition] = self.operands(op)?;
                let message = self.attribute(op, "msg", Attribute::string)?;
                self.emit(Op::Assert { condition: condition.slot, message });
            }
            // These concern time alone, which is not modelled.
            (
                "tpu.trace_start"
                | "tpu.trace_stop"
                | "tpu.trace_value"
                | "tpu.delay"
                | "tpu.request_p_state",
                [],
            ) => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Lowers a region whose arguments are bound, and returns its terminator's operands.
    pub fn region<'r>(&mut self, region: &'r Region) -> Lowered<&'r [Value]> {
        let (outer_site, outer_allocations) = (self.site, self.allocations.len());
        let (operations, yielded) = match region.operations.split_last() {
            Some((last, rest)) if TERMINATORS.contains(&last.name) => (rest, &last.operands[..]),
            _ => (&region.operations[..], &[][..]),
        };
        operations.iter().try_for_each(|op| self.operation(op))?;
        self.site = outer_site;
        for reference in self.allocations.split_off(outer_allocations) {
            self.emit(Op::Release(reference));
        }
        Ok(yielded)
    }

    fn conditional(&mut self, op: &Operation, then: &Region, otherwise: &Region) -> Lowered {
        let [condition] = self.operands(op)?;
        let results = self.variables(&op.results)?;
        let to_otherwise = self.jump_ahead(Some(condition.slot));
        let yielded = self.region(then)?;
        self.assign(op, &results, yielded)?;
        let to_end = self.jump_ahead(None);
        self.land(to_otherwise);
        let yielded = self.region(otherwise)?;
        self.assign(op, &results, yielded)?;
        self.land(to_end);
        Ok(())
    }

    fn for_loop(&mut self, op: &Operation, body: &Region) -> Lowered {
        let [start, end, step, ref initial @ ..] = op.operands[..] else {
            return Err(self.malformed(op));
        };
        let (end, step) = (self.index(end)?, self.index(step)?);
        let variables = self.variables(&body.arguments)?;
        self.assign(op, &variables, &[&[start], initial].concat())?;
        let (counter, carried) = (variables[0], &variables[1..]);
        self.require(op, self.lanes(counter) == 1)?;
        let mark = |builder: &mut Self, iteration| {
            if op.attribute("sc.parallel_access").is_some() {
                builder.emit(Op::Parallel(iteration));
            }
        };

        mark(self, Iteration::BeforeFirst);
        let head = self.function.code.len();
        let goes_on = self.binary(Binary::CompareSigned(LESS), counter, end);
        let to_end = self.jump_ahead(Some(goes_on));
        mark(self, Iteration::Next);
        let yielded = self.region(body)?;
        self.assign(op, carried, yielded)?;
        let function = Compute::Binary(Binary::AddInt);
        self.emit(Op::Compute { result: counter, function, operands: vec![counter, step] });
        self.emit(Op::Jump { target: head });
        self.land(to_end);
        mark(self, Iteration::AfterLast);
        self.bind_all(op, &op.results, carried)
    }

    fn while_loop(&mut self, op: &Operation, before: &Region, after: &Region) -> Lowered {
        let carried = self.variables(&before.arguments)?;
        self.assign(op, &carried, &op.operands)?;

        let head = self.function.code.len();
        let [condition, ref forwarded @ ..] = *self.region(before)? else {
            return Err(self.malformed(op));
        };
        let forwarded = self.slots(forwarded)?;
        let to_end = self.jump_ahead(Some(self.index(condition)?));
        self.bind_all(op, &after.arguments, &forwarded)?;
        let yielded = self.region(after)?;
        self.assign(op, &carried, yielded)?;
        self.emit(Op::Jump { target: head });
        self.land(to_end);
        self.bind_all(op, &op.results, &forwarded)
    }

    fn slots(&self, values: &[Value]) -> Lowered<Vec<Slot>> {
        Ok(self.tiles(values)?.into_iter().map(|tile| tile.slot).collect())
    }

    pub fn bind_all(&mut self, op: &Operation, values: &[Value], slots: &[Slot]) -> Lowered {
        self.require(op, values.len() == slots.len())?;
        values.iter().zip(slots).try_for_each(|(&value, &slot)| self.bind(value, slot))
    }

    fn variables(&mut self, values: &[Value]) -> Lowered<Vec<Slot>> {
        let variable = |&value: &Value| {
            let slot = self.new_slot(self.tile_type(value)?.lanes());
            self.bind(value, slot).map(|()| slot)
        };
        values.iter().map(variable).collect()
    }

    /// Assigns all the variables at once, so that a loop may swap two of them.
    fn assign(&mut self, op: &Operation, variables: &[Slot], values: &[Value]) -> Lowered {
        self.require(op, variables.len() == values.len())?;
        let mut moves: Vec<_> = variables.iter().copied().zip(self.slots(values)?).collect();
        moves.retain(|(variable, source)| variable != source);
        for (variable, source) in &mut moves {
            self.require(op, self.lanes(*variable) == self.lanes(*source))?;
            if variables.contains(source) {
                *source = self.compute(Compute::Copy, &[*source], self.lanes(*source));
            }
        }
        for (result, source) in moves {
            self.emit(Op::Compute { result, function: Compute::Copy, operands: vec![source] });
        }
        Ok(())
    }

    /// Emits a jump, taken if `unless` is absent or false, whose target [`Self::land`] sets.
    pub fn jump_ahead(&mut self, unless: Option<Slot>) -> usize {
        self.emit(match unless {
            Some(condition) => Op::JumpUnless { condition, target: 0 },
            None => Op::Jump { target: 0 },
        });
        self.function.code.len() - 1
    }

    pub fn land(&mut self, jump: usize) {
        let here = self.function.code.len();
        if let Some(target) = self.function.code[jump].op.jump_target_mut() {
            *target = here;
        }
    }
}
