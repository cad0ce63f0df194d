//! The 32-bit instruction descriptor of `tcgen05.mma` (9.7.16.4.2).

use crate::gpu::descriptor::BadDescriptor;
use crate::mma::{Accumulator, Arithmetic, Element, Unit};
use crate::number::Float;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F16,
    Tf32,
    F8f6f4,
    I8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionDescriptor {
    pub arithmetic: Arithmetic,
    /// Over both blocks of a pair.
    pub m: u32,
    pub n: u32,
    /// For A and B.
    pub negate: [bool; 2],
    pub transpose: [bool; 2],
}

impl Kind {
    fn element(self, code: u32) -> Option<Element> {
        Some(match (self, code) {
            (Kind::F16, 0) => Element::Float(Float::F16),
            (Kind::F16, 1) => Element::Float(Float::Bf16),
            (Kind::Tf32, 2) => Element::Tf32,
            (Kind::F8f6f4, 0) => Element::Float(Float::E4m3),
            (Kind::F8f6f4, 1) => Element::Float(Float::E5m2),
            (Kind::F8f6f4, 3) => Element::Float(Float::E2m3),
            (Kind::F8f6f4, 4) => Element::Float(Float::E3m2),
            (Kind::F8f6f4, 5) => Element::Float(Float::E2m1),
            (Kind::I8, 0) => Element::U8,
            (Kind::I8, 1) => Element::S8,
            _ => return None,
        })
    }
}

impl InstructionDescriptor {
    pub fn decode(bits: u32, kind: Kind, paired: bool) -> Result<Self, BadDescriptor> {
        let field = |shift: u32, width: u32| (bits >> shift) & ((1 << width) - 1);
        let flag = |shift| field(shift, 1) != 0;
        let invalid = |why: &str| {
            BadDescriptor::Invalid(format!("instruction descriptor {bits:#010x} {why}"))
        };
        if flag(2) {
            return Err(invalid("is sparse, but the instruction is not `tcgen05.mma.sp`"));
        }
        let accumulators = [Accumulator::F16, Accumulator::F32, Accumulator::S32];
        let arithmetic = || {
            let (a, b) = (kind.element(field(7, 3))?, kind.element(field(10, 3))?);
            let d = *accumulators.get(field(4, 2) as usize)?;
            Some(Arithmetic { unit: Unit::Tcgen05, a, b, d, saturate: flag(3) })
        };
        let arithmetic = arithmetic().filter(Arithmetic::is_legal);
        let arithmetic = arithmetic.ok_or_else(|| invalid("has types that its kind lacks"))?;
        let (m, n) = (field(24, 5) << 4, field(17, 6) << 3);
        if !is_legal_shape(kind, paired, m, n) {
            let blocks = if paired { "a block pair" } else { "one block" };
            return Err(invalid(&format!(
                "has M = {m} and N = {n}, which is no shape for {blocks}"
            )));
        }
        let negate = [flag(13), flag(14)];
        if kind == Kind::I8 && negate != [false; 2] {
            return Err(invalid("negates integers"));
        }
        Ok(InstructionDescriptor { arithmetic, m, n, negate, transpose: [flag(15), flag(16)] })
    }
}

/// Table 39.
fn is_legal_shape(kind: Kind, paired: bool, m: u32, n: u32) -> bool {
    let n_step = match (kind, paired) {
        (Kind::I8, false) if n > 32 => 16,
        (Kind::I8, true) => 32,
        (_, false) => 8,
        (_, true) => 16,
    };
    matches!(m >> u32::from(paired), 64 | 128) && (1..=256).contains(&n) && n.is_multiple_of(n_step)
}
