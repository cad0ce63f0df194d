//! Which products the device compiler fuses into which sums.
//!
//! The choice depends on later uses, so a sum is emitted plain and rewritten at the end. The rules
//! are read from the PTX and SASS that JAX 0.11.2 makes.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp};
use tilesim_isa::gpu::{Op, Reg, Role};
use tilesim_isa::number::Float;

use super::{Builder, Label, Scalar, dead_code};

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
    sums: Vec<Sum>,
    /// Inner loops come before the loops around them.
    loops: Vec<Loop>,
}

struct Sum {
    position: usize,
    format: Float,
    by: Fuser,
    /// A difference prefers its minuend, and LLVM makes one of a sum with a negated factor.
    minuend: Option<usize>,
    terms: [Reg; 2],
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
    /// LLVM sorts the terms of a sum by this: loads in their order, plus one per operation.
    rank: u32,
    /// The position of the last load or assignment that the value depends on.
    varies_at: usize,
    /// The position of the last assignment of a product to this variable.
    takes_product_at: Option<usize>,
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

    fn has_negated_factor(&self, format: Float, product: Scalar) -> bool {
        let is_negated = |factor| {
            self.before_negation(format, factor).is_some()
                || self.known(factor).is_some_and(|bits| bits & format.sign_bit() != 0)
        };
        self.factors(product).is_some_and(|(a, b, _)| is_negated(a) != is_negated(b))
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
            let terms = [a.reg, b.reg];
            let minuend = match [a, b].map(|term| self.has_negated_factor(format, term)) {
                _ if subtracts => Some(0),
                [false, true] => Some(0),
                [true, false] => Some(1),
                _ => None,
            };
            self.contractions.sums.push(Sum { position, format, by, minuend, terms, fused });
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
    pub fn contract(&mut self) -> Result<(), SiteId> {
        if self.contractions.products.is_empty() {
            return Ok(());
        }
        let live = dead_code::find_live(&mut self.instructions, self.definitions.len());
        let mut usage = self.usage(&live);
        let Contractions { products, sums, loops } = &self.contractions;
        let loop_at = |position: usize| loops.iter().find(|l| l.body.contains(&position));
        // LLVM starts from the last sum, and a fused product has one use fewer.
        for sum in sums.iter().rev().filter(|sum| live[sum.position]) {
            let (around, terms) = (loop_at(sum.position), sum.terms.map(|term| usage[term.slot()]));
            let is_hoisted = |at: usize| around.is_some_and(|l| terms[at].varies_at < l.body.start);
            let candidate = |at: usize| {
                let (term, operands) = (terms[at], sum.fused[at]?);
                let fuser = products[&sum.terms[at]].max(sum.by);
                let fuses = fuser == Fuser::Llvm || term.uses == term.uses_in_sums;
                let rank = sum.minuend.map_or(term.rank, |minuend| u32::from(minuend != at));
                (fuses && !is_hoisted(at)).then_some(((fuser, term.uses, rank, at), operands))
            };
            let depends_on_unrolling = |at: usize| {
                let carrier = terms[at].takes_product_at.and_then(loop_at);
                carrier.is_some_and(|l| l.is_counted || l.body.contains(&sum.position))
                    || (sum.fused[at].is_some() && is_hoisted(at))
                        && around.is_some_and(|l| l.is_counted)
            };
            let instruction = &mut self.instructions[sum.position];
            match ((0..2).filter_map(candidate).min_by_key(|c| c.0), &mut instruction.op) {
                (Some(((.., at), operands)), Op::Alu { op, src, .. }) => {
                    (*op, *src) = (AluOp::Float(FloatOp::Fma, sum.format), operands);
                    let product = &mut usage[sum.terms[at].slot()];
                    product.uses -= 1;
                    product.uses_in_sums -= 1;
                }
                _ if (0..2).any(depends_on_unrolling) => return Err(instruction.site),
                _ => {}
            }
        }
        Ok(())
    }

    fn usage(&mut self, live: &[bool]) -> Vec<Usage> {
        let mut usage = vec![Usage::default(); self.definitions.len()];
        let Contractions { products, sums, .. } = &self.contractions;
        // A variable is read before its last assignment, so assignments are noted first.
        for (position, instruction) in self.instructions.iter().enumerate() {
            if let Op::Alu { op: AluOp::Move, dst, src: [value, ..] } = instruction.op {
                usage[dst.slot()].varies_at = position;
                if products.contains_key(&value) {
                    usage[dst.slot()].takes_product_at = Some(position);
                }
            }
        }
        let (mut loads, mut read) = (0, FxHashSet::default());
        for (position, instruction) in self.instructions.iter_mut().enumerate() {
            if !live[position] {
                continue;
            }
            let computed = match instruction.op {
                Op::Alu { op, src, .. } if op != AluOp::Move => {
                    let [a, b, c] = src.map(|reg| usage[reg.slot()]);
                    let is_free = matches!(
                        op,
                        AluOp::Extract { .. }
                            | AluOp::Concat { .. }
                            | AluOp::Float(FloatOp::Neg, _)
                    );
                    let rank = a.rank.max(b.rank).max(c.rank) + u32::from(!is_free);
                    Some((rank, a.varies_at.max(b.varies_at).max(c.varies_at)))
                }
                _ => None,
            };
            loads += u32::from(computed.is_none());
            let (rank, varies_at) = computed.unwrap_or((loads, position));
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
        for Sum { terms: [a, b], .. } in sums.iter().filter(|sum| live[sum.position]) {
            usage[a.slot()].uses_in_sums += 1;
            usage[b.slot()].uses_in_sums += u32::from(a != b);
        }
        usage
    }
}
