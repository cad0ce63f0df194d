//! The 32-bit instruction descriptor of `tcgen05.mma` (9.7.16.4.2).

use crate::gpu::descriptor::BadDescriptor;
use crate::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Element, Scaling, Unit};
use crate::number::Float;

/// The instruction's `.kind`, with its scale block where there is a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F16,
    Tf32,
    F8f6f4,
    I8,
    Mxf8f6f4,
    /// `kind::mxf4`, or `kind::mxf4nvf4` with `.block32`.
    Mxf4Block32,
    /// `kind::mxf4nvf4` with `.block16`.
    Mxf4Block16,
}

/// What the opcode says, as opposed to the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub kind: Kind,
    pub paired: bool,
    pub sparse: bool,
    /// `.ws`
    pub weight_stationary: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionDescriptor {
    pub arithmetic: Arithmetic,
    pub scaling: Option<Scaling>,
    /// Over both blocks of a pair.
    pub m: u32,
    pub n: u32,
    /// For A and B.
    pub negate: [bool; 2],
    pub transpose: [bool; 2],
    /// The byte of each word of scales at which this instruction's start.
    pub first_scale: [u32; 2],
    /// Which of two columns holds the sparsity metadata, where one is enough.
    pub selector: u32,
    /// Whether K is 96 and not 64, which only packed fp4 can have.
    pub is_k96: bool,
    /// For `.ws`: how many columns beyond N a collector buffer takes from B. 0, 8, 16 or 32.
    pub max_shift: u32,
}

const MAX_SHIFTS: [u32; 4] = [0, 8, 16, 32];

const ACCUMULATORS: [Accumulator; 3] = [Accumulator::F16, Accumulator::F32, Accumulator::S32];

impl Kind {
    /// The operand types by their codes.
    fn elements(self) -> &'static [(u32, Element)] {
        match self {
            Kind::F16 => &[(0, Element::Float(Float::F16)), (1, Element::Float(Float::Bf16))],
            Kind::Tf32 => &[(2, Element::Tf32)],
            Kind::F8f6f4 | Kind::Mxf8f6f4 => &[
                (0, Element::Float(Float::E4m3)),
                (1, Element::Float(Float::E5m2)),
                (3, Element::Float(Float::E2m3)),
                (4, Element::Float(Float::E3m2)),
                (5, Element::Float(Float::E2m1)),
            ],
            Kind::I8 => &[(0, Element::U8), (1, Element::S8)],
            Kind::Mxf4Block32 | Kind::Mxf4Block16 => &[(1, Element::Float(Float::E2m1))],
        }
    }

    /// The kind that takes `element` with these scales.
    pub fn of(element: Element, scaling: Option<Scaling>) -> Kind {
        match (scaling, element) {
            (Some(Scaling::Mxf8f6f4), _) => Kind::Mxf8f6f4,
            (Some(Scaling::Mxf4Block32), _) => Kind::Mxf4Block32,
            (Some(Scaling::Mxf4Block16 | Scaling::Nvf4), _) => Kind::Mxf4Block16,
            (None, Element::Tf32) => Kind::Tf32,
            (None, Element::S8 | Element::U8) => Kind::I8,
            (None, _) if element.bytes() == 2 => Kind::F16,
            (None, _) => Kind::F8f6f4,
        }
    }

    pub fn is_scaled(self) -> bool {
        matches!(self, Kind::Mxf8f6f4 | Kind::Mxf4Block32 | Kind::Mxf4Block16)
    }
}

impl Variant {
    /// Tables 42 to 44. Bits 24 to 26 of a scaled kind are refused as a part of M. CUTLASS puts a
    /// sparse MMA's selector in bits 0 and 1 of every kind.
    fn reserved_bits(self) -> u32 {
        let scaled = (1 << 3) | (1 << 6) | if self.sparse { 0 } else { 0b11 };
        match self.kind {
            Kind::I8 => (1 << 6) | (1 << 23) | (1 << 29),
            Kind::F16 | Kind::Tf32 | Kind::F8f6f4 => (1 << 3) | (1 << 6) | (1 << 23) | (1 << 29),
            Kind::Mxf8f6f4 => scaled | (1 << 31),
            Kind::Mxf4Block32 | Kind::Mxf4Block16 => scaled | (1 << 12),
        }
    }
}

impl InstructionDescriptor {
    pub fn decode(bits: u32, variant: Variant) -> Result<Self, BadDescriptor> {
        let field = |shift: u32, width: u32| (bits >> shift) & ((1 << width) - 1);
        let flag = |shift| field(shift, 1) != 0;
        let invalid = |why: &str| {
            BadDescriptor::Invalid(format!("instruction descriptor {bits:#010x} {why}"))
        };
        let kind = variant.kind;
        if flag(2) != variant.sparse {
            return Err(invalid(
                "must have its sparsity bit set for `tcgen05.mma.sp`, and only then",
            ));
        }
        if let reserved @ 1.. = bits & variant.reserved_bits() {
            let descriptor = format!("instruction descriptor {bits:#010x}");
            return Err(BadDescriptor::Reserved { descriptor, bits: reserved.into() });
        }
        let scaling = match (kind, flag(23)) {
            (Kind::Mxf8f6f4, true) => Some(Scaling::Mxf8f6f4),
            (Kind::Mxf4Block32, true) => Some(Scaling::Mxf4Block32),
            (Kind::Mxf4Block16, true) => Some(Scaling::Mxf4Block16),
            (Kind::Mxf4Block16, false) => Some(Scaling::Nvf4),
            _ if kind.is_scaled() => {
                return Err(invalid("has ue4m3 scales, which need blocks of 16"));
            }
            _ => None,
        };
        let element =
            |shift| kind.elements().iter().find(|row| row.0 == field(shift, 3)).map(|row| row.1);
        let arithmetic = || {
            let d = if kind.is_scaled() {
                Accumulator::F32
            } else {
                *ACCUMULATORS.get(field(4, 2) as usize)?
            };
            Some(Arithmetic {
                unit: Unit::Tcgen05,
                a: element(7)?,
                b: element(10)?,
                d,
                saturate: flag(3),
            })
        };
        let arithmetic = arithmetic().filter(Arithmetic::is_legal);
        let descriptor = InstructionDescriptor {
            arithmetic: arithmetic.ok_or_else(|| invalid("has types that its kind lacks"))?,
            scaling,
            m: field(24, 5) << 4,
            n: field(17, 6) << 3,
            negate: [flag(13), flag(14)],
            transpose: [flag(15), flag(16)],
            first_scale: if kind.is_scaled() { [field(29, 2), field(4, 2)] } else { [0; 2] },
            selector: field(0, 2),
            is_k96: kind.is_scaled() && flag(31),
            max_shift: if kind.is_scaled() { 0 } else { MAX_SHIFTS[field(30, 2) as usize] },
        };
        descriptor.check(variant).map_err(|why| invalid(&why))?;
        Ok(descriptor)
    }

    fn check(&self, variant: Variant) -> Result<(), String> {
        let Variant { kind, paired, sparse, weight_stationary } = variant;
        let InstructionDescriptor { m, n, .. } = *self;
        // Table 39.
        let n_step = match (kind, paired) {
            (Kind::I8, false) if n > 32 => 16,
            (Kind::I8, true) => 32,
            (_, false) => 8,
            (_, true) => 16,
        };
        let may_be_half = !kind.is_scaled() || (paired && !sparse);
        let m_is_legal =
            m >> u32::from(paired) == 128 || (m >> u32::from(paired) == 64 && may_be_half);
        if weight_stationary {
            let n_is_legal = matches!((n, sparse), (64 | 128, _) | (256, false));
            if !matches!(m, 32 | 64 | 128) || !n_is_legal || paired || kind.is_scaled() {
                return Err(format!("has M = {m} and N = {n}, which is no shape of `.ws`"));
            }
        } else if !m_is_legal || !(1..=256).contains(&n) || !n.is_multiple_of(n_step) {
            let blocks = if paired { "a block pair" } else { "one block" };
            return Err(format!(
                "has M = {m} and N = {n}, which is no shape of its kind for {blocks}"
            ));
        }
        // With K = 96, three scales start at any byte of a word, and six at an even one.
        let scales = self.scaling.map_or(1, Scaling::scale_count) as u32 >> u32::from(self.is_k96);
        let selectors = if sparse && self.arithmetic.a.bytes() > 1 { 2 } else { 1 };
        let broken = [
            (self.is_k96 && sparse, "has K = 96, which no sparse MMA has"),
            (kind == Kind::I8 && self.negate != [false; 2], "negates integers"),
            (self.is_packed() && self.transpose != [false; 2], "transposes packed 4-bit operands"),
            // Table 52.
            (
                self.transpose[1]
                    && self.arithmetic.b.bytes() == 1
                    && !n.is_multiple_of(16 << u32::from(paired)),
                "transposes 8-bit B, of which each block needs a multiple of 16 columns",
            ),
            (
                self.first_scale.iter().any(|first| first % scales != 0),
                "has a misaligned scale factor id",
            ),
            (sparse && self.selector >= selectors, "has a sparsity selector that its kind lacks"),
        ];
        broken.into_iter().find(|rule| rule.0).map_or(Ok(()), |rule| Err(rule.1.to_owned()))
    }

    /// Whether the operands hold two elements to a byte.
    pub fn is_packed(&self) -> bool {
        self.scaling.is_some_and(Scaling::is_packed)
    }

    /// The bytes that a row of A has.
    pub fn depth_bytes(&self) -> u32 {
        if self.is_k96 { 48 } else { DEPTH_BYTES as u32 }
    }

    /// How many scales a row of A or a column of B has.
    pub fn scale_count(&self) -> u32 {
        let count = self.scaling.map_or(0, Scaling::scale_count) as u32;
        count * self.depth_bytes() / DEPTH_BYTES as u32
    }

    /// `None` if the kind lacks the operands' types, or a size does not fit its field.
    pub fn encode(&self, variant: Variant) -> Option<u32> {
        let Arithmetic { a, b, d, saturate, .. } = self.arithmetic;
        let code =
            |element| variant.kind.elements().iter().find(|row| row.1 == element).map(|row| row.0);
        let accumulator = ACCUMULATORS.iter().position(|known| *known == d)? as u32;
        let has_e8m0_scales =
            self.scaling.is_some_and(|scaling| scaling.scale_format() == Float::E8m0);
        let fields = [
            (0, self.selector),
            (2, variant.sparse.into()),
            (3, saturate.into()),
            (4, if self.scaling.is_some() { self.first_scale[1] } else { accumulator }),
            (7, code(a)?),
            (10, code(b)?),
            (13, self.negate[0].into()),
            (14, self.negate[1].into()),
            (15, self.transpose[0].into()),
            (16, self.transpose[1].into()),
            (17, self.n >> 3),
            (23, has_e8m0_scales.into()),
            (24, self.m >> 4),
            (29, self.first_scale[0]),
            (30, MAX_SHIFTS.iter().position(|&shift| shift == self.max_shift)? as u32),
            (31, self.is_k96.into()),
        ];
        let fits =
            self.n.is_multiple_of(8) && self.n < 512 && self.m.is_multiple_of(16) && self.m < 512;
        fits.then(|| fields.into_iter().fold(0, |all, (shift, value)| all | value << shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DENSE: Variant =
        Variant { kind: Kind::F16, paired: false, sparse: false, weight_stationary: false };
    /// M = 128 and N = 64.
    const SHAPE: u32 = (8 << 24) | (8 << 17);
    const F32: u32 = 1 << 4;
    const E8M0: u32 = 1 << 23;
    const FP4: u32 = (1 << 7) | (1 << 10);

    #[test]
    fn fields_lie_where_the_manual_puts_them() {
        let bits = SHAPE | F32 | (1 << 7) | (1 << 10) | (1 << 13) | (1 << 16);
        let decoded = InstructionDescriptor::decode(bits, DENSE).unwrap();
        assert_eq!(
            (decoded.m, decoded.n, decoded.arithmetic.a),
            (128, 64, Element::Float(Float::Bf16))
        );
        assert_eq!((decoded.negate, decoded.transpose), ([true, false], [false, true]));
        assert_eq!(decoded.encode(DENSE), Some(bits));

        let (bits, variant) = (
            SHAPE | E8M0 | (5 << 10) | (1 << 14) | (1 << 4) | (3 << 29),
            Variant { kind: Kind::Mxf8f6f4, ..DENSE },
        );
        let decoded = InstructionDescriptor::decode(bits, variant).unwrap();
        assert_eq!(
            (decoded.first_scale, decoded.negate, decoded.arithmetic.b),
            ([3, 1], [false, true], Element::Float(Float::E2m1))
        );
        assert_eq!(decoded.encode(variant), Some(bits));

        let (bits, variant) =
            (SHAPE | (2 << 4) | (1 << 3) | (1 << 7), Variant { kind: Kind::I8, ..DENSE });
        let decoded = InstructionDescriptor::decode(bits, variant).unwrap();
        assert_eq!(
            (decoded.arithmetic.a, decoded.arithmetic.b, decoded.arithmetic.saturate),
            (Element::S8, Element::U8, true)
        );
        assert_eq!(decoded.encode(variant), Some(bits));
    }

    #[test]
    fn each_kind_has_its_reserved_bits() {
        for (kind, valid, reserved) in [
            (Kind::F16, SHAPE, &[3, 6, 23, 29][..]),
            (Kind::I8, SHAPE | (2 << 4), &[6, 23, 29]),
            (Kind::Mxf8f6f4, SHAPE | E8M0, &[0, 1, 3, 6, 31]),
            (Kind::Mxf4Block16, SHAPE | FP4, &[0, 1, 3, 6, 12]),
        ] {
            let decode = |bits| InstructionDescriptor::decode(bits, Variant { kind, ..DENSE });
            decode(valid).unwrap();
            for bit in reserved {
                let result = decode(valid | (1 << bit));
                let is_named =
                    matches!(result, Err(BadDescriptor::Reserved { bits, .. }) if bits == 1 << bit);
                assert!(is_named, "bit {bit} of {kind:?}: {result:?}");
            }
        }
    }

    #[test]
    fn what_the_manual_forbids_is_invalid() {
        let of = |kind| Variant { kind, ..DENSE };
        let (pair, sparse) = (Variant { paired: true, ..DENSE }, Variant { sparse: true, ..DENSE });
        for (bits, variant, why) in [
            (SHAPE | 4, DENSE, "sparsity bit"),
            (SHAPE, sparse, "sparsity bit"),
            (SHAPE | 4 | 2, sparse, "selector"),
            (SHAPE | 4 | 1, Variant { kind: Kind::F8f6f4, ..sparse }, "selector"),
            (SHAPE | (1 << 7) | (1 << 10), DENSE, "types"),
            ((16 << 24) | (8 << 17), DENSE, "M = 256"),
            ((4 << 24) | (8 << 17), pair, "M = 64"),
            (8 << 24, DENSE, "N = 0"),
            ((8 << 24) | (33 << 17), DENSE, "N = 264"),
            ((8 << 24) | (1 << 17), pair, "N = 8"),
            ((8 << 24) | (5 << 17) | (2 << 4), of(Kind::I8), "N = 40"),
            ((8 << 24) | (2 << 17) | (2 << 4), Variant { kind: Kind::I8, ..pair }, "N = 16"),
            ((4 << 24) | (8 << 17) | E8M0, of(Kind::Mxf8f6f4), "M = 64"),
            (SHAPE | E8M0 | 4, Variant { kind: Kind::Mxf8f6f4, paired: true, ..sparse }, "M = 128"),
            (SHAPE | (2 << 4) | (1 << 13), of(Kind::I8), "negates"),
            ((8 << 24) | (3 << 17) | (1 << 16), of(Kind::F8f6f4), "16 columns"),
            (
                (8 << 24) | (6 << 17) | (1 << 16),
                Variant { kind: Kind::F8f6f4, ..pair },
                "16 columns",
            ),
            (SHAPE | FP4, of(Kind::Mxf4Block32), "ue4m3"),
            (SHAPE | FP4 | (1 << 15), of(Kind::Mxf4Block16), "transposes"),
            (SHAPE | FP4 | E8M0 | (1 << 29), of(Kind::Mxf4Block32), "scale factor id"),
            (SHAPE | FP4 | (1 << 31) | (1 << 29), of(Kind::Mxf4Block16), "scale factor id"),
            (SHAPE | FP4 | (1 << 31) | 4, Variant { kind: Kind::Mxf4Block16, ..sparse }, "K = 96"),
            ((2 << 24) | (8 << 17), DENSE, "M = 32"),
            ((2 << 24) | (24 << 17), Variant { weight_stationary: true, ..DENSE }, "N = 192"),
            ((2 << 24) | (32 << 17) | 4, Variant { weight_stationary: true, ..sparse }, "N = 256"),
        ] {
            let result = InstructionDescriptor::decode(bits, variant);
            assert!(
                matches!(&result, Err(BadDescriptor::Invalid(text)) if text.contains(why)),
                "{why}: {result:?}"
            );
        }
    }
}
