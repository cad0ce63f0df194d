//! `cvt` (9.7.9.21).

use tilesim_isa::gpu::alu::{AluOp, Conversion, FloatOp, Number};
use tilesim_isa::number::{Overflow, Rounding};

use super::arithmetic::counted;
use super::{Builder, Lowered, Lowering, Modifiers, Scalar, unknown_form};
use crate::ptx::Operand;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("rn", Rounding::NearestEven),
    ("rz", Rounding::TowardZero),
    ("rm", Rounding::Down),
    ("rp", Rounding::Up),
];

impl Lowering<'_, '_> {
    pub(super) fn cvt(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (to, from) = (m.ty()?, m.ty()?);
        let integral =
            m.take_with(|part| ROUNDINGS.iter().find(|row| Some(row.0) == part.strip_suffix('i')));
        let integral = integral.map(|row| row.1);
        let rounding = integral.or_else(|| m.choose(&ROUNDINGS)).unwrap_or(Rounding::NearestEven);
        let overflow = if m.take("satfinite") { Overflow::Saturate } else { Overflow::Ieee };
        if to.count < from.count || to.bits() > 64 {
            return unknown_form();
        }
        let operands = counted(operands, 1 + (to.count / from.count) as usize)?;
        // Of two sources, the first makes the upper half.
        let sources = operands[1..].iter().rev().map(|source| self.read_typed(source, from));
        let sources: Vec<Scalar> = sources.collect::<Lowered<_>>()?;
        let sources = self.builder.regroup(&sources, (0..to.count).map(|_| from.number.bits()));
        let op = match (from.number, to.number, integral) {
            (Number::Float(from), Number::Float(to), Some(rounding)) if from == to => {
                Some(AluOp::Float(FloatOp::ToIntegral(rounding), to))
            }
            (_, Number::Float(_), Some(_)) => return unknown_form(),
            (from @ Number::Float(_), to, _) | (from, to @ Number::Float(_), _) => {
                Some(AluOp::Convert(Conversion { from, to, rounding, overflow }))
            }
            _ => None,
        };
        let convert = |source| match op {
            Some(op) => self.builder.alu(op, to.number.bits(), &[source]),
            None => self.builder.convert(source, from.number, to.number),
        };
        let results: Vec<Scalar> = sources.into_iter().map(convert).collect();
        self.write_parts(&operands[0], &results, to)
    }
}

impl Builder {
    /// Converts as C does: a float result is the nearest, and an integer one is truncated.
    pub fn convert(&mut self, value: Scalar, from: Number, to: Number) -> Scalar {
        let rounding = match (from, to) {
            (_, Number::Float(_)) => Rounding::NearestEven,
            (Number::Float(_), _) => Rounding::TowardZero,
            (Number::Signed(_), _) => return self.resize_signed(value, to.bits()),
            (Number::Unsigned(_), _) => return self.resize(value, to.bits()),
        };
        self.alu(
            AluOp::Convert(Conversion { rounding, ..Conversion::nearest(from, to) }),
            to.bits(),
            &[value],
        )
    }
}
