//! `wgmma` (9.7.15.5.2, 9.7.15.6.3 and 9.7.15.7).

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::mma_sync::Product;
use tilesim_isa::gpu::wgmma::{Lhs, Variant, Wgmma, WgmmaOp};
use tilesim_isa::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Element, Unit};
use tilesim_isa::number::Float;

use super::mma_sync::shape;
use super::operands::vector_of;
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

pub(super) const ACCUMULATORS: &[(&str, Accumulator)] =
    &[("f32", Accumulator::F32), ("f16", Accumulator::F16), ("s32", Accumulator::S32)];

pub(super) const ELEMENTS: &[(&str, Element)] = &[
    ("f16", Element::Float(Float::F16)),
    ("bf16", Element::Float(Float::Bf16)),
    ("e4m3", Element::Float(Float::E4m3)),
    ("e5m2", Element::Float(Float::E5m2)),
    ("e3m2", Element::Float(Float::E3m2)),
    ("e2m3", Element::Float(Float::E2m3)),
    ("e2m1", Element::Float(Float::E2m1)),
    ("tf32", Element::Tf32),
    ("s8", Element::S8),
    ("u8", Element::U8),
];

impl Lowering<'_, '_> {
    pub(super) fn wgmma(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let op = match m.verb() {
            "fence" => WgmmaOp::Fence,
            "commit_group" => WgmmaOp::CommitGroup,
            "wait_group" => {
                self.accumulators.clear();
                let newest_pending = self.small_immediate(&operands_of::<1>(operands)?[0])?;
                WgmmaOp::WaitGroup { newest_pending }
            }
            "mma_async" => return self.mma_async(m, operands),
            _ => return unknown_form(),
        };
        self.emit(Op::Wgmma(op))
    }

    fn mma_async(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (is_sparse, counts_bits) = (m.take("sp"), m.has("and") && m.take("popc"));
        if counts_bits {
            m.take("and");
        }
        let (arithmetic, n) = types_and_width(m, is_sparse, counts_bits)?;
        let [d, a, b, rest @ ..] = operands else { return invalid("too few operands") };
        let (metadata, rest) = rest.split_at(rest.len().min(2 * usize::from(is_sparse)));
        let [accumulate, immediates @ ..] = rest else { return invalid("too few operands") };
        let variant = if is_sparse {
            Variant::Sparse(self.sparsity(
                Product::Step(arithmetic),
                DEPTH_BYTES,
                false,
                metadata,
            )?)
        } else if counts_bits {
            Variant::Bits
        } else {
            Variant::Dense
        };
        let a = match a {
            Operand::Vector(_) => {
                let words = self.read_words(a, 4)?;
                Lhs::Registers(std::array::from_fn(|at| words[at]))
            }
            _ => Lhs::Shared(self.descriptor(a)?),
        };
        let immediates: Vec<i64> =
            immediates.iter().map(|operand| self.immediate(operand)).collect::<Lowered<_>>()?;
        let (is_integer, may_transpose) =
            (arithmetic.d == Accumulator::S32, arithmetic.a.bytes() == 2);
        let (scales, transposes) = match (&immediates[..], &a) {
            ([], _) if is_integer => ([1, 1], [0, 0]),
            (&[a, b], _) if !is_integer && !may_transpose => ([a, b], [0, 0]),
            (&[a, b, transpose_b], Lhs::Registers(_)) if may_transpose => {
                ([a, b], [0, transpose_b])
            }
            (&[a, b, transpose_a, transpose_b], Lhs::Shared(_)) if may_transpose => {
                ([a, b], [transpose_a, transpose_b])
            }
            _ => return invalid("wrong number of operands"),
        };
        if !scales.iter().all(|scale| matches!(scale, 1 | -1))
            || !transposes.iter().all(|flag| matches!(flag, 0 | 1))
        {
            return invalid("a scale must be 1 or -1, and a transpose 0 or 1");
        }
        let (negate, transpose) = (scales.map(|scale| scale < 0), transposes.map(|flag| flag != 0));
        let words = n as usize / if arithmetic.d == Accumulator::F16 { 4 } else { 2 };
        let (b, c, accumulate) =
            (self.descriptor(b)?, self.read_words(d, words)?, self.reg(accumulate, 1)?);
        let results = vector_of(d, words)?.iter().map(|it| Ok(self.register(it)?.0));
        let results: Vec<usize> = results.collect::<Lowered<_>>()?;
        // A chain of them may pass its accumulator on without waiting.
        results.iter().for_each(|index| _ = self.accumulators.remove(index));
        self.produce_words(d, words, |d| {
            Op::Wgmma(WgmmaOp::Mma(Box::new(Wgmma {
                arithmetic,
                chain: Default::default(),
                n,
                d,
                c,
                a,
                b,
                accumulate,
                negate,
                transpose,
                variant,
            })))
        })?;
        self.accumulators.extend(results);
        Ok(())
    }
}

fn types_and_width(
    m: &mut Modifiers,
    is_sparse: bool,
    counts_bits: bool,
) -> Lowered<(Arithmetic, u32)> {
    let ([rows, n, k], d) = (shape(m)?, m.require(ACCUMULATORS)?);
    let elements: &[_] = if counts_bits { &[("b1", Element::U8)] } else { ELEMENTS };
    let (a, b) = (m.require(elements)?, m.require(elements)?);
    let saturate = !counts_bits && m.take("satfinite");
    let arithmetic = Arithmetic { unit: Unit::Wgmma, a, b, d, saturate };
    let depth = a.depth() * if counts_bits { 8 } else { 1 + usize::from(is_sparse) };
    let n_step = if d == Accumulator::S32 && n > 32 { 16 } else { 8 };
    let fits = (rows, k) == (64, depth) && (8..=256).contains(&n) && n % n_step == 0;
    if !arithmetic.is_legal() || !fits || (is_sparse && counts_bits) {
        return invalid("the tensor core lacks this shape or these types");
    }
    Ok((arithmetic, n as u32))
}
