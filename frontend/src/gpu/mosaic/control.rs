//! Structured control flow, as branches. Code keeps its order, so that the executor reconverges a
//! warp by always running its earliest instruction.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::alu::{Comparison, IntOp};
use tilesim_isa::number::sign_extend;

use super::{
    Lowered, Lowering, Scalar, Variable, attribute, exactly, flag, invalid, operands, unknown,
};
use crate::mlir::{Attribute, Operation, Region};

impl<'m, 't> Lowering<'m, 't> {
    pub(super) fn control(&mut self, op: &'m Operation<'t>) -> Lowered<Vec<Scalar>> {
        match op.name {
            "scf.if" => {
                let [then, otherwise] = exactly(&op.regions, "regions")?;
                let condition = self.scalar(operands::<1>(op)?[0])?;
                self.first_that_holds(op, &[(condition, then)], otherwise)
            }
            "scf.index_switch" => {
                let index = self.scalar(operands::<1>(op)?[0])?;
                let values = attribute(op, "cases", Attribute::integers)?;
                let Some((default, regions)) = op.regions.split_first() else {
                    return invalid("there is no default");
                };
                let matches = values.iter().map(|&value| {
                    self.builder.compare_with(Comparison::Equal, index, value as u64)
                });
                let cases: Vec<_> = matches.zip(regions).collect();
                self.first_that_holds(op, &cases, default)
            }
            "scf.for" => self.for_loop(op),
            "scf.while" => self.while_loop(op),
            "cf.assert" => {
                let holds = self.scalar(operands::<1>(op)?[0])?;
                let (fails, message) =
                    (self.builder.not(holds), attribute(op, "msg", Attribute::string)?);
                self.builder.emit_if(Some(fails), Op::Trap { message: message.into() });
                Ok(Vec::new())
            }
            _ => unknown(op),
        }
    }

    fn first_that_holds(
        &mut self,
        op: &Operation,
        cases: &[(Scalar, &'m Region<'t>)],
        mut default: &'m Region<'t>,
    ) -> Lowered<Vec<Scalar>> {
        let mut undecided = Vec::new();
        for &(condition, region) in cases {
            match self.builder.known(condition) {
                None => undecided.push((condition, region)),
                Some(0) => {}
                Some(_) => {
                    default = region;
                    break;
                }
            }
        }
        if undecided.is_empty() {
            return self.region(default);
        }
        let results: Vec<Variable> =
            self.result_widths(op)?.into_iter().map(|bits| self.builder.variable(bits)).collect();
        let default_is_empty = default.operations.len() <= 1 && results.is_empty();
        let end = self.builder.label();
        for (at, &(condition, region)) in undecided.iter().enumerate() {
            let next = self.builder.label();
            self.builder.branch_unless(condition, next);
            self.yield_into(&results, |this| this.region(region))?;
            if at + 1 < undecided.len() || !default_is_empty {
                self.builder.branch_if(None, end);
            }
            self.builder.bind(next);
        }
        self.yield_into(&results, |this| this.region(default))?;
        self.builder.bind(end);
        Ok(unchanging(&results))
    }

    /// Lowers code in a scope of its own, and assigns what it yields.
    fn yield_into(
        &mut self,
        variables: &[Variable],
        code: impl FnOnce(&mut Self) -> Lowered<Vec<Scalar>>,
    ) -> Lowered {
        let scope = self.builder.open_scope();
        let yielded = code(self)?;
        if yielded.len() != variables.len() {
            return invalid("a region yields the wrong number of values");
        }
        self.builder.assign_all(variables, &yielded);
        self.builder.close_scope(scope);
        Ok(())
    }

    fn carried(&mut self, initial: &[Scalar]) -> Vec<Variable> {
        initial.iter().map(|&value| self.builder.initialized_variable(value)).collect()
    }

    fn for_loop(&mut self, op: &'m Operation<'t>) -> Lowered<Vec<Scalar>> {
        let [body] = exactly(&op.regions, "region")?;
        let leaves = self.all_leaves(&op.operands)?;
        let [lower, upper, step, initial @ ..] = &leaves[..] else {
            return invalid("the bounds are missing");
        };
        let less =
            if flag(op, "unsignedCmp") { Comparison::LessUnsigned } else { Comparison::LessSigned };
        let variables = self.carried(&[&[*lower], initial].concat());
        let index = variables[0].unchanging();
        let (head, end) = (self.builder.label(), self.builder.label());
        self.builder.bind(head);
        self.yield_into(&variables, |this| {
            let goes_on = this.builder.compare(less, index, *upper);
            this.builder.branch_unless(goes_on, end);
            this.bind(&body.arguments, &unchanging(&variables))?;
            let mut yielded = this.region(body)?;
            yielded.insert(0, this.builder.int(IntOp::Add, index, *step));
            Ok(yielded)
        })?;
        self.builder.branch_if(None, head);
        let known = |bound: &Scalar| self.builder.known(*bound).map(|b| sign_extend(b, bound.bits));
        let rounds = match [lower, upper, step].map(known) {
            [Some(lower), Some(upper), Some(step @ 1..)] => {
                Some(upper.max(lower).abs_diff(lower).div_ceil(step.unsigned_abs()))
            }
            _ => None,
        };
        self.builder.end_loop(head, rounds);
        self.builder.bind(end);
        Ok(unchanging(&variables[1..]))
    }

    fn while_loop(&mut self, op: &'m Operation<'t>) -> Lowered<Vec<Scalar>> {
        let [before, after] = exactly(&op.regions, "regions")?;
        let variables = self.carried(&self.all_leaves(&op.operands)?);
        let (head, end) = (self.builder.label(), self.builder.label());
        let mut results = Vec::new();
        self.builder.bind(head);
        self.yield_into(&variables, |this| {
            this.bind(&before.arguments, &unchanging(&variables))?;
            let passed = this.region(before)?;
            let Some((&goes_on, passed)) = passed.split_first() else {
                return invalid("the condition is missing");
            };
            this.builder.branch_unless(goes_on, end);
            results = passed.to_vec();
            this.bind(&after.arguments, passed)?;
            this.region(after)
        })?;
        self.builder.branch_if(None, head);
        self.builder.end_loop(head, None);
        self.builder.bind(end);
        Ok(results)
    }
}

fn unchanging(variables: &[Variable]) -> Vec<Scalar> {
    variables.iter().map(|variable| variable.unchanging()).collect()
}
