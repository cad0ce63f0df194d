//! Arithmetic, logic, comparison and moves (9.7.1 to 9.7.9).

use tilesim_isa::gpu::alu::{AluOp, Comparison, FloatOp, IntOp, Number, Relations};
use tilesim_isa::number::Float;

use super::operands::{elements, pair};
use super::{Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn arithmetic(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let ty = m.ty()?;
        let Some((dst, sources)) = operands.split_first() else { return unknown_form() };
        let result = match (name, ty.number) {
            ("selp", _) => {
                let [a, b, predicate] = operands_of(sources)?;
                let (a, b) = (self.read_typed(a, ty)?, self.read_typed(b, ty)?);
                let predicate = self.read(predicate, 1)?;
                self.builder.select(predicate, a, b)
            }
            (_, Number::Float(format)) => self.float(name, m, ty, format, sources)?,
            _ if ty.count != 1 => return unknown_form(),
            ("mul" | "mad", _) => self.multiply(name == "mad", m, ty, sources)?,
            _ => self.integer(name, ty, sources)?,
        };
        self.write(dst, result)
    }

    fn integer(&mut self, name: &str, ty: PtxType, sources: &[Operand]) -> Lowered<Scalar> {
        let bits = ty.bits();
        let by_sign = |signed, unsigned| if ty.is_signed() { signed } else { unsigned };
        let (op, count) = match (name, sources) {
            ("add", _) => (IntOp::Add, 2),
            ("sub", _) => (IntOp::Sub, 2),
            ("div", _) => (by_sign(IntOp::DivSigned, IntOp::DivUnsigned), 2),
            ("rem", _) => (by_sign(IntOp::RemSigned, IntOp::RemUnsigned), 2),
            ("min", _) => (by_sign(IntOp::MinSigned, IntOp::MinUnsigned), 2),
            ("max", _) => (by_sign(IntOp::MaxSigned, IntOp::MaxUnsigned), 2),
            ("and", _) => (IntOp::And, 2),
            ("or", _) => (IntOp::Or, 2),
            ("xor", _) => (IntOp::Xor, 2),
            ("abs", _) => (IntOp::Abs, 1),
            ("popc", _) => (IntOp::PopCount, 1),
            ("clz", _) => (IntOp::LeadingZeros, 1),
            ("prmt", _) if bits == 32 => (IntOp::Permute, 3),
            ("lop3", [rest @ .., table]) if rest.len() == 3 => {
                let op = IntOp::Lop3(self.small_immediate(table)?);
                return self.apply(op, bits, rest);
            }
            ("shl" | "shr", [value, amount]) => {
                let right = by_sign(IntOp::ShiftRightSigned, IntOp::ShiftRightUnsigned);
                let (value, amount) = (self.read(value, bits)?, self.read(amount, 32)?);
                return Ok(self.builder.int(
                    if name == "shl" { IntOp::ShiftLeft } else { right },
                    value,
                    amount,
                ));
            }
            ("not" | "neg", [value]) => {
                let value = self.read(value, bits)?;
                let inverted = self.builder.not(value);
                return Ok(self.builder.int_with(IntOp::Add, inverted, (name == "neg").into()));
            }
            _ => return unknown_form(),
        };
        self.apply(op, bits, counted(sources, count)?)
    }

    fn apply(&mut self, op: IntOp, bits: u32, sources: &[Operand]) -> Lowered<Scalar> {
        let values: Vec<Scalar> =
            sources.iter().map(|source| self.read(source, bits)).collect::<Lowered<_>>()?;
        Ok(self.builder.alu(AluOp::Int(op, bits as u8), bits, &values))
    }

    fn multiply(
        &mut self,
        adds: bool,
        m: &mut Modifiers,
        ty: PtxType,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let sources = counted(sources, 2 + usize::from(adds))?;
        let bits = ty.bits();
        let product = match m.take_any(&["lo", "hi", "wide"]) {
            Some("lo") => self.apply(IntOp::Mul, bits, &sources[..2])?,
            Some("hi") if ty.is_signed() => {
                self.apply(IntOp::MulHighSigned, bits, &sources[..2])?
            }
            Some("hi") => self.apply(IntOp::MulHighUnsigned, bits, &sources[..2])?,
            Some(_) if bits <= 32 => {
                let [a, b] =
                    [self.read(&sources[0], bits)?, self.read(&sources[1], bits)?].map(|factor| {
                        self.builder.convert(factor, ty.number, Number::Unsigned(2 * bits as u8))
                    });
                self.builder.int(IntOp::Mul, a, b)
            }
            _ => return unknown_form(),
        };
        let Some(addend) = sources.get(2) else { return Ok(product) };
        let addend = self.read(addend, product.bits)?;
        Ok(self.builder.int(IntOp::Add, product, addend))
    }

    fn float(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        ty: PtxType,
        format: Float,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        m.take("rn");
        let (op, count) = match name {
            "add" => (FloatOp::Add, 2),
            "sub" => (FloatOp::Sub, 2),
            "mul" => (FloatOp::Mul, 2),
            "div" => (FloatOp::Div, 2),
            "fma" | "mad" => (FloatOp::Fma, 3),
            "sqrt" => (FloatOp::Sqrt, 1),
            "neg" => (FloatOp::Neg, 1),
            "abs" => (FloatOp::Abs, 1),
            "min" if sources.len() == 2 => (FloatOp::Min { keeps_nan: m.take("NaN") }, 2),
            "max" if sources.len() == 2 => (FloatOp::Max { keeps_nan: m.take("NaN") }, 2),
            _ => return unknown_form(),
        };
        let sources = counted(sources, count)?.iter().map(|source| self.read_typed(source, ty));
        let sources: Vec<Scalar> = sources.collect::<Lowered<_>>()?;
        let bits = format.bits();
        let mut results = Vec::new();
        for half in 0..ty.count {
            let values: Vec<Scalar> = sources
                .iter()
                .map(|source| self.builder.extract(*source, half * bits, bits))
                .collect();
            results.push(self.builder.alu(AluOp::Float(op, format), bits, &values));
        }
        Ok(self.builder.regroup(&results, [ty.bits()])[0])
    }

    pub(super) fn setp(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let relation = m.verb();
        let combine = m.choose(&[("and", IntOp::And), ("or", IntOp::Or), ("xor", IntOp::Xor)]);
        let ty = m.ty()?;
        let operands = counted(operands, 3 + usize::from(combine.is_some()))?;
        let (a, b) = (self.read_typed(&operands[1], ty)?, self.read_typed(&operands[2], ty)?);
        let holds = match ty.number {
            _ if ty.count != 1 => None,
            Number::Float(format) => Relations::named(relation).map(|relations| {
                self.builder.alu(AluOp::FloatCompare(relations, format), 1, &[a, b])
            }),
            _ => self.builder.compare_named(relation, ty.is_signed(), a, b),
        };
        let Some(holds) = holds else { return unknown_form() };
        let mut results = [holds, self.builder.not(holds)];
        if let Some(op) = combine {
            let other = self.read(&operands[3], 1)?;
            results = results.map(|result| self.builder.int(op, result, other));
        }
        let (first, second) = pair(&operands[0]);
        self.write(first, results[0])?;
        self.write(second, results[1])
    }

    /// Besides copying, `mov` packs a vector into a register and unpacks one (9.7.9.4).
    pub(super) fn mov(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let ty = m.ty()?;
        let [dst, src] = operands_of(operands)?;
        let part_type = |operand| match elements(operand).len() as u32 {
            1 => Ok(ty),
            count @ (2 | 4) if ty.bits() >= 8 * count => {
                Ok(PtxType { number: Number::Unsigned((ty.bits() / count) as u8), count: 1 })
            }
            count => invalid(format!("cannot split the value into {count} parts")),
        };
        let parts = self.read_parts(src, part_type(src)?)?;
        self.write_parts(dst, &parts, part_type(dst)?)
    }
}

pub(super) fn counted(operands: &[Operand], count: usize) -> Lowered<&[Operand]> {
    if operands.len() == count { Ok(operands) } else { invalid("wrong number of operands") }
}

impl super::Builder {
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
