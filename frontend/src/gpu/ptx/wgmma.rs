//! `wgmma` (9.7.15.5.2 and 9.7.15.7).

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::wgmma::{Lhs, Wgmma, WgmmaOp};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Unit};
use tilesim_isa::number::Float;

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
        let (arithmetic, n) = types_and_width(m)?;
        let [d, a, b, accumulate, immediates @ ..] = operands else {
            return invalid("too few operands");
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
            })))
        })?;
        self.accumulators.extend(results);
        Ok(())
    }
}

fn types_and_width(m: &mut Modifiers) -> Lowered<(Arithmetic, u32)> {
    let shape = m.take_with(|part| {
        let (n, k) = part.strip_prefix("m64n")?.split_once('k')?;
        Some((n.parse::<u32>().ok()?, k.parse::<usize>().ok()?))
    });
    let d = m.require(ACCUMULATORS)?;
    let (a, b) = (m.require(ELEMENTS)?, m.require(ELEMENTS)?);
    let arithmetic = Arithmetic { unit: Unit::Wgmma, a, b, d, saturate: m.take("satfinite") };
    let Some((n, k)) = shape else { return unknown_form() };
    let n_step = if d == Accumulator::S32 && n > 32 { 16 } else { 8 };
    if !arithmetic.is_legal() || k != a.depth() || !(8..=256).contains(&n) || n % n_step != 0 {
        return invalid("the tensor core lacks this shape or these types");
    }
    Ok((arithmetic, n))
}
