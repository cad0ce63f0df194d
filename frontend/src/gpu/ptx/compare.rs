//! Comparison and selection (9.7.6 and 9.7.7), and `testp`.

use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp, Number, Relations};
use tilesim_isa::number::{Float, low_mask};

use super::arithmetic::counted;
use super::operands::pair;
use super::{Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, operands_of, unknown_form};
use crate::ptx::Operand;

impl<'p> Modifiers<'p> {
    /// A comparison's name, such as `ge`, wherever it stands. It is empty if there is none.
    pub(super) fn relation(&mut self) -> &'p str {
        let is_one =
            |part| matches!(part, "lo" | "ls" | "hi" | "hs") || Relations::named(part).is_some();
        self.take_with(|part| is_one(part).then_some(part)).unwrap_or_default()
    }
}

impl Lowering<'_, '_> {
    /// `setp` gives predicates, and `set` numbers.
    pub(super) fn set_from_comparison(
        &mut self,
        gives_predicates: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let relation = m.relation();
        let combine = m.choose(&[("and", IntOp::And), ("or", IntOp::Or), ("xor", IntOp::Xor)]);
        let result_type = if gives_predicates { None } else { Some(m.ty()?) };
        let (ty, flushes) = (m.ty()?, m.take("ftz"));
        let operands = counted(operands, 3 + usize::from(combine.is_some()))?;
        let sides = [self.read_typed(&operands[1], ty)?, self.read_typed(&operands[2], ty)?];
        let (bits, mut results) = (ty.number.bits(), Vec::new());
        for at in 0..ty.count {
            let [a, b] = sides.map(|side| self.builder.extract(side, at * bits, bits));
            results.push(self.relate(relation, ty, flushes, a, b)?);
        }
        if let [holds] = results[..] {
            results.push(self.builder.not(holds));
        }
        if let Some(op) = combine {
            let other = self.read(&operands[3], 1)?;
            results.iter_mut().for_each(|result| *result = self.builder.int(op, *result, other));
        }
        let Some(result_type) = result_type else {
            let (first, second) = pair(&operands[0]);
            self.write(first, results[0])?;
            return self.write(second, results[1]);
        };
        let (truth, bits) = match result_type.number {
            Number::Float(format) => (format.encode(1.0), format.bits()),
            _ => (u64::MAX, result_type.bits().min(64) / ty.count),
        };
        let [truth, zero] = [truth, 0].map(|value| self.builder.constant(value, bits));
        results.truncate(ty.count as usize);
        results.iter_mut().for_each(|result| *result = self.builder.select(*result, truth, zero));
        self.write_parts(&operands[0], &results, result_type)
    }

    fn relate(
        &mut self,
        relation: &str,
        ty: PtxType,
        flushes: bool,
        a: Scalar,
        b: Scalar,
    ) -> Lowered<Scalar> {
        let holds = match ty.number {
            Number::Float(format) => Relations::named(relation).map(|relations| {
                let sides = [a, b].map(|side| self.builder.flush_if(flushes, format, side));
                self.builder.alu(AluOp::FloatCompare(relations, format), 1, &sides)
            }),
            _ => self.builder.compare_named(relation, ty.is_signed(), a, b),
        };
        holds.map_or_else(unknown_form, Ok)
    }

    pub(super) fn slct(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (ty, test_type, flushes) = (m.ty()?, m.ty()?, m.take("ftz"));
        let [dst, a, b, test] = operands_of(operands)?;
        let (a, b) = (self.read_typed(a, ty)?, self.read_typed(b, ty)?);
        let test = self.read_typed(test, test_type)?;
        let zero = self.builder.constant(0, test.bits);
        let takes_a = self.relate("ge", test_type, flushes, test, zero)?;
        let chosen = self.builder.select(takes_a, a, b);
        self.write(dst, chosen)
    }

    pub(super) fn testp(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (ty, class) = (m.ty()?, m.verb());
        let Number::Float(format @ (Float::F32 | Float::F64)) = ty.number else {
            return unknown_form();
        };
        let (normal, infinity) = (1 << format.fields().1, format.max_finite() + 1);
        let sizes = match class {
            "finite" | "normal" => 0..infinity,
            "infinite" => infinity..infinity + 1,
            "number" => 0..infinity + 1,
            "notanumber" => infinity + 1..low_mask(format.bits()),
            "subnormal" => 1..normal,
            _ => return unknown_form(),
        };
        let [dst, value] = operands_of(operands)?;
        let value = self.read_typed(value, ty)?;
        let size = self.builder.int_with(IntOp::And, value, !format.sign_bit());
        let mut is_within = |sizes: std::ops::Range<u64>| {
            let [below_start, below_end] = [sizes.start, sizes.end]
                .map(|limit| self.builder.compare_with(Comparison::LessUnsigned, size, limit));
            self.builder.int(IntOp::Xor, below_start, below_end)
        };
        // Zero counts as normal.
        let (within, excepted) = (is_within(sizes), is_within(1..normal));
        let holds = match class {
            "normal" => self.builder.int(IntOp::Xor, within, excepted),
            _ => within,
        };
        self.write(dst, holds)
    }
}

impl Builder {
    /// Compares integers by one of `setp`'s names, such as `ge`.
    pub fn compare_named(
        &mut self,
        relation: &str,
        signed: bool,
        a: Scalar,
        b: Scalar,
    ) -> Option<Scalar> {
        let less = if signed { Comparison::LessSigned } else { Comparison::LessUnsigned };
        let at_most = if signed { Comparison::AtMostSigned } else { Comparison::AtMostUnsigned };
        Some(match relation {
            "eq" => self.compare(Comparison::Equal, a, b),
            "ne" => self.compare(Comparison::NotEqual, a, b),
            "lt" | "lo" => self.compare(less, a, b),
            "le" | "ls" => self.compare(at_most, a, b),
            "gt" | "hi" => self.compare(less, b, a),
            "ge" | "hs" => self.compare(at_most, b, a),
            _ => return None,
        })
    }
}
