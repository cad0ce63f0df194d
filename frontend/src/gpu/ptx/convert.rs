//! `cvt` (9.7.9.21).

use tilesim_isa::gpu::alu::{AluOp, Comparison, Conversion, FloatOp, IntOp, Number};
use tilesim_isa::number::{Float, Overflow, Rounding, low_mask};

use super::arithmetic::counted;
use super::convert_packed::SCALED;
use super::float::Clamp;
use super::{Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, unknown_form};
use crate::ptx::Operand;

pub(super) const ROUNDINGS: [(&str, Rounding); 4] = [
    ("rn", Rounding::NearestEven),
    ("rz", Rounding::TowardZero),
    ("rm", Rounding::Down),
    ("rp", Rounding::Up),
];

const BLACKWELL_TYPES: [(&str, Float, u32); 9] = [
    ("e2m1x2", Float::E2m1, 2),
    ("e2m3x2", Float::E2m3, 2),
    ("e3m2x2", Float::E3m2, 2),
    ("ue8m0x2", Float::E8m0, 2),
    ("e2m1x4", Float::E2m1, 4),
    ("e2m3x4", Float::E2m3, 4),
    ("e3m2x4", Float::E3m2, 4),
    ("e4m3x4", Float::E4m3, 4),
    ("e5m2x4", Float::E5m2, 4),
];

pub(super) const SINGLE: Number = Number::Float(Float::F32);

/// What `cvt` does to each element.
#[derive(Clone, Copy)]
struct Rule {
    conversion: Conversion,
    to_integral: bool,
    to_tf32: bool,
    flushes: bool,
    clamp: Clamp,
}

impl Modifiers<'_> {
    pub(super) fn overflow(&mut self) -> Overflow {
        if self.take("satfinite") { Overflow::Saturate } else { Overflow::Ieee }
    }
}

impl Lowering<'_, '_> {
    pub(super) fn cvt(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        if m.take("pack") {
            return self.cvt_pack(m, operands);
        }
        if m.take("rs") {
            return self.cvt_stochastic(m, operands);
        }
        if m.has("s2f6x2") || m.has(SCALED) {
            return self.cvt_scaled(m, operands);
        }
        let to_tf32 = m.take("tf32");
        let to = if to_tf32 { PtxType { number: SINGLE, count: 1 } } else { self.cvt_type(m)? };
        let from = self.cvt_type(m)?;
        let integral =
            m.take_with(|part| ROUNDINGS.iter().find(|row| Some(row.0) == part.strip_suffix('i')));
        let rounding = match integral {
            Some(row) => row.1,
            None if to_tf32 && m.take("rna") => Rounding::NearestAway,
            None => m.choose(&ROUNDINGS).unwrap_or(Rounding::NearestEven),
        };
        let overflow = m.overflow();
        let rule = Rule {
            conversion: Conversion { from: from.number, to: to.number, rounding, overflow },
            to_integral: integral.is_some(),
            to_tf32,
            flushes: m.take("ftz"),
            clamp: m.clamp(),
        };
        let rounds_twice = rule.to_integral && matches!(to.number, Number::Float(_)) && from != to;
        if to.count < from.count || to.count > 2 || to.bits() > 64 || rounds_twice {
            return unknown_form();
        }
        let operands = counted(operands, 1 + (to.count / from.count) as usize)?;
        let sources = self.cvt_sources(&operands[1..], from)?;
        let convert = |source| {
            let result = self.builder.apply_conversion(rule, source);
            self.builder.resize(result, stored(to).number.bits())
        };
        let results: Vec<Scalar> = sources.into_iter().map(convert).collect();
        self.write_parts(&operands[0], &results, stored(to))
    }

    /// The elements of all the sources, from the lowest up. The first source has the highest.
    pub(super) fn cvt_sources(&mut self, sources: &[Operand], ty: PtxType) -> Lowered<Vec<Scalar>> {
        let ty = stored(ty);
        let widths = (0..sources.len() as u32 * ty.count).map(|_| ty.number.bits());
        let values = sources.iter().rev().map(|source| self.read_typed(source, ty));
        let values: Vec<Scalar> = values.collect::<Lowered<_>>()?;
        Ok(self.builder.regroup(&values, widths))
    }

    pub(super) fn cvt_type(&self, m: &mut Modifiers) -> Lowered<PtxType> {
        let named = |name| match BLACKWELL_TYPES.iter().find(|row| row.0 == name) {
            Some(&(_, format, count)) => Some(PtxType { number: Number::Float(format), count }),
            None if name == "s2f6x2" => Some(PtxType { number: Number::Signed(8), count: 2 }),
            None => PtxType::named(name),
        };
        m.take_with(named).map_or_else(unknown_form, Ok)
    }
}

/// A 6-bit float takes up a byte.
pub(super) fn stored(ty: PtxType) -> PtxType {
    if ty.number.bits() == 6 { PtxType { number: Number::Unsigned(8), ..ty } } else { ty }
}

impl Builder {
    fn apply_conversion(&mut self, rule: Rule, mut value: Scalar) -> Scalar {
        let Conversion { from, to, rounding, overflow } = rule.conversion;
        if let Number::Float(format) = from {
            // Measured: the conversion to f16 ignores `.ftz`.
            let flushes = rule.flushes && from == SINGLE && to != Number::Float(Float::F16);
            value = self.flush_if(flushes, format, value);
            if to == Number::Float(Float::E8m0) {
                value = self.float(FloatOp::Abs, format, &[value]);
            }
            // This comes first, since a format without NaN would lose one.
            if let Clamp::Rectify = rule.clamp {
                value = self.clamp(rule.clamp, format, value);
            }
        }
        let is_plain = !rule.flushes
            && !rule.to_integral
            && !rule.to_tf32
            && matches!(rule.clamp, Clamp::None);
        let op = match (from, to) {
            // `ptxas` makes a move of this, which keeps a NaN's bits.
            (Number::Float(Float::F32 | Float::F64), _) if is_plain && from == to => return value,
            _ if rule.to_tf32 => AluOp::ToTf32(rounding, overflow),
            (_, Number::Float(format)) if rule.to_integral => {
                AluOp::Float(FloatOp::ToIntegral(rounding), format)
            }
            (Number::Float(_), _) | (_, Number::Float(_)) => AluOp::Convert(rule.conversion),
            _ if matches!(rule.clamp, Clamp::None) => return self.convert(value, from, to),
            _ => return self.convert_saturating(value, from, to),
        };
        let mut result = self.alu(op, to.bits(), &[value]);
        if rule.flushes && (from, to) == (Number::Float(Float::F64), SINGLE) {
            // A result is tiny if it would be so with no lower limit on the exponent.
            let doubled = self.float(FloatOp::Add, Float::F64, &[value, value]);
            let doubled = self.alu(op, 32, &[doubled]);
            let exponent = self.int_with(IntOp::And, doubled, 0x7f00_0000);
            let is_tiny = self.compare_with(Comparison::Equal, exponent, 0);
            let zero = self.int_with(IntOp::And, result, Float::F32.sign_bit());
            result = self.select(is_tiny, zero, result);
        }
        match (to, rule.clamp) {
            (Number::Float(format), Clamp::Saturate) => self.clamp(rule.clamp, format, result),
            _ => self.flush_if(rule.flushes && to == SINGLE, Float::F32, result),
        }
    }

    /// Between integer types.
    pub(super) fn convert_saturating(&mut self, value: Scalar, from: Number, to: Number) -> Scalar {
        let largest = |number: Number| match number {
            Number::Signed(bits) => low_mask(u32::from(bits) - 1),
            _ => low_mask(number.bits()),
        };
        let limit = largest(from).min(largest(to));
        let clamped = match from {
            Number::Signed(_) => {
                let least = if let Number::Signed(_) = to { !limit } else { 0 };
                let raised = self.int_with(IntOp::MaxSigned, value, least);
                self.int_with(IntOp::MinSigned, raised, limit)
            }
            _ => self.int_with(IntOp::MinUnsigned, value, limit),
        };
        self.convert(clamped, from, to)
    }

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
