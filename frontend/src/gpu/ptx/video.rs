//! The video instructions (9.7.18), spelt in integers that are wide enough to be exact.

use tilesim_isa::gpu::alu::{IntOp, Number};

use super::{Builder, Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

const SIGNS: [(&str, bool); 2] = [("s32", true), ("u32", false)];
const SECONDARY: [(&str, IntOp); 3] =
    [("add", IntOp::Add), ("min", IntOp::MinSigned), ("max", IntOp::MaxSigned)];

/// The primary operation, on signed values.
#[derive(Clone, Copy)]
enum Primary<'p> {
    Plain(IntOp),
    Distance,
    /// A half rounds away from zero.
    Average,
    /// With what limits the amount.
    Shift(IntOp, (IntOp, u64)),
    Compare(&'p str),
}

/// What the opcode says, except for `vmad`.
#[derive(Clone, Copy)]
struct Form<'p> {
    primary: Primary<'p>,
    /// Whether `d`, `a` and `b` are signed.
    signs: [bool; 3],
    saturates: bool,
    secondary: Option<IntOp>,
}

impl Lowering<'_, '_> {
    pub(super) fn video(&mut self, name: &str, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        if name == "vmad" {
            return self.vmad(m, operands);
        }
        let (stem, lanes) = match (name.strip_suffix('2'), name.strip_suffix('4')) {
            (Some(stem), _) => (stem, 2),
            (_, Some(stem)) => (stem, 4),
            _ => (name, 1),
        };
        let primary = match stem {
            "vadd" => Primary::Plain(IntOp::Add),
            "vsub" => Primary::Plain(IntOp::Sub),
            "vmin" => Primary::Plain(IntOp::MinSigned),
            "vmax" => Primary::Plain(IntOp::MaxSigned),
            "vabsdiff" => Primary::Distance,
            "vavrg" => Primary::Average,
            "vset" => Primary::Compare(m.relation()),
            "vshl" | "vshr" => Primary::Shift(
                if stem == "vshl" { IntOp::ShiftLeft } else { IntOp::ShiftRightSigned },
                m.require(&[("wrap", (IntOp::And, 31)), ("clamp", (IntOp::MinUnsigned, 32))])?,
            ),
            _ => return unknown_form(),
        };
        let signs = [stem != "vset" && m.require(&SIGNS)?, m.require(&SIGNS)?, m.require(&SIGNS)?];
        let form =
            Form { primary, signs, saturates: m.take("sat"), secondary: m.choose(&SECONDARY) };
        match lanes {
            1 => self.scalar_video(form, operands),
            _ => self.simd_video(form, lanes, operands),
        }
    }

    fn scalar_video(&mut self, form: Form, operands: &[Operand]) -> Lowered {
        let [dst, a, b, rest @ ..] = operands else { return invalid("wrong number of operands") };
        let (dst, selector) = unselected(dst);
        let (offset, bits) = field(selector)?;
        let a = self.read_field(a, form.signs[1])?;
        let b = self.read_field(b, form.signs[2])?;
        let mut result = self.builder.primary(form, bits, a, b)?;
        if form.secondary.is_some() || selector.is_some() || !rest.is_empty() {
            let c = self.read(&operands_of::<1>(rest)?[0], 32)?;
            if let Some(op) = form.secondary {
                let c = self.builder.extend(c, form.signs[0], 64);
                result = self.builder.int(op, result, c);
            }
            if selector.is_some() {
                let mut parts = self.builder.regroup(&[c], (0..32 / bits).map(|_| bits));
                parts[(offset / bits) as usize] = self.builder.resize(result, bits);
                result = self.builder.regroup(&parts, [32])[0];
            }
        }
        let result = self.builder.resize(result, 32);
        self.write(dst, result)
    }

    fn simd_video(&mut self, form: Form, lanes: u32, operands: &[Operand]) -> Lowered {
        let [dst, a, b, c] = operands_of(operands)?;
        let [(dst, mask), (a, a_selector), (b, b_selector)] = [dst, a, b].map(unselected);
        let bits = 32 / lanes;
        let written = positions(mask, bits, lanes)?.unwrap_or_else(|| (0..lanes).collect());
        let sources = [self.read(a, 32)?, self.read(b, 32)?];
        let pool = self.builder.regroup(&sources, (0..2 * lanes).map(|_| bits));
        let picks = |selector, first| match positions(selector, bits, 2 * lanes)? {
            None => Ok((first..first + lanes).collect()),
            Some(picks) if picks.len() == lanes as usize => Ok(picks),
            Some(_) => invalid(format!("a source's selector must have {lanes} digits")),
        };
        let picks: [Vec<u32>; 2] = [picks(a_selector, 0)?, picks(b_selector, lanes)?];
        let mut sum = self.read(c, 32)?;
        let mut merged = self.builder.regroup(&[sum], (0..lanes).map(|_| bits));
        for lane in written.into_iter().map(|lane| lane as usize) {
            let [a, b] = [0, 1].map(|side| {
                self.builder.extend(pool[picks[side][lane] as usize], form.signs[1 + side], 32)
            });
            let result = self.builder.primary(form, bits, a, b)?;
            match form.secondary {
                Some(IntOp::Add) => sum = self.builder.int(IntOp::Add, sum, result),
                Some(_) => return unknown_form(),
                None => merged[lane] = self.builder.resize(result, bits),
            }
        }
        let result =
            if form.secondary.is_some() { sum } else { self.builder.regroup(&merged, [32])[0] };
        self.write(dst, result)
    }

    /// The type of `d` has no effect: the result is signed if anything is signed or negated.
    fn vmad(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let [_, is_a_signed, is_b_signed] =
            [m.require(&SIGNS)?, m.require(&SIGNS)?, m.require(&SIGNS)?];
        let (plus_one, saturates) = (m.take("po"), m.take("sat"));
        let shift = m.choose(&[("shr7", 7), ("shr15", 15)]).unwrap_or(0);
        let [dst, a, b, c] = operands_of(operands)?;
        let [(a, negates_a), (b, negates_b), (c, negates_c)] =
            [a, b, c].map(|source| match source {
                Operand::Negated(inner) => (&**inner, true),
                plain => (plain, false),
            });
        let negates_product = negates_a != negates_b;
        let is_signed = is_a_signed || is_b_signed || negates_product || negates_c;
        let (a, b) = (self.read_field(a, is_a_signed)?, self.read_field(b, is_b_signed)?);
        let c = self.read(c, 32)?;
        let builder = &mut *self.builder;
        let mut product = builder.int(IntOp::Mul, a, b);
        if saturates && is_signed && !is_a_signed && !is_b_signed {
            // This leaves room for a sign. What it lowers saturates anyway.
            product = builder.int_with(IntOp::MinUnsigned, product, 1 << 62);
        }
        let mut sum = builder.constant(plus_one.into(), 64);
        for (term, negates) in
            [(product, negates_product), (builder.extend(c, is_signed, 64), negates_c)]
        {
            sum = builder.int(if negates { IntOp::Sub } else { IntOp::Add }, sum, term);
        }
        let right = if is_signed { IntOp::ShiftRightSigned } else { IntOp::ShiftRightUnsigned };
        let scaled = builder.int_with(right, sum, shift);
        let result = match saturates {
            true => {
                builder.convert_saturating(scaled, integer(is_signed, 64), integer(is_signed, 32))
            }
            false => builder.resize(scaled, 32),
        };
        self.write(dst, result)
    }

    /// The selected part of a scalar instruction's source, extended to 64 bits.
    fn read_field(&mut self, operand: &Operand, is_signed: bool) -> Lowered<Scalar> {
        let (register, selector) = unselected(operand);
        let ((offset, bits), word) = (field(selector)?, self.read(register, 32)?);
        let part = self.builder.extract(word, offset, bits);
        Ok(self.builder.extend(part, is_signed, 64))
    }
}

impl Builder {
    fn extend(&mut self, value: Scalar, is_signed: bool, bits: u32) -> Scalar {
        if is_signed { self.resize_signed(value, bits) } else { self.resize(value, bits) }
    }

    /// As wide as `a`. If the form saturates, it does so to a number of `bits` bits.
    fn primary(&mut self, form: Form, bits: u32, a: Scalar, b: Scalar) -> Lowered<Scalar> {
        let exact = match form.primary {
            Primary::Plain(op) => self.int(op, a, b),
            Primary::Distance => {
                let difference = self.int(IntOp::Sub, a, b);
                self.int(IntOp::Abs, difference, difference)
            }
            Primary::Average => {
                let sum = self.int(IntOp::Add, a, b);
                let sign = self.int_with(IntOp::ShiftRightSigned, sum, u64::from(a.bits - 1));
                let raised = self.int_with(IntOp::Add, sum, 1);
                let raised = self.int(IntOp::Add, raised, sign);
                self.int_with(IntOp::ShiftRightSigned, raised, 1)
            }
            Primary::Shift(op, (limiter, limit)) => {
                let amount = self.int_with(limiter, b, limit);
                let shifted = self.int(op, a, amount);
                let sees_top = form.saturates || form.secondary.is_some_and(|op| op != IntOp::Add);
                if op == IntOp::ShiftLeft && sees_top {
                    // The manual's result has 34 bits, and it does not say what becomes of more.
                    self.stand_ins.mark("vshl with .sat, .min or .max", self.site);
                    self.int_with(IntOp::SignExtend(34), shifted, 0)
                } else {
                    shifted
                }
            }
            Primary::Compare(relation) => match self.compare_named(relation, true, a, b) {
                Some(holds) => self.resize(holds, a.bits),
                None => return unknown_form(),
            },
        };
        if !form.saturates {
            return Ok(exact);
        }
        let (from, to) = (integer(true, a.bits), integer(form.signs[0], bits));
        let clamped = self.convert_saturating(exact, from, to);
        Ok(self.extend(clamped, form.signs[0], a.bits))
    }
}

fn integer(is_signed: bool, bits: u32) -> Number {
    if is_signed { Number::Signed(bits as u8) } else { Number::Unsigned(bits as u8) }
}

fn unselected(operand: &Operand) -> (&Operand, Option<&str>) {
    match operand {
        Operand::Selected(register, selector) => (register, Some(selector)),
        whole => (whole, None),
    }
}

/// The offset and the width of what a scalar instruction's selector names.
fn field(selector: Option<&str>) -> Lowered<(u32, u32)> {
    let bits = if selector.is_some_and(|it| it.starts_with('b')) { 8 } else { 16 };
    match positions(selector, bits, 32 / bits)?.as_deref() {
        None => Ok((0, 32)),
        Some([position]) => Ok((position * bits, bits)),
        Some(_) => invalid("a selector must have one digit"),
    }
}

/// A selector's digits from the last to the first. Each is one of `count` parts of `bits` bits.
fn positions(selector: Option<&str>, bits: u32, count: u32) -> Lowered<Option<Vec<u32>>> {
    let Some(selector) = selector else { return Ok(None) };
    let digits = selector.strip_prefix(if bits == 8 { 'b' } else { 'h' });
    match digits.and_then(|it| it.chars().rev().map(|digit| digit.to_digit(count)).collect()) {
        None => invalid(format!("the selector `.{selector}` does not fit")),
        positions => Ok(positions),
    }
}
