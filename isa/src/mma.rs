//! The number types of `mma.sync`, `wgmma` and `tcgen05.mma`, and how each combination is summed.

use crate::number::Float;

/// The bytes of K that one instruction takes from a row of A or a column of B.
pub const DEPTH_BYTES: usize = 32;

/// The type of A or of B.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Float(Float),
    /// An f32 whose low 13 bits are ignored.
    Tf32,
    S8,
    U8,
}

/// The type of D. Each element has a 32-bit word, and an f16 is its low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Accumulator {
    F32,
    F16,
    S32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    MmaSync(WarpCore),
    Wgmma,
    Tcgen05,
}

/// The kinds of tensor core that run `mma.sync`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WarpCore {
    /// Rounds after every 16 bytes of K, keeps one bit less, and has no fp8.
    Ampere,
    /// Also that of the data centre's Blackwell. The compiler builds fp8 from f16.
    Hopper,
    /// That of the desktop's Blackwell, with fp8, fp6, fp4 and block scales.
    Rtx,
}

/// Everything that decides the bits of one step `D = A * B + D`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    pub unit: Unit,
    pub a: Element,
    pub b: Element,
    pub d: Accumulator,
    /// Whether an integer sum is clamped instead of wrapped.
    pub saturate: bool,
}

/// The block-scaled kinds of `tcgen05.mma` and `mma.sync`, by their scales. D is always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// `kind::mxf8f6f4`: one ue8m0 scale for all 32 elements.
    Mxf8f6f4,
    /// `kind::mxf4`, or `kind::mxf4nvf4` with `.block32`: a ue8m0 scale for each 32 of 64.
    Mxf4Block32,
    /// `kind::mxf4nvf4` with `.block16`: a ue8m0 scale for each 16 of 64.
    Mxf4Block16,
    /// `kind::mxf4nvf4` with `.block16`: a ue4m3 scale for each 16 of 64.
    Nvf4,
}

/// How a floating-point step cuts its terms and its sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Alignment {
    /// The bits that every term keeps below the largest exponent.
    pub term_bits: i32,
    /// The least value that the largest exponent is taken to have.
    pub exponent_floor: i32,
    /// The fraction bits that an f32 result keeps.
    pub result_bits: i32,
}

impl Element {
    /// The bytes that an element takes in an operand; fp6 and fp4 take a whole one.
    pub const fn bytes(self) -> usize {
        match self {
            Element::Float(format) => format.bits().div_ceil(8) as usize,
            Element::Tf32 => 4,
            Element::S8 | Element::U8 => 1,
        }
    }

    /// The K of one instruction.
    pub const fn depth(self) -> usize {
        DEPTH_BYTES / self.bytes()
    }

    fn is_fp8(self) -> bool {
        matches!(self, Element::Float(Float::E4m3 | Float::E5m2))
    }

    fn is_f8f6f4(self) -> bool {
        self.is_fp8() || matches!(self, Element::Float(Float::E3m2 | Float::E2m3 | Float::E2m1))
    }
}

impl Arithmetic {
    /// Whether the unit has this combination.
    pub fn is_legal(&self) -> bool {
        let both = |test: fn(Element) -> bool| test(self.a) && test(self.b);
        if self.d == Accumulator::S32 {
            return both(|element| matches!(element, Element::S8 | Element::U8));
        }
        let types_fit = match (self.a, self.unit) {
            (Element::Float(Float::F16), _) => self.a == self.b,
            (Element::Float(Float::Bf16) | Element::Tf32, _) => {
                self.a == self.b && self.d == Accumulator::F32
            }
            (_, Unit::MmaSync(WarpCore::Ampere)) => false,
            (_, Unit::MmaSync(WarpCore::Hopper) | Unit::Wgmma) => both(Element::is_fp8),
            (_, Unit::MmaSync(WarpCore::Rtx) | Unit::Tcgen05) => both(Element::is_f8f6f4),
        };
        types_fit && !self.saturate
    }

    /// Whether the compiler turns the instruction into two f16 steps and an addition.
    pub fn is_expanded(&self) -> bool {
        self.unit == Unit::MmaSync(WarpCore::Hopper) && self.a.is_fp8()
    }

    /// Whether each half of K is a step of its own, the lower one first.
    pub fn is_halved(&self) -> bool {
        self.unit == Unit::MmaSync(WarpCore::Ampere) && self.d != Accumulator::S32
    }

    /// Meaningless for integers, whose sums are exact.
    pub fn alignment(&self) -> Alignment {
        let short = self.unit == Unit::Wgmma && self.a.is_fp8();
        let lost = i32::from(self.unit == Unit::MmaSync(WarpCore::Ampere));
        Alignment {
            term_bits: if short { 13 } else { 25 - lost },
            exponent_floor: lost + if self.d == Accumulator::F16 { -21 } else { -133 },
            result_bits: if short { 13 } else { 23 },
        }
    }
}

impl Scaling {
    /// Whether the kind takes these types for A and B.
    pub fn accepts(self, a: Element, b: Element) -> bool {
        match self {
            Scaling::Mxf8f6f4 => a.is_f8f6f4() && b.is_f8f6f4(),
            _ => a == Element::Float(Float::E2m1) && a == b,
        }
    }

    /// Whether the operands hold two elements to a byte.
    pub fn is_packed(self) -> bool {
        self != Scaling::Mxf8f6f4
    }

    /// How many scales a row of A or a column of B has in one step.
    pub fn scale_count(self) -> usize {
        match self {
            Scaling::Mxf8f6f4 => 1,
            Scaling::Mxf4Block32 => 2,
            Scaling::Mxf4Block16 | Scaling::Nvf4 => 4,
        }
    }

    /// The scales' format. They have no sign: ue4m3 ignores its top bit.
    pub fn scale_format(self) -> Float {
        if self == Scaling::Nvf4 { Float::E4m3 } else { Float::E8m0 }
    }

    pub fn alignment(self) -> Alignment {
        let (term_bits, exponent_floor) = if self.is_packed() { (35, -139) } else { (25, -133) };
        Alignment { term_bits, exponent_floor, result_bits: 23 }
    }
}

#[cfg(test)]
mod tests {
    use super::Accumulator::{F16, F32, S32};
    use super::*;

    #[test]
    fn each_unit_has_the_combinations_of_the_manual() {
        let [f16, bf16, e4m3, e5m2, e2m1] =
            [Float::F16, Float::Bf16, Float::E4m3, Float::E5m2, Float::E2m1].map(Element::Float);
        for (a, b, d, saturate, on_wgmma_and_tcgen05) in [
            (f16, f16, F16, false, [true, true]),
            (f16, f16, F32, true, [false, false]),
            (f16, bf16, F32, false, [false, false]),
            (bf16, bf16, F16, false, [false, false]),
            (Element::Tf32, Element::Tf32, F32, false, [true, true]),
            (e4m3, e5m2, F16, false, [true, true]),
            (e4m3, e2m1, F32, false, [false, true]),
            (Element::S8, Element::U8, S32, true, [true, true]),
            (Element::S8, Element::S8, F32, false, [false, false]),
            (e4m3, e4m3, S32, false, [false, false]),
        ] {
            let legal = [Unit::Wgmma, Unit::Tcgen05]
                .map(|unit| Arithmetic { unit, a, b, d, saturate }.is_legal());
            assert_eq!(legal, on_wgmma_and_tcgen05, "{a:?} x {b:?} into {d:?}");
        }
    }
}
