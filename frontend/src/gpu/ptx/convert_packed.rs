//! The conversions that pack with more than a rounding: `cvt.pack` (9.7.9.22), and `cvt` with
//! random bits or with scales (9.7.9.21).

use tilesim_isa::gpu::alu::{AluOp, Conversion, FloatOp, IntOp, Number};
use tilesim_isa::number::Float;

use super::arithmetic::counted;
use super::convert::{SINGLE, stored};
use super::operands::vector_of;
use super::{Builder, Lowered, Lowering, Modifiers, Scalar, unknown_form};
use crate::ptx::Operand;

pub(super) const SCALED: &str = "scaled::n2::ue8m0";
/// Two scales of 1.
const UNSCALED: Operand = Operand::Integer(0x7f7f);
/// s2f6 is a signed byte, which counts so many steps to 1.
const FIXED_POINT_STEPS: f64 = 64.0;

impl Lowering<'_, '_> {
    pub(super) fn cvt_pack(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sat", "s32", "b32"]);
        let to = match m.verb().split_at_checked(1).map(|(sign, bits)| (sign, bits.parse())) {
            Some(("s", Ok(bits @ (2 | 4 | 8 | 16)))) => Number::Signed(bits),
            Some(("u", Ok(bits @ (2 | 4 | 8 | 16)))) => Number::Unsigned(bits),
            _ => return unknown_form(),
        };
        let operands = counted(operands, if to.bits() == 16 { 3 } else { 4 })?;
        let mut parts = Vec::new();
        for source in operands[1..3].iter().rev() {
            let value = self.read(source, 32)?;
            parts.push(self.builder.convert_saturating(value, Number::Signed(32), to));
        }
        parts.extend(operands.get(3).map(|rest| self.read(rest, 32)).transpose()?);
        let packed = self.builder.regroup(&parts, [32])[0];
        self.write(&operands[0], packed)
    }

    /// `cvt.rs`
    pub(super) fn cvt_stochastic(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (to, from) = (self.cvt_type(m)?, self.cvt_type(m)?);
        let (Number::Float(format), SINGLE, 1) = (to.number, from.number, from.count) else {
            return unknown_form();
        };
        let sources = match (to.count, format.bits()) {
            (2, 16) => &counted(operands, 4)?[1..3],
            (4, ..=8) => vector_of(&counted(operands, 3)?[1], 4)?,
            _ => return unknown_form(),
        };
        let (op, clamp) = (AluOp::Stochastic(format, m.overflow()), m.clamp());
        let values = self.cvt_sources(sources, from)?;
        let random = self.read(&operands[operands.len() - 1], 32)?;
        let shares = self.builder.random_shares(format, random);
        let narrow = |(value, share)| {
            let value = self.builder.clamp(clamp, Float::F32, value);
            let result = self.builder.alu(op, format.bits(), &[value, share]);
            self.builder.resize(result, stored(to).number.bits())
        };
        let results: Vec<Scalar> = values.into_iter().zip(shares).map(narrow).collect();
        self.write_parts(&operands[0], &results, stored(to))
    }

    /// To s2f6, which divides each element by its scale, or to bf16, which multiplies. f32 holds
    /// every quotient and product exactly that the result has the range for.
    pub(super) fn cvt_scaled(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.require(&[("rn", ())])?;
        let (to, from, is_scaled) = (self.cvt_type(m)?, self.cvt_type(m)?, m.take(SCALED));
        let (overflow, clamp) = (m.overflow(), m.clamp());
        let narrows = match (to.number, from.number) {
            _ if to.count != 2 || from.count > 2 => return unknown_form(),
            (Number::Signed(8), SINGLE | Number::Float(Float::Bf16)) => true,
            (Number::Float(Float::Bf16), from) if from.bits() <= 8 => false,
            _ => return unknown_form(),
        };
        let end = 1 + (to.count / from.count) as usize;
        let operands = counted(operands, end + usize::from(is_scaled))?;
        let values = self.cvt_sources(&operands[1..end], from)?;
        let scales = self.read(operands.get(end).unwrap_or(&UNSCALED), 16)?;
        let (builder, format) = (&mut *self.builder, Float::F32);
        let convert = |(mut value, offset)| {
            let scale = builder.extract(scales, offset, 8);
            let scale = builder.convert(scale, Number::Float(Float::E8m0), SINGLE);
            if from.number != SINGLE {
                value = builder.convert(value, from.number, SINGLE);
            }
            if from.number == Number::Signed(8) {
                let step = builder.float_constant(FIXED_POINT_STEPS.recip(), format);
                value = builder.float(FloatOp::Mul, format, &[value, step]);
            }
            let op = if narrows { FloatOp::Div } else { FloatOp::Mul };
            let value = builder.float(op, format, &[value, scale]);
            let value = builder.clamp(clamp, format, value);
            if narrows {
                return builder.fixed_point(value);
            }
            let conversion = Conversion { overflow, ..Conversion::nearest(SINGLE, to.number) };
            builder.alu(AluOp::Convert(conversion), 16, &[value])
        };
        let results: Vec<Scalar> = values.into_iter().zip([0, 8]).map(convert).collect();
        let packed = builder.concat(results[0], results[1]);
        self.write(&operands[0], packed)
    }
}

impl Builder {
    /// The 16 random bits of each element, from the lowest element up.
    ///
    /// Of four elements, the manual gives each pair a share. That the pair's upper element reads
    /// it backwards is published by mlc-ai/TIRx-harness, for the B200.
    fn random_shares(&mut self, to: Float, mut random: Scalar) -> Vec<Scalar> {
        if to == Float::E2m1 {
            let even_then_odd_bytes = self.constant(0x3120, 32);
            let operands = [random, random, even_then_odd_bytes];
            random = self.alu(AluOp::Int(IntOp::Permute, 32), 32, &operands);
        }
        let halves = self.regroup(&[random], [16, 16]).into_iter();
        match to {
            Float::Bf16 => halves.collect(),
            // f16 drops only 13 bits.
            Float::F16 => halves.map(|half| self.int_with(IntOp::ShiftLeft, half, 3)).collect(),
            _ => halves.flat_map(|half| [half, self.int(IntOp::ReverseBits, half, half)]).collect(),
        }
    }

    /// The nearest s2f6 to an f32. A NaN gives the largest.
    fn fixed_point(&mut self, value: Scalar) -> Scalar {
        let steps = self.float_constant(FIXED_POINT_STEPS, Float::F32);
        let steps = self.float(FloatOp::Mul, Float::F32, &[value, steps]);
        let largest = self.float_constant(i8::MAX.into(), Float::F32);
        let steps = self.float(FloatOp::Min { keeps_nan: false }, Float::F32, &[steps, largest]);
        self.alu(AluOp::Convert(Conversion::nearest(SINGLE, Number::Signed(8))), 8, &[steps])
    }
}
