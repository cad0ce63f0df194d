//! The operations that the compiler keeps. It judges neither unused values nor untaken branches.

use super::indices::{Indices, Known, yielded};
use crate::mlir::{Module, Operation, Region};

pub(super) struct Live<'a, 't> {
    pub op: &'a Operation<'t>,
    /// The straight-line code that it is part of. A `run_scoped` does not start a new one.
    pub block: usize,
    /// How many regions are around it.
    pub depth: usize,
}

/// In the order of the text, so an operation comes before those of its regions.
pub(super) fn operations<'a, 't>(
    module: &Module,
    body: &'a Region<'t>,
    indices: &Indices,
) -> Vec<Live<'a, 't>> {
    let used = vec![false; module.value_count()];
    let mut walk = Walk { indices, used, live: Vec::new(), blocks: 0 };
    walk.backwards(body, 0, 0);
    walk.live.reverse();
    walk.live
}

struct Walk<'i, 'a, 't> {
    indices: &'i Indices,
    used: Vec<bool>,
    live: Vec<Live<'a, 't>>,
    blocks: usize,
}

impl<'a, 't> Walk<'_, 'a, 't> {
    fn backwards(&mut self, region: &'a Region<'t>, block: usize, depth: usize) {
        for op in region.operations.iter().rev() {
            let is_used = op.results.iter().any(|result| self.used[result.index()]);
            let is_pure = !op.results.is_empty() && op.regions.is_empty();
            if is_pure && !is_used || matches!(op.name, "scf.yield" | "tpu.yield") {
                continue;
            }
            for (number, inner) in op.regions.iter().enumerate().rev() {
                if !self.is_reached(op, number) {
                    continue;
                }
                for (at, value) in yielded(inner).iter().enumerate() {
                    let is_carried = !inner.arguments.is_empty();
                    let leaves = op.results.get(at).is_some_and(|result| self.used[result.index()]);
                    self.used[value.index()] |= is_carried || leaves;
                }
                self.blocks += 1;
                let inner_block = if op.name == "tpu.region" { block } else { self.blocks };
                self.backwards(inner, inner_block, depth + 1);
            }
            op.operands.iter().for_each(|operand| self.used[operand.index()] = true);
            self.live.push(Live { op, block, depth });
        }
    }

    fn is_reached(&self, op: &Operation, region: usize) -> bool {
        match (op.name, op.operands.first()) {
            ("scf.if", Some(&condition)) => match self.indices.of(condition) {
                Known::Unsure => !self.indices.folds(condition),
                known => known.constant().is_none_or(|holds| (holds != 0) == (region == 0)),
            },
            ("scf.for", _) => self.indices.trips(op) != Some(0),
            _ => true,
        }
    }
}
