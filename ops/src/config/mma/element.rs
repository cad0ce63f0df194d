//! Element types as Mosaic sees them: under MLIR's names, and without a sign.

use std::fmt;

use crate::config::spelling::Mlir;
use tilesim_isa::number::{Dtype, Float};

/// An element type in a message. It displays as MLIR's name, such as `i8` for `uint8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element(Dtype);

impl Element {
    pub(super) const F32: Element = Element(Dtype::Float(Float::F32));
    pub(super) const F16: Element = Element(Dtype::Float(Float::F16));
    pub(super) const BF16: Element = Element(Dtype::Float(Float::Bf16));
    pub(super) const E4M3: Element = Element(Dtype::Float(Float::E4m3));
    pub(super) const E5M2: Element = Element(Dtype::Float(Float::E5m2));
    pub(super) const E8M0: Element = Element(Dtype::Float(Float::E8m0));
    pub(super) const F4: Element = Element(Dtype::Float(Float::E2m1));
    pub(super) const I8: Element = Element(Dtype::Int(8));
    pub(super) const I32: Element = Element(Dtype::Int(32));

    pub(super) fn of(dtype: Dtype) -> Element {
        match dtype {
            Dtype::Uint(bits) => Element(Dtype::Int(bits)),
            _ => Element(dtype),
        }
    }

    pub(super) fn is_f8(self) -> bool {
        matches!(self, Element::E4M3 | Element::E5M2)
    }

    pub(super) fn multiplies_with(self, other: Element) -> bool {
        self == other || (self.is_f8() && other.is_f8())
    }

    pub(super) fn is_accumulator(self) -> bool {
        matches!(self, Element::F32 | Element::F16 | Element::I32)
    }

    /// What products of this type can be summed in, if both tensor cores multiply it.
    pub(super) fn accumulators(self) -> Option<Accumulators> {
        match self {
            Element::F32 | Element::BF16 => Some(Accumulators::F32),
            Element::F16 | Element::E4M3 | Element::E5M2 => Some(Accumulators::F32OrF16),
            Element::I8 => Some(Accumulators::S32),
            _ => None,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Mlir(self.0).fmt(f)
    }
}

/// The types of both operands, printed once if they are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elements(pub Element, pub Element);

impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Elements(lhs, rhs) = self;
        if lhs == rhs { write!(f, "{lhs}") } else { write!(f, "({lhs}, {rhs})") }
    }
}

/// The types in which products can be summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulators {
    /// For `float32` and `bfloat16`.
    F32,
    /// For `float16` and fp8.
    F32OrF16,
    /// For 8-bit integers.
    S32,
}

impl Accumulators {
    pub(super) fn contains(self, acc: Element) -> bool {
        match self {
            Accumulators::F32 => acc == Element::F32,
            Accumulators::F32OrF16 => acc == Element::F32 || acc == Element::F16,
            Accumulators::S32 => acc == Element::I32,
        }
    }
}

impl fmt::Display for Accumulators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Accumulators::F32 => "f32",
            Accumulators::F32OrF16 => "f32 or f16",
            Accumulators::S32 => "s32",
        })
    }
}
