//! Which products the device compiler fuses into which sums.
//!
//! The choice depends on later uses, so a sum is emitted plain and rewritten at the end. The rules
//! are read from the PTX and SASS that JAX 0.11.2 makes.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::{AluOp, FloatOp, Function, IntOp, Routine};
use tilesim_isa::gpu::{Op, Reg, Role};
use tilesim_isa::number::Float;

use super::{Builder, Label, Scalar, dead_code};

/// Through how many nested products a sign is looked for.
const SIGN_DEPTH: u32 = 8;

/// The stage of the compiler that can fuse a product. LLVM comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fuser {
    /// Fuses a product however often it is used.
    Llvm,
    /// Fuses a product only if nothing but sums use it.
    Ptxas,
}

#[derive(Default)]
pub(super) struct Contractions {
    products: FxHashMap<Reg, Fuser>,
    /// The dividend and the divisor of each product that is a division to LLVM.
    quotients: FxHashMap<Reg, [Scalar; 2]>,
    /// The results of inline assembly, into which LLVM does not look.
    assembled: FxHashSet<Reg>,
    sums: Vec<Sum>,
    /// Inner loops come before the loops around them.
    loops: Vec<Loop>,
    /// By position, the first of those that has it.
    innermost: Vec<Option<u32>>,
}

struct Sum {
    position: usize,
    format: Float,
    by: Fuser,
    subtracts: bool,
    terms: [Scalar; 2],
    /// For each term that is a product, the operands of the `fma` that absorbs it.
    fused: [Option<[Reg; 3]>; 2],
}

struct Loop {
    body: std::ops::Range<usize>,
    /// Whether the number of rounds is a constant, so that the compiler may unroll them all.
    is_counted: bool,
}

/// What the choice needs to know of a register.
#[derive(Clone, Copy, Default)]
struct Usage {
    uses: u32,
    uses_in_sums: u32,
    /// LLVM sorts the terms of a sum by this: what cannot move in its order, plus one per operation.
    rank: u64,
    /// The position of the last load or assignment that the value depends on.
    varies_at: usize,
    /// The position of the last assignment of a product to this variable.
    takes_product_at: Option<usize>,
}

impl Sum {
    /// Their slots.
    fn distinct_terms(&self) -> impl Iterator<Item = usize> {
        let [a, b] = self.terms.map(|term| term.reg.slot());
        [a].into_iter().chain((a != b).then_some(b))
    }
}

impl Contractions {
    fn loop_at(&self, position: usize) -> Option<&Loop> {
        Some(&self.loops[(*self.innermost.get(position)?)? as usize])
    }

    /// The loops are in the order of their ends.
    fn index_loops(&mut self) {
        let mut outside = Vec::new();
        for (number, Loop { body, .. }) in (0..).zip(&self.loops) {
            outside.extend(self.innermost.len()..body.end);
            self.innermost.resize(body.end, None);
            while let Some(position) = outside.pop_if(|it| *it >= body.start) {
                self.innermost[position] = Some(number);
            }
        }
    }

    /// The loop around `sum`, if `term` is the same in all its rounds.
    fn hoisted_from(&self, sum: &Sum, term: Usage) -> Option<&Loop> {
        self.loop_at(sum.position).filter(|l| term.varies_at < l.body.start)
    }
}

/// The ranks that `op`'s calls and branches take, which cannot move, and the longest chain of
/// instructions after those. The figures are estimates.
fn steps(op: AluOp) -> (u64, u64) {
    const BLOCK: u64 = 1 << 16;
    match op {
        AluOp::Extract { .. } | AluOp::Concat { .. } | AluOp::Float(FloatOp::Neg, _) => (0, 0),
        AluOp::Approximate { function: Function::Reciprocal, .. } => (0, 1),
        AluOp::Approximate { .. } | AluOp::Routine(Routine::Root) => (1, 2),
        AluOp::Routine(Routine::Exp) => (1, 5),
        AluOp::Routine(Routine::Log | Routine::Log2 | Routine::Log10) => (0, 24),
        AluOp::Routine(Routine::Sin | Routine::Cos) => (BLOCK, 8),
        AluOp::Routine(Routine::Tanh) => (2, 7),
        AluOp::Routine(_) => (BLOCK, 2),
        _ => (0, 1),
    }
}

impl Builder {
    pub fn fusible_product(&mut self, format: Float, a: Scalar, b: Scalar, by: Fuser) -> Scalar {
        let product = self.alu(AluOp::Float(FloatOp::Mul, format), format.bits(), &[a, b]);
        self.contractions.products.insert(product.reg, by);
        product
    }

    /// The factors of a fusible product.
    pub fn factors(&self, value: Scalar) -> Option<(Scalar, Scalar, Fuser)> {
        let (_, [a, b, _]) = self.producer(value)?;
        Some((a, b, *self.contractions.products.get(&value.reg)?))
    }

    pub fn before_negation(&self, format: Float, value: Scalar) -> Option<Scalar> {
        let (op, [inner, ..]) = self.producer(value)?;
        (op == AluOp::Float(FloatOp::Neg, format)).then_some(inner)
    }

    /// Whether LLVM moves a minus sign out of `value`, and so makes a difference of its sum.
    fn sheds_sign(&self, format: Float, value: Scalar, usage: &[Usage], depth: u32) -> bool {
        let factors = self.factors(value).map(|(a, b, _)| [a, b]);
        let Some(sides) = self.contractions.quotients.get(&value.reg).copied().or(factors) else {
            return false;
        };
        let [a, b] = sides.map(|side| match self.known(side) {
            Some(bits) => bits & format.sign_bit() != 0,
            None if self.before_negation(format, side).is_some() => true,
            None => {
                depth > 0
                    && usage[side.reg.slot()].uses == 1
                    && self.sheds_sign(format, side, usage, depth - 1)
            }
        });
        a != b
    }

    pub(super) fn note_quotient(&mut self, quotient: Scalar, sides: [Scalar; 2]) {
        self.contractions.quotients.insert(quotient.reg, sides);
    }

    pub fn note_assembled(&mut self, results: &[Scalar]) {
        self.contractions.assembled.extend(results.iter().map(|result| result.reg));
    }

    pub fn flip_sign(&mut self, format: Float, value: Scalar) -> Scalar {
        self.int_with(IntOp::Xor, value, format.sign_bit())
    }

    /// `by` is the first stage that sees the sum.
    pub fn fusible_sum(
        &mut self,
        format: Float,
        subtracts: bool,
        a: Scalar,
        b: Scalar,
        by: Fuser,
    ) -> Scalar {
        let signed = |this: &mut Self, value| match subtracts {
            true => this.flip_sign(format, value).reg,
            false => value.reg,
        };
        let fused = [
            self.factors(a).map(|(x, y, _)| [x.reg, y.reg, signed(self, b)]),
            self.factors(b).map(|(x, y, _)| [signed(self, x), y.reg, a.reg]),
        ];
        let (position, op) = (self.len(), if subtracts { FloatOp::Sub } else { FloatOp::Add });
        let sum = self.alu(AluOp::Float(op, format), format.bits(), &[a, b]);
        if self.len() > position {
            self.contractions.sums.push(Sum {
                position,
                format,
                by,
                subtracts,
                terms: [a, b],
                fused,
            });
        }
        sum
    }

    /// Notes that the code from `head` to here repeats, `rounds` times if that is known.
    pub fn end_loop(&mut self, head: Label, rounds: Option<u64>) {
        if rounds.is_none_or(|rounds| rounds > 1) {
            let body = self.labels[head.0 as usize] as usize..self.len();
            self.contractions.loops.push(Loop { body, is_counted: rounds.is_some() });
        }
    }

    /// Fails with the line of a sum whose bits depend on how far the compiler unrolls a loop.
    pub fn contract(&mut self) -> Result<(), (SiteId, &'static str)> {
        if self.contractions.products.is_empty() {
            return Ok(());
        }
        self.contractions.index_loops();
        let live = dead_code::find_live(
            &mut self.instructions,
            self.definitions.len(),
            self.keeps_exchanges,
        );
        let mut usage = self.usage(&live);
        let mut sums = std::mem::take(&mut self.contractions.sums);
        sums.retain(|sum| live[sum.position]);
        for term in sums.iter().flat_map(Sum::distinct_terms) {
            usage[term].uses_in_sums += 1;
        }
        // LLVM starts from the last sum.
        sums.reverse();
        for stage in [Fuser::Llvm, Fuser::Ptxas] {
            sums.retain(|sum| !self.fuse(sum, stage, &mut usage));
        }
        match sums.iter().find(|sum| self.depends_on_unrolling(sum, &usage)) {
            Some(sum) => Err((
                self.instructions[sum.position].site,
                "a sum that fuses with a product only if its loop is unrolled",
            )),
            None => Ok(()),
        }
    }

    /// Makes an `fma` of `sum`, if this stage would.
    fn fuse(&mut self, sum: &Sum, stage: Fuser, usage: &mut [Usage]) -> bool {
        let terms = sum.terms.map(|term| usage[term.reg.slot()]);
        let first = match sum.terms.map(|term| self.sheds_sign(sum.format, term, usage, SIGN_DEPTH))
        {
            _ if sum.subtracts || sum.by == Fuser::Ptxas => 0,
            [false, true] => 0,
            [true, false] => 1,
            _ => usize::from(terms[1].rank < terms[0].rank),
        };
        let candidate = |at: usize| {
            let (term, operands) = (terms[at], sum.fused[at]?);
            let fuses = match stage {
                Fuser::Llvm => self.contractions.products[&sum.terms[at].reg].max(sum.by) == stage,
                Fuser::Ptxas => term.uses == term.uses_in_sums,
            };
            let is_hoisted = self.contractions.hoisted_from(sum, term).is_some();
            (fuses && !is_hoisted).then_some(((term.uses, at != first), at, operands))
        };
        let Some((_, at, src)) = (0..2).filter_map(candidate).min_by_key(|c| c.0) else {
            return false;
        };
        if let Op::Alu { op, src: operands, .. } = &mut self.instructions[sum.position].op {
            (*op, *operands) = (AluOp::Float(FloatOp::Fma, sum.format), src);
        }
        sum.distinct_terms().for_each(|term| usage[term].uses_in_sums -= 1);
        usage[sum.terms[at].reg.slot()].uses -= 1;
        true
    }

    fn depends_on_unrolling(&self, sum: &Sum, usage: &[Usage]) -> bool {
        let all = &self.contractions;
        sum.terms.iter().zip(sum.fused).any(|(term, fused)| {
            let term = usage[term.reg.slot()];
            let carrier = term.takes_product_at.and_then(|position| all.loop_at(position));
            carrier.is_some_and(|l| l.is_counted || l.body.contains(&sum.position))
                || (fused.is_some() && all.hoisted_from(sum, term).is_some_and(|l| l.is_counted))
        })
    }

    fn usage(&mut self, live: &[bool]) -> Vec<Usage> {
        let mut usage = vec![Usage::default(); self.definitions.len()];
        let Contractions { products, quotients, assembled, .. } = &self.contractions;
        // A variable is read before its last assignment, so assignments are noted first.
        for (position, instruction) in self.instructions.iter().enumerate() {
            if let Op::Alu { op: AluOp::Move, dst, src: [value, ..] } = instruction.op {
                usage[dst.slot()].varies_at = position;
                if products.contains_key(&value) {
                    usage[dst.slot()].takes_product_at = Some(position);
                }
            }
        }
        let (mut last_rank, mut read) = (0, FxHashSet::default());
        let mut fixed_rank = |gap| {
            last_rank += gap;
            last_rank
        };
        for (position, instruction) in self.instructions.iter_mut().enumerate() {
            if !live[position] {
                continue;
            }
            let (rank, varies_at) = match instruction.op {
                Op::Alu { op, dst, src } if op != AluOp::Move => {
                    let sources = match quotients.get(&dst) {
                        Some([a, b]) => [a.reg, b.reg, b.reg],
                        None => src,
                    };
                    let [a, b, c] = sources.map(|reg| usage[reg.slot()]);
                    let rank = match steps(op) {
                        _ if assembled.contains(&dst) => fixed_rank(1) + 2,
                        (0, steps) => a.rank.max(b.rank).max(c.rank) + steps,
                        (ranks, steps) => fixed_rank(ranks) + steps,
                    };
                    (rank, a.varies_at.max(b.varies_at).max(c.varies_at))
                }
                _ => (fixed_rank(1), position),
            };
            read.clear();
            instruction.visit_registers(|reg, role| {
                let own = &mut usage[reg.slot()];
                if role == Role::Written {
                    (own.rank, own.varies_at) = (rank, varies_at.max(own.varies_at));
                } else {
                    own.uses += u32::from(read.insert(*reg));
                }
            });
        }
        usage
    }
}
