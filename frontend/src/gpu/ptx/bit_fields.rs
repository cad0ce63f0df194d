//! Instructions that cut and join bit fields, spelt in shifts and masks.

use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp};

use super::{Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, unknown_form};
use crate::ptx::Operand;

/// For each mode of `prmt`, the selectors that its four cases stand for (9.7.9.7).
const PERMUTATIONS: [(&str, u64); 6] = [
    ("f4e", 0x6543_5432_4321_3210),
    ("b4e", 0x0123_7012_6701_5670),
    ("rc8", 0x3333_2222_1111_0000),
    ("ecl", 0x3333_3222_3211_3210),
    ("ecr", 0x3210_2210_1110_0000),
    ("rc16", 0x3232_1010_3232_1010),
];

impl Lowering<'_, '_> {
    pub(super) fn bit_field(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        ty: PtxType,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let bits = ty.bits();
        let values: Vec<Scalar> =
            sources.iter().map(|source| self.read(source, bits)).collect::<Lowered<_>>()?;
        let builder = &mut *self.builder;
        // Measured: the 32-bit forms read a byte of a position or a length, and the others a word.
        let counts = |builder: &mut Builder, counts: [Scalar; 2]| {
            counts.map(|count| {
                builder.int_with(IntOp::And, count, if bits == 32 { 0xff } else { 0xffff_ffff })
            })
        };
        let mut limited = |builder: &mut Builder, counts: [Scalar; 2]| {
            let (op, limit) =
                m.require(&[("wrap", (IntOp::And, 31)), ("clamp", (IntOp::MinUnsigned, 32))])?;
            Lowered::Ok(counts.map(|count| builder.int_with(op, count, limit)))
        };
        Ok(match (name, &values[..], bits) {
            ("bfe", &[value, position, length], 32 | 64) => {
                let [position, length] = counts(builder, [position, length]);
                let shift = match ty.is_signed() {
                    true => IntOp::ShiftRightSigned,
                    false => IntOp::ShiftRightUnsigned,
                };
                let shifted = builder.int(shift, value, position);
                builder.keep_low(shifted, length, ty.is_signed())
            }
            ("bfi", &[field, base, position, length], 32 | 64) => {
                let [position, length] = counts(builder, [position, length]);
                let mask = builder.mask(position, length);
                let field = builder.int(IntOp::ShiftLeft, field, position);
                builder.alu(AluOp::Int(IntOp::Lop3(0xca), bits as u8), bits, &[mask, field, base])
            }
            ("bmsk", &[position, length], 32) => {
                let [position, length] = limited(builder, [position, length])?;
                builder.mask(position, length)
            }
            ("szext", &[value, length], 32) => {
                let [length, _] = limited(builder, [length; 2])?;
                builder.keep_low(value, length, ty.is_signed())
            }
            ("shf", &[low, high, amount], 32) => {
                let [amount, _] = limited(builder, [amount; 2])?;
                let (shift, offset) = m.require(&[
                    ("l", (IntOp::ShiftLeft, 32)),
                    ("r", (IntOp::ShiftRightUnsigned, 0)),
                ])?;
                let joined = builder.concat(low, high);
                let shifted = builder.int(shift, joined, amount);
                builder.extract(shifted, offset, 32)
            }
            ("bfind", &[value], 32 | 64) => {
                builder.find_leading(value, ty.is_signed(), m.take("shiftamt"))
            }
            ("prmt", &[a, b, mut selectors], 32) => {
                if let Some(cases) = m.choose(&PERMUTATIONS) {
                    let (cases, case) =
                        (builder.constant(cases, 64), builder.extract(selectors, 0, 2));
                    let offset = builder.int_with(IntOp::Mul, Scalar { bits, ..case }, 16);
                    let shifted = builder.int(IntOp::ShiftRightUnsigned, cases, offset);
                    selectors = builder.extract(shifted, 0, 16);
                }
                builder.alu(AluOp::Int(IntOp::Permute, 32), 32, &[a, b, selectors])
            }
            _ => return unknown_form(),
        })
    }
}

impl Builder {
    fn mask(&mut self, position: Scalar, length: Scalar) -> Scalar {
        let ones = self.constant(u64::MAX, length.bits);
        let low = self.keep_low(ones, length, false);
        self.int(IntOp::ShiftLeft, low, position)
    }

    /// The low `length` bits of `value`, extended. None of them give zero.
    fn keep_low(&mut self, value: Scalar, length: Scalar, signed: bool) -> Scalar {
        let width = self.constant(value.bits.into(), value.bits);
        let length = self.int(IntOp::MinUnsigned, length, width);
        let unused = self.int(IntOp::Sub, width, length);
        let at_top = self.int(IntOp::ShiftLeft, value, unused);
        self.int(
            if signed { IntOp::ShiftRightSigned } else { IntOp::ShiftRightUnsigned },
            at_top,
            unused,
        )
    }

    /// Where the first bit that is not a sign is, counted from the bottom or `from_top`; or -1.
    fn find_leading(&mut self, mut value: Scalar, signed: bool, from_top: bool) -> Scalar {
        let last = u64::from(value.bits - 1);
        if signed {
            let signs = self.int_with(IntOp::ShiftRightSigned, value, last);
            value = self.int(IntOp::Xor, value, signs);
        }
        let zeros = self.int(IntOp::LeadingZeros, value, value);
        let position = self.int_with(IntOp::Xor, zeros, if from_top { 0 } else { last });
        let is_zero = self.compare_with(Comparison::Equal, value, 0);
        let (none, position) = (self.constant(u64::MAX, 32), self.resize(position, 32));
        self.select(is_zero, none, position)
    }
}
