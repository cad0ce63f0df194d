//! Replays dot products that others measured on a B200. Each row of a lone `.npz` file is a case.

use std::collections::HashMap;
use std::path::Path;

use tilesim_emulator::tensor_core::{
    Operand, Scaled, Side, mma_sync, multiply_accumulate, multiply_accumulate_scaled,
};
use tilesim_isa::mma::{Arithmetic, DEPTH_BYTES, Element, Scaling, Unit, WarpCore};

use crate::case::compare;
use crate::mma_types::{accumulator, element};
use crate::{Array, Arrays, Case, Miss, Outcome, family};

/// The K of a step on packed fp4.
const PACKED_DEPTH: usize = 2 * DEPTH_BYTES;

pub(crate) fn is_family(name: &str) -> bool {
    name == "tcgen05_cases" || name.starts_with("wmma_") || name.starts_with("mmasync_")
}

pub(crate) fn replay(path: &Path, report: &mut dyn FnMut(Case)) {
    let mut report = |line, id, outcome| report(Case { file: path.into(), line, id, outcome });
    let arrays = match Arrays::open(path) {
        Ok(mut file) => file.all().map(|(name, array)| (name, array.map_err(Miss::from))).collect(),
        Err(error) => return report(1, None, Err(error.into())),
    };
    let table = Table(arrays);
    // An array without bytes could claim any number of rows.
    let filled = table.0.values().flatten().filter(|array| !array.bytes(&[]).is_empty());
    let rows = filled.filter_map(|array| array.shape().first()).max();
    // Even an empty file has a case, which fails.
    for index in 0..rows.map_or(1, |&rows| rows.max(1)) {
        let row = Row { table: &table, index };
        let outcome = match family::name(path).split_once('_') {
            Some(("wmma" | "mmasync", types)) => dot_product(&row, types),
            _ => tcgen05(&row),
        };
        report(index + 1, row.text("name").ok(), outcome);
    }
}

struct Table(HashMap<String, Result<Array, Miss>>);

struct Row<'a> {
    table: &'a Table,
    index: usize,
}

impl Row<'_> {
    fn get(&self, name: &str) -> Result<Array, Miss> {
        let lacking = || Miss::Damaged(format!("no row of an array `{name}`"));
        let array = self.table.0.get(name).ok_or_else(lacking)?.as_ref().map_err(Miss::clone)?;
        array.row(self.index).ok_or_else(lacking)
    }

    fn words(&self, name: &str) -> Result<Vec<u32>, Miss> {
        Ok(self.get(name)?.words(&[]))
    }

    fn word(&self, name: &str) -> Result<u32, Miss> {
        match self.words(name)?[..] {
            [word] => Ok(word),
            _ => Err(Miss::Damaged(format!("`{name}` does not have one number a row"))),
        }
    }

    fn text(&self, name: &str) -> Result<String, Miss> {
        Ok(String::from_utf8_lossy(self.get(name)?.bytes(&[])).trim_end_matches('\0').into())
    }

    fn named<T>(&self, name: &str, parse: fn(&str) -> Option<T>) -> Result<T, Miss> {
        let text = self.text(name)?;
        parse(&text).ok_or_else(|| Miss::Damaged(format!("`{name}` is {text:?}")))
    }
}

fn legal(arithmetic: Arithmetic) -> Result<Arithmetic, Miss> {
    let illegal = || Miss::Damaged(format!("no tensor core has {arithmetic:?}"));
    Some(arithmetic).filter(Arithmetic::is_legal).ok_or_else(illegal)
}

/// Up to an instruction's depth, filled up with zeros.
fn line(element: Element, bits: &[u32]) -> Result<[u8; DEPTH_BYTES], Miss> {
    if bits.len() > element.depth() {
        return Err(Miss::Damaged(format!("{} elements are more than one step", bits.len())));
    }
    let mut line = [0; DEPTH_BYTES];
    for (bytes, bits) in line.chunks_mut(element.bytes()).zip(bits) {
        bytes.copy_from_slice(&bits.to_le_bytes()[..element.bytes()]);
    }
    Ok(line)
}

fn operand(side: Side, element: Element, packed: bool, bits: &[u32]) -> Result<Operand, Miss> {
    let mut operand = Operand::default();
    if !packed {
        operand.decode(side, element, false, &[line(element, bits)?]);
    } else if bits.len() == PACKED_DEPTH {
        let line = std::array::from_fn(|byte| (bits[2 * byte] | bits[2 * byte + 1] << 4) as u8);
        operand.decode_packed(side, false, &[line]);
    } else {
        return Err(Miss::Damaged(format!("packed fp4 needs {PACKED_DEPTH} elements")));
    }
    Ok(operand)
}

/// A row passes if it does with every accumulator that its types allow.
fn dot_product(row: &Row, types: &str) -> Outcome {
    let unit = Unit::MmaSync(WarpCore::Hopper);
    let ab = element(types).ok_or_else(|| Miss::CannotRun(format!("the type `{types}`")))?;
    let (a, b) = (row.words("a")?, row.words("b")?);
    for (name, d) in ["f32", "f16"].into_iter().filter_map(|name| Some((name, accumulator(name)?)))
    {
        let arithmetic = match legal(Arithmetic { unit, a: ab, b: ab, d, saturate: false }) {
            Err(_) if name == "f16" => continue,
            other => other?,
        };
        let mut tile = [[row.word(&format!("c_{name}"))?; _]; 1];
        let lines = (&[line(ab, &a)?], &[line(ab, &b)?; _]);
        mma_sync(arithmetic, lines, &mut tile, <[Operand; 2]>::default().each_mut());
        let result = [tile[0][0]];
        let name = format!("d_{name}");
        compare(&name, &[1], &[row.word(&name)?], &result)?;
    }
    Ok(())
}

fn tcgen05(row: &Row) -> Outcome {
    let (a_type, b_type) = (row.named("a_type", element)?, row.named("b_type", element)?);
    let scaling = match (row.text("scale_type")?.as_str(), row.word("n_scales")?) {
        ("", 0) => None,
        ("ue8m0", 1) => Some(Scaling::Mxf8f6f4),
        ("ue8m0", 2) => Some(Scaling::Mxf4Block32),
        ("ue8m0", 4) => Some(Scaling::Mxf4Block16),
        ("ue4m3", 4) => Some(Scaling::Nvf4),
        other => return Err(Miss::Damaged(format!("no kind has the scales {other:?}"))),
    };
    let (depth, packed) = (row.word("k")? as usize, scaling.is_some_and(Scaling::is_packed));
    let leading = |name| row.words(name).map(|bits| bits[..depth.min(bits.len())].to_vec());
    let a = &operand(Side::A, a_type, packed, &leading("a")?)?;
    let b = &operand(Side::B, b_type, packed, &leading("b")?)?;
    let mut result = [row.word("c")?];
    if let Some(scaling) = scaling {
        let (scale_a, scale_b) = (row.get("scale_a")?, row.get("scale_b")?);
        let [a, b] = [(a, &scale_a), (b, &scale_b)]
            .map(|(operand, scales)| Scaled { operand, scales: scales.bytes(&[]).as_chunks().0 });
        if !scaling.accepts(a_type, b_type) || a.scales.len() != 1 || b.scales.len() != 1 {
            return Err(Miss::Damaged(format!("the types or the scales do not suit {scaling:?}")));
        }
        multiply_accumulate_scaled(scaling, a, b, &mut result, 1);
    } else {
        let (d, saturate) = (row.named("d_type", accumulator)?, row.word("saturate")? != 0);
        let arithmetic = Arithmetic { unit: Unit::Tcgen05, a: a_type, b: b_type, d, saturate };
        multiply_accumulate(legal(arithmetic)?, a, b, &mut result, 1);
    }
    compare("d", &[1], &[row.word("d")?], &result)
}
