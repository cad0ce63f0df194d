//! Replays the `mma_D_A_B` families: one step of a tensor core, in each form of the instruction.

use serde::Deserialize;
use tilesim_isa::mma::{Accumulator, Arithmetic, Unit, WarpCore};

use crate::case::compare;
use crate::family::Record;
use crate::mma_types::{accumulator, element};
use crate::wgmma::run_recorded;
use crate::{Miss, Outcome};

const ROWS: usize = 64;
const COLUMNS: usize = 32;

#[derive(Deserialize)]
struct Fields {
    forms: Vec<String>,
}

fn arithmetic_of(family: &str) -> Option<Arithmetic> {
    let ["mma", d, a, b] = family.split('_').collect::<Vec<_>>()[..] else { return None };
    let (a, b, d) = (element(a)?, element(b)?, accumulator(d)?);
    Some(Arithmetic { unit: Unit::Wgmma, a, b, d, saturate: false }).filter(Arithmetic::is_legal)
}

/// A record passes if all its forms do.
pub(crate) fn replay(record: &Record) -> Outcome {
    let arithmetic = arithmetic_of(record.family()).ok_or_else(|| {
        Miss::CannotRun("the file's name is not `mma_D_A_B` with types that a Hopper has".into())
    })?;
    let Fields { forms } = record.parse()?;
    if forms.is_empty() {
        return Err(Miss::Damaged("`forms` is empty".into()));
    }
    let (depth, width) = (arithmetic.a.depth(), arithmetic.a.bytes());
    let d_width = if arithmetic.d == Accumulator::F16 { 2 } else { 4 };
    let a = record.row("a", &[ROWS, depth], width)?;
    let b = record.row("b", &[depth, COLUMNS], width)?;
    let c = record.row("c", &[ROWS, COLUMNS], d_width)?.words(&[]);
    let d = record.row("d", &[forms.len(), ROWS, COLUMNS], d_width)?;
    for (place, form) in forms.iter().enumerate() {
        let instruction = form.strip_suffix(".satfinite").unwrap_or(form);
        let arithmetic = Arithmetic { saturate: instruction != form, ..arithmetic };
        if !arithmetic.is_legal() {
            return Err(Miss::Damaged(format!("floats have no `{form}`")));
        }
        let actual = match instruction {
            "wgmma_ss" | "wgmma_rs" => {
                run_recorded(arithmetic, instruction == "wgmma_rs", a.bytes(&[]), b.bytes(&[]), &c)?
            }
            "mma_sync" => {
                let arithmetic = Arithmetic { unit: Unit::MmaSync(WarpCore::Hopper), ..arithmetic };
                crate::mma_sync::run_recorded(arithmetic, a.bytes(&[]), b.bytes(&[]), &c)?
            }
            _ => return Err(Miss::CannotRun(format!("tilesim has no form `{form}`"))),
        };
        compare(&format!("{form}: d"), &[ROWS, COLUMNS], &d.words(&[place]), &actual)?;
    }
    Ok(())
}
