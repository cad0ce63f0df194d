//! What the compiler can prove about a scalar integer: its value, or its low bits.

use crate::mlir::{Attribute, Module, Operation, Region, Type, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Known {
    /// The value's lowest `bits` bits are those of `value`.
    Low { bits: u32, value: i32 },
    /// The compiler may know more than is modelled here, so no rule may rest on this value.
    Unsure,
}

const NOTHING: Known = Known::Low { bits: 0, value: 0 };

impl Known {
    fn exactly(value: i32) -> Known {
        Known::Low { bits: 32, value }
    }

    fn with_zeros(bits: u32) -> Known {
        Known::Low { bits: bits.min(31), value: 0 }
    }

    pub fn constant(self) -> Option<i64> {
        match self {
            Known::Low { bits: 32, value } => Some(value.into()),
            _ => None,
        }
    }

    pub fn is_dynamic(self) -> bool {
        matches!(self, Known::Low { bits: ..32, .. })
    }

    fn zeros(self) -> u32 {
        match self {
            Known::Low { bits, value } => bits.min(value.trailing_zeros()),
            Known::Unsure => 32,
        }
    }

    /// The largest power of two of which the value may be taken to be a multiple.
    pub fn alignment(self) -> u64 {
        1 << self.zeros()
    }

    /// One of the two.
    fn or(self, other: Known) -> Known {
        match (self, other) {
            (Known::Unsure, _) | (_, Known::Unsure) => Known::Unsure,
            _ if self == other => self,
            _ => Known::with_zeros(self.zeros().min(other.zeros())),
        }
    }
}

pub(super) struct Indices {
    known: Vec<Known>,
    /// Whether each value, of any type, is computed from constants alone.
    folds: Vec<bool>,
}

impl Indices {
    pub fn new(module: &Module, body: &Region) -> Indices {
        let count = module.value_count();
        let mut indices = Indices { known: vec![NOTHING; count], folds: vec![false; count] };
        indices.visit(module, body);
        indices
    }

    pub fn of(&self, value: Value) -> Known {
        self.known[value.index()]
    }

    pub fn folds(&self, value: Value) -> bool {
        self.folds[value.index()]
    }

    /// How often an `scf.for` runs, if its bounds are constants.
    pub fn trips(&self, op: &Operation) -> Option<i64> {
        let [start, end, step] = [0, 1, 2].map(|at| self.of(*op.operands.get(at)?).constant());
        ((end? - start?).max(0) + step? - 1).checked_div(step?)
    }

    fn visit(&mut self, module: &Module, region: &Region) {
        for op in &region.operations {
            self.enter(op);
            op.regions.iter().for_each(|region| self.visit(module, region));
            let is_pure = ["arith.", "math.", "vector."].iter().any(|d| op.name.starts_with(d));
            let folds = is_pure && op.operands.iter().all(|&operand| self.folds(operand));
            for (at, &result) in op.results.iter().enumerate() {
                let known = match module.type_of(result) {
                    Type::Int(1 | 32) | Type::Index => self.result(op, at),
                    _ => NOTHING,
                };
                let is_unfollowed = folds && known.constant().is_none();
                self.known[result.index()] = if is_unfollowed { Known::Unsure } else { known };
                self.folds[result.index()] = folds || known.constant().is_some();
            }
        }
    }

    /// Gives the arguments of a loop's regions their facts.
    fn enter(&mut self, op: &Operation) {
        if let ("scf.for", [body], [start, _, step, initial @ ..]) =
            (op.name, &op.regions[..], &op.operands[..])
            && let [counter, carried @ ..] = &body.arguments[..]
        {
            let runs_once = self.trips(op) == Some(1);
            let later = Known::with_zeros(self.of(*step).zeros());
            let first = self.of(*start);
            self.known[counter.index()] = if runs_once { first } else { first.or(later) };
            for ((argument, initial), next) in carried.iter().zip(initial).zip(yielded(body)) {
                if runs_once || next == argument || next == initial {
                    self.known[argument.index()] = self.of(*initial);
                }
            }
        } else {
            let arguments = op.regions.iter().flat_map(|region| &region.arguments);
            arguments.for_each(|argument| self.known[argument.index()] = Known::Unsure);
        }
    }

    fn result(&self, op: &Operation, at: usize) -> Known {
        let operands: Vec<_> = op.operands.iter().map(|&operand| self.of(operand)).collect();
        let integer = |name| op.attribute(name).and_then(Attribute::integer);
        let branch = |region| yielded(region).get(at).map_or(Known::Unsure, |&v| self.of(v));
        let choose = |condition: Known, yes: Known, no| match condition.constant() {
            _ if condition == Known::Unsure => Known::Unsure,
            Some(0) => no,
            Some(_) => yes,
            None => yes.or(no),
        };
        match (op.name, &operands[..], &op.regions[..]) {
            ("arith.constant", ..) => {
                integer("value").map_or(Known::Unsure, |value| Known::exactly(value as i32))
            }
            ("arith.index_cast", &[operand], _) => operand,
            ("arith.extui", &[operand], _) if let Some(bit) = operand.constant() => {
                Known::exactly(bit as i32 & 1)
            }
            ("tpu.assume_multiple", &[operand], _) if operand.is_dynamic() => {
                let promised = integer("multiple").unwrap_or(1).trailing_zeros();
                Known::with_zeros(operand.zeros().max(promised))
            }
            ("tpu.assume_multiple", &[operand], _) => operand,
            ("arith.select", &[condition, yes, no], _) => choose(condition, yes, no),
            ("scf.if", &[condition], [yes, no]) => choose(condition, branch(yes), branch(no)),
            (_, _, [_, ..]) => Known::Unsure,
            ("memref.load", ..) => NOTHING,
            _ if operands.contains(&Known::Unsure) => Known::Unsure,
            ("arith.subi", ..) if op.operands.first() == op.operands.last() => Known::exactly(0),
            (name, &[lhs, rhs], _) => match lhs.constant().zip(rhs.constant()) {
                Some((lhs, rhs)) => fold(name, integer("predicate"), lhs as i32, rhs as i32)
                    .map_or(Known::Unsure, Known::exactly),
                None => combine(name, lhs, rhs),
            },
            _ => NOTHING,
        }
    }
}

/// The operands of a region's terminator.
pub(super) fn yielded<'r>(region: &'r Region) -> &'r [Value] {
    let is_terminator = |op: &&Operation| matches!(op.name, "scf.yield" | "tpu.yield");
    region.operations.last().filter(is_terminator).map_or(&[], |op| &op.operands)
}

fn fold(name: &str, predicate: Option<i64>, lhs: i32, rhs: i32) -> Option<i32> {
    match name {
        "arith.addi" => lhs.checked_add(rhs),
        "arith.subi" => lhs.checked_sub(rhs),
        "arith.muli" => lhs.checked_mul(rhs),
        "arith.divsi" => lhs.checked_div(rhs),
        "arith.remsi" => lhs.checked_rem(rhs),
        "arith.minsi" => Some(lhs.min(rhs)),
        "arith.maxsi" => Some(lhs.max(rhs)),
        "arith.andi" => Some(lhs & rhs),
        "arith.ori" => Some(lhs | rhs),
        "arith.cmpi" => {
            let signed = [lhs == rhs, lhs != rhs, lhs < rhs, lhs <= rhs, lhs > rhs, lhs >= rhs];
            signed.get(usize::try_from(predicate?).ok()?).map(|&holds| holds.into())
        }
        _ => None,
    }
}

/// The compiler follows alignment through these operations only: not through shifts, masks or `max`.
fn combine(name: &str, lhs: Known, rhs: Known) -> Known {
    let (Known::Low { bits: m, value: x }, Known::Low { bits: n, value: y }) = (lhs, rhs) else {
        return Known::Unsure;
    };
    let has_zero = lhs.constant() == Some(0) || rhs.constant() == Some(0);
    match (name, rhs.constant()) {
        ("arith.addi", _) => Known::Low { bits: m.min(n), value: x.wrapping_add(y) },
        ("arith.subi", _) => Known::Low { bits: m.min(n), value: x.wrapping_sub(y) },
        ("arith.muli" | "arith.andi", _) if has_zero => Known::exactly(0),
        ("arith.muli", _) => Known::with_zeros(lhs.zeros() + rhs.zeros()),
        ("arith.remsi" | "arith.remui", Some(1)) => Known::exactly(0),
        ("arith.remsi" | "arith.minsi", _) => Known::with_zeros(lhs.zeros().min(rhs.zeros())),
        ("arith.divsi" | "arith.divui", Some(_)) => {
            Known::with_zeros(lhs.zeros().saturating_sub(rhs.zeros()))
        }
        ("arith.ori" | "arith.xori" | "arith.shli" | "arith.shrsi" | "arith.shrui", Some(0)) => lhs,
        _ => NOTHING,
    }
}
