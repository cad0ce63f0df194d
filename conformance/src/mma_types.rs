//! The names that golden data gives the types of a tensor core.

use tilesim_isa::mma::{Accumulator, Element};
use tilesim_isa::number::Float;

/// The type of A or B that golden data calls `name`.
pub(crate) fn element(name: &str) -> Option<Element> {
    Some(match name {
        "f16" => Element::Float(Float::F16),
        "bf16" => Element::Float(Float::Bf16),
        "e4m3" => Element::Float(Float::E4m3),
        "e5m2" => Element::Float(Float::E5m2),
        "e3m2" => Element::Float(Float::E3m2),
        "e2m3" => Element::Float(Float::E2m3),
        "e2m1" => Element::Float(Float::E2m1),
        "tf32" => Element::Tf32,
        "s8" => Element::S8,
        "u8" => Element::U8,
        _ => return None,
    })
}

/// The type of D that golden data calls `name`.
pub(crate) fn accumulator(name: &str) -> Option<Accumulator> {
    match name {
        "f32" => Some(Accumulator::F32),
        "f16" => Some(Accumulator::F16),
        "s32" => Some(Accumulator::S32),
        _ => None,
    }
}
