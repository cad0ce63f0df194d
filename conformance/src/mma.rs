//! Replays the `wgmma` results of the `mma_D_A_B` families.

use std::path::Path;

use serde::Deserialize;
use tilesim_emulator::tensor_core::{Operand, Side, multiply_accumulate};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Unit};
use tilesim_isa::number::Float;

use crate::{Arrays, ReadError, read_json_lines};

const ROWS: usize = 64;
const COLUMNS: usize = 32;

#[derive(Deserialize)]
struct Case {
    id: u64,
    forms: Vec<String>,
}

/// What tilesim and the chip made of one case with one form of the instruction.
#[derive(Clone, Debug)]
pub struct Replay {
    pub id: u64,
    pub form: String,
    pub computed: Vec<u32>,
    pub recorded: Vec<u32>,
}

/// The type of A or B that golden data calls `name`.
pub fn element(name: &str) -> Option<Element> {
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
pub fn accumulator(name: &str) -> Option<Accumulator> {
    match name {
        "f32" => Some(Accumulator::F32),
        "f16" => Some(Accumulator::F16),
        "s32" => Some(Accumulator::S32),
        _ => None,
    }
}

fn arithmetic_of(family: &Path) -> Option<Arithmetic> {
    let words: Vec<_> = family.file_stem()?.to_str()?.split('_').collect();
    let ["mma", d, a, b] = words[..] else { return None };
    let (a, b, d) = (element(a)?, element(b)?, accumulator(d)?);
    Some(Arithmetic { unit: Unit::Wgmma, a, b, d, saturate: false }).filter(Arithmetic::is_legal)
}

/// Replays every `wgmma` form of every case in a family, given the path of either of its files.
pub fn replay_wgmma(family: &Path) -> Result<Vec<Replay>, ReadError> {
    let arithmetic = arithmetic_of(family).ok_or_else(|| {
        ReadError::new(family, "the name is not `mma_D_A_B` with types that wgmma has")
    })?;
    let cases: Vec<Case> = read_json_lines(&family.with_extension("jsonl"))?;
    let (count, forms) = (cases.len(), cases.first().map_or(0, |case| case.forms.len()));
    let (depth, width) = (arithmetic.a.depth(), arithmetic.a.bytes());
    let d_width = if arithmetic.d == Accumulator::F16 { 2 } else { 4 };
    let mut arrays = Arrays::open(&family.with_extension("npz"))?;
    let a_bits = arrays.get_shaped("a", &[count, ROWS, depth], width)?;
    let b_bits = arrays.get_shaped("b", &[count, depth, COLUMNS], width)?;
    let c = arrays.get_shaped("c", &[count, ROWS, COLUMNS], d_width)?;
    let d = arrays.get_shaped("d", &[count, forms, ROWS, COLUMNS], d_width)?;

    let (mut a, mut b) = (Operand::default(), Operand::default());
    let mut replays = Vec::new();
    for (index, Case { id, forms: names }) in cases.into_iter().enumerate() {
        if names.len() != forms {
            return Err(ReadError::new(family, format!("case {id} does not have {forms} forms")));
        }
        a.decode(Side::A, arithmetic.a, false, a_bits.bytes(&[index]).as_chunks().0);
        b.decode_transposed(Side::B, arithmetic.b, false, COLUMNS, b_bits.bytes(&[index]));
        for (place, form) in
            names.into_iter().enumerate().filter(|(_, form)| form.starts_with("wgmma"))
        {
            let arithmetic = Arithmetic { saturate: form.ends_with(".satfinite"), ..arithmetic };
            if !arithmetic.is_legal() {
                return Err(ReadError::new(family, format!("case {id}: floats have no `{form}`")));
            }
            let mut computed = c.words(&[index]);
            multiply_accumulate(arithmetic, &a, &b, &mut computed, COLUMNS);
            replays.push(Replay { id, form, computed, recorded: d.words(&[index, place]) });
        }
    }
    Ok(replays)
}
