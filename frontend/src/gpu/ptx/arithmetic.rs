//! Integer arithmetic, logic and moves (9.7.1, 9.7.8 and 9.7.9).

use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp, Number};

use super::operands::{elements, pair};
use super::{
    Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, operands_of, unknown_form,
};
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
            _ if ty.bits() > 64 => return unknown_form(),
            ("add" | "sub" | "min" | "max", _) => self.packable(name, m, ty, sources)?,
            ("neg", _) => self.each_element(ty, counted(sources, 1)?, |builder, values| {
                let inverted = builder.not(values[0]);
                builder.int_with(IntOp::Add, inverted, 1)
            })?,
            _ if ty.count != 1 => return unknown_form(),
            ("mul" | "mad" | "mul24" | "mad24", _) => self.multiply(name, m, ty, sources)?,
            ("clmad", _) => {
                let [factors @ .., addend] = operands_of::<3>(sources)?;
                let op =
                    m.require(&[("lo", IntOp::CarrylessMul), ("hi", IntOp::CarrylessMulHigh)])?;
                let product = self.apply(op, ty.bits(), factors)?;
                let addend = self.read(addend, ty.bits())?;
                self.builder.int(IntOp::Xor, product, addend)
            }
            ("dp2a" | "dp4a", _) => self.dot_product(name == "dp2a", m, ty, sources)?,
            ("prmt" | "bfe" | "bfi" | "bfind" | "bmsk" | "szext" | "shf", _) => {
                self.bit_field(name, m, ty, sources)?
            }
            _ => self.integer(name, ty, sources)?,
        };
        self.write(dst, result)
    }

    fn integer(&mut self, name: &str, ty: PtxType, sources: &[Operand]) -> Lowered<Scalar> {
        let bits = ty.bits();
        let by_sign = |signed, unsigned| if ty.is_signed() { signed } else { unsigned };
        let (op, count) = match (name, sources) {
            ("div", _) => (by_sign(IntOp::DivSigned, IntOp::DivUnsigned), 2),
            ("rem", _) => (by_sign(IntOp::RemSigned, IntOp::RemUnsigned), 2),
            ("and", _) => (IntOp::And, 2),
            ("or", _) => (IntOp::Or, 2),
            ("xor", _) => (IntOp::Xor, 2),
            ("abs", _) => (IntOp::Abs, 1),
            ("popc", _) => (IntOp::PopCount, 1),
            ("clz", _) => (IntOp::LeadingZeros, 1),
            ("brev", _) => (IntOp::ReverseBits, 1),
            ("fns", _) if bits == 32 => (IntOp::FindNthSet, 3),
            ("cnot", [value]) => {
                let value = self.read(value, bits)?;
                return Ok(self.builder.compare_with(Comparison::Equal, value, 0));
            }
            ("sad", [_, _, addend]) => {
                let larger = by_sign(IntOp::MaxSigned, IntOp::MaxUnsigned);
                let smaller = by_sign(IntOp::MinSigned, IntOp::MinUnsigned);
                let larger = self.apply(larger, bits, &sources[..2])?;
                let smaller = self.apply(smaller, bits, &sources[..2])?;
                let distance = self.builder.int(IntOp::Sub, larger, smaller);
                let addend = self.read(addend, bits)?;
                return Ok(self.builder.int(IntOp::Add, distance, addend));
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
            ("not", [value]) => {
                let value = self.read(value, bits)?;
                return Ok(self.builder.not(value));
            }
            _ => return unknown_form(),
        };
        self.apply(op, bits, counted(sources, count)?)
    }

    /// With `.or` or `.and`, it also combines a predicate with whether the result has a bit set.
    pub(super) fn lop3(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.require(&[("b32", ())])?;
        let combine = m.choose(&[("and", IntOp::And), ("or", IntOp::Or)]);
        let operands = counted(operands, 5 + usize::from(combine.is_some()))?;
        let table = self.immediate(&operands[4])? as u8;
        let result = self.apply(IntOp::Lop3(table), 32, &operands[1..4])?;
        let Some(op) = combine else { return self.write(&operands[0], result) };
        let other = self.read(&operands[5], 1)?;
        let is_set = self.builder.compare_with(Comparison::NotEqual, result, 0);
        let holds = self.builder.int(op, is_set, other);
        let (word, predicate) = pair(&operands[0]);
        self.write(word, result)?;
        self.write(predicate, holds)
    }

    /// The instructions that also come in pairs of 16 bits and in fours of 8.
    fn packable(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        ty: PtxType,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let op = match (name, ty.is_signed()) {
            ("add", _) => IntOp::Add,
            ("sub", _) => IntOp::Sub,
            ("min", true) => IntOp::MinSigned,
            ("min", false) => IntOp::MinUnsigned,
            (_, true) => IntOp::MaxSigned,
            (_, false) => IntOp::MaxUnsigned,
        };
        let limits = (ty.bits() == 32 && m.take("sat")).then_some(ty.number);
        let rectifies = matches!(op, IntOp::MinSigned | IntOp::MaxSigned) && m.take("relu");
        self.each_element(ty, counted(sources, 2)?, |builder, values| {
            let result = builder.int_or_saturating(op, limits, values[0], values[1]);
            if rectifies { builder.int_with(IntOp::MaxSigned, result, 0) } else { result }
        })
    }

    /// Applies `rule` to each element of a packed type, or else to the one.
    pub(super) fn each_element(
        &mut self,
        ty: PtxType,
        sources: &[Operand],
        rule: impl Fn(&mut Builder, &[Scalar]) -> Scalar,
    ) -> Lowered<Scalar> {
        let sources = sources.iter().map(|source| self.read_typed(source, ty));
        let sources: Vec<Scalar> = sources.collect::<Lowered<_>>()?;
        let bits = ty.number.bits();
        let element = |at: u32| {
            let values: Vec<Scalar> = sources
                .iter()
                .map(|&source| self.builder.extract(source, at * bits, bits))
                .collect();
            rule(self.builder, &values)
        };
        let results: Vec<Scalar> = (0..ty.count).map(element).collect();
        let bits = results.iter().map(|result| result.bits).sum();
        Ok(self.builder.regroup(&results, [bits])[0])
    }

    /// `dp4a` multiplies bytes by bytes, and `dp2a` `halves` by two of the bytes.
    fn dot_product(
        &mut self,
        halves: bool,
        m: &mut Modifiers,
        ty: PtxType,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let other_type = m.ty()?;
        let (bits, skipped) =
            if halves { (16, m.require(&[("lo", 0), ("hi", 2)])?) } else { (8, 0) };
        let [a, b, c] = operands_of(sources)?;
        let (a, b, mut sum) = (self.read(a, 32)?, self.read(b, 32)?, self.read(c, 32)?);
        for at in 0..32 / bits {
            let a = self.builder.extract(a, at * bits, bits);
            let b = self.builder.extract(b, (at + skipped) * 8, 8);
            let a = self.builder.convert(a, ty.number, Number::Unsigned(32));
            let b = self.builder.convert(b, other_type.number, Number::Unsigned(32));
            let product = self.builder.int(IntOp::Mul, a, b);
            sum = self.builder.int(IntOp::Add, sum, product);
        }
        Ok(sum)
    }

    fn apply(&mut self, op: IntOp, bits: u32, sources: &[Operand]) -> Lowered<Scalar> {
        let values: Vec<Scalar> =
            sources.iter().map(|source| self.read(source, bits)).collect::<Lowered<_>>()?;
        Ok(self.builder.alu(AluOp::Int(op, bits as u8), bits, &values))
    }

    fn multiply(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        ty: PtxType,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let sources = counted(sources, 2 + usize::from(name.starts_with("mad")))?;
        let bits = ty.bits();
        let product = match m.take_any(&["lo", "hi", "wide"]) {
            Some(part) if name.ends_with("24") => {
                let [a, b] = [self.read(&sources[0], 24)?, self.read(&sources[1], 24)?]
                    .map(|factor| self.builder.convert(factor, ty.number, Number::Unsigned(64)));
                let whole = self.builder.int(IntOp::Mul, a, b);
                self.builder.extract(whole, if part == "hi" { 16 } else { 0 }, 32)
            }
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
        let limits =
            (product.bits == 32 && ty.is_signed() && m.take("sat")).then_some(Number::Signed(32));
        Ok(self.builder.int_or_saturating(IntOp::Add, limits, product, addend))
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

impl Builder {
    /// Saturates to the type `limits` if there is one, which has at most 32 bits.
    fn int_or_saturating(
        &mut self,
        op: IntOp,
        limits: Option<Number>,
        a: Scalar,
        b: Scalar,
    ) -> Scalar {
        let Some(number) = limits else { return self.int(op, a, b) };
        let wide = Number::Signed(2 * number.bits() as u8);
        let [a, b] = [a, b].map(|term| self.convert(term, number, wide));
        let exact = self.int(op, a, b);
        self.convert_saturating(exact, wide, number)
    }
}
