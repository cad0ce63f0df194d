//! `mma.m8n8k4` in f16 (9.7.14.5.1): four products, each in two quads that are 16 lanes apart.
//!
//! It was made for Volta, and nobody has published its bits on a later chip. A chain of f32
//! multiply-adds stands in, with the precision that the manual asks for.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::alu::{FloatOp, IntOp, Number};
use tilesim_isa::number::Float;

use super::convert::SINGLE;
use super::{Builder, Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

const SUMS: &[(&str, Float)] = &[("f16", Float::F16), ("f32", Float::F32)];
const HALF: Number = Number::Float(Float::F16);

/// A fragment of f16, and the words that have been fetched from other lanes, by the lane's register.
struct Halves {
    words: Vec<Scalar>,
    fetched: FxHashMap<Reg, Vec<Scalar>>,
}

impl Lowering<'_, '_> {
    /// A lane has a whole row of A or column of B if that is `along_k`, and else half of one k.
    pub(super) fn quad_pair_mma(
        &mut self,
        m: &mut Modifiers,
        along_k: [bool; 2],
        operands: &[Operand],
    ) -> Lowered {
        let d_type = m.require(SUMS)?;
        if !(m.take("f16") && m.take("f16")) {
            return unknown_form();
        }
        let c_type = m.require(SUMS)?;
        if d_type.bits() < c_type.bits() {
            return invalid("D must be f32 if C is");
        }
        self.builder.mark_stand_in("mma.m8n8k4 in f16");
        let [d, a, b, c] = operands_of(operands)?;
        let mut read = |operand, count| -> Lowered<Halves> {
            let words = self.read_fragment(operand, count, 32)?;
            Ok(Halves { words, fetched: FxHashMap::default() })
        };
        let (mut factors, mut c) =
            ([read(a, 2)?, read(b, 2)?], read(c, c_type.bits() as usize / 4)?);
        let own = self.read(&Operand::Name("%laneid".into()), 32)?;
        let mut results = Vec::new();
        for element in 0..8 {
            let lines @ [row, column] = position(self.builder, own, element, d_type);
            let mut sum = if c_type == Float::F32 {
                c.words[element as usize]
            } else {
                let lane = holder(self.builder, own, row, row);
                self.half_of_lane(&mut c, lane, column)?
            };
            for k in 0..4 {
                let (k, mut terms) = (self.builder.constant(k, 32), [sum; 3]);
                for side in 0..2 {
                    let across = self.builder.int_with(IntOp::And, lines[side], 3);
                    let (member, index) = if along_k[side] { (across, k) } else { (k, across) };
                    let lane = holder(self.builder, own, lines[side], member);
                    terms[side] = self.half_of_lane(&mut factors[side], lane, index)?;
                }
                sum = self.builder.float(FloatOp::Fma, Float::F32, &terms);
            }
            results.push(match d_type {
                Float::F16 => self.builder.convert(sum, SINGLE, HALF),
                _ => sum,
            });
        }
        let words = self.builder.words(&results);
        self.write_fragment(d, &words)
    }

    /// Element `index` of another lane's fragment, as f32.
    fn half_of_lane(&mut self, from: &mut Halves, lane: Scalar, index: Scalar) -> Lowered<Scalar> {
        if !from.fetched.contains_key(&lane.reg) {
            let words = from.words.iter().map(|&word| self.word_of_lane(word, lane));
            from.fetched.insert(lane.reg, words.collect::<Lowered<_>>()?);
        }
        let (words, builder) = (&from.fetched[&lane.reg], &mut *self.builder);
        let mut halves = builder.regroup(words, vec![16; 2 * words.len()]);
        for bit in 0..halves.len().ilog2() {
            let is_set = builder.extract(index, bit, 1);
            halves = halves.chunks(2).map(|it| builder.select(is_set, it[1], it[0])).collect();
        }
        Ok(builder.convert(halves[0], HALF, SINGLE))
    }
}

/// The row and the column of an element of D.
fn position(builder: &mut Builder, lane: Scalar, element: u64, format: Float) -> [Scalar; 2] {
    let upper = builder.int_with(IntOp::ShiftRightUnsigned, lane, 2);
    let upper = builder.int_with(IntOp::And, upper, 4);
    // Each has some bits from the lane's number, and the others from the element's.
    let mut mixed = |of_lane: u64, of_element: u64| {
        let bits = builder.int_with(IntOp::And, lane, of_lane);
        builder.int_with(IntOp::Or, bits, element & of_element)
    };
    let (row, column) = match format {
        Float::F16 => (mixed(0b11, 0), mixed(0, 0b111)),
        _ => (mixed(0b01, 0b10), mixed(0b010, 0b101)),
    };
    [builder.int(IntOp::Or, row, upper), column]
}

/// The lane of the `own` lane's pair that is in the quad of a `line`, at the low two bits of `member`.
fn holder(builder: &mut Builder, own: Scalar, line: Scalar, member: Scalar) -> Scalar {
    let fields = [(member, 0, 2), (own, 2, 2), (line, 2, 1)];
    let fields = fields.map(|(value, offset, bits)| builder.extract(value, offset, bits));
    builder.regroup(&fields, [32])[0]
}
