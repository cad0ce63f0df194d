//! A family of records, `NAME.jsonl` with `NAME.npz`, as a replay sees it: one record at a time.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tilesim_isa::decode_text;

use crate::{Array, Arrays, Case, Miss, Outcome};

struct Family<'a> {
    path: &'a Path,
    arrays: RefCell<HashMap<String, Result<Rc<Array>, Miss>>>,
    /// The most rows in any array that has a row for each line.
    rows: Cell<usize>,
}

/// One line of a family, and the way to its arrays.
pub(crate) struct Record<'a> {
    family: &'a Family<'a>,
    index: usize,
    pub fields: Value,
}

impl Record<'_> {
    /// The name of the family's files, such as `tma_load`.
    pub fn family(&self) -> &str {
        name(self.family.path)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Miss> {
        T::deserialize(&self.fields).map_err(|cause| Miss::Damaged(cause.to_string()))
    }

    /// A whole array, which is read once for the family.
    pub fn array(&self, name: &str) -> Result<Rc<Array>, Miss> {
        let read =
            || Ok(Rc::new(Arrays::open(&self.family.path.with_extension("npz"))?.get(name)?));
        self.family.arrays.borrow_mut().entry(name.to_owned()).or_insert_with(read).clone()
    }

    /// This record's part of an array with a row for each line. `shape` is that of the part.
    pub fn row(&self, name: &str, shape: &[usize], element_bytes: usize) -> Result<Array, Miss> {
        let array = self.array(name)?;
        let damaged = |cause| Miss::Damaged(format!("array `{name}` {cause}"));
        let row =
            array.row(self.index).ok_or_else(|| damaged("has no row for this line".into()))?;
        row.expect(shape, element_bytes)
            .map_err(|cause| damaged(format!("has a row that {cause}")))?;
        self.family.rows.set(self.family.rows.get().max(array.shape()[0]));
        Ok(row)
    }
}

pub(crate) fn name(path: &Path) -> &str {
    path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
}

pub(crate) fn replay(path: &Path, replay: fn(&Record) -> Outcome, report: &mut dyn FnMut(Case)) {
    match fs::read(path) {
        Ok(bytes) => replay_lines(path, &bytes, replay, report),
        Err(cause) => {
            let outcome = Err(Miss::Damaged(cause.to_string()));
            report(Case { file: path.into(), line: 1, id: None, outcome });
        }
    }
}

/// A case for each line that is not blank, and for each row that has lost its line.
pub(crate) fn replay_lines(
    path: &Path,
    bytes: &[u8],
    replay: fn(&Record) -> Outcome,
    report: &mut dyn FnMut(Case),
) {
    let mut report = |line, id, outcome| report(Case { file: path.into(), line, id, outcome });
    let family = Family { path, arrays: RefCell::default(), rows: Cell::new(0) };
    let text = decode_text(bytes);
    let lines = text.lines().zip(1..);
    let (mut index, mut last) = (0, 0);
    for (line, number) in lines.filter(|(line, _)| !line.trim_ascii().is_empty()) {
        match serde_json::from_str::<Value>(line) {
            Ok(fields) => {
                let id = fields.get("id").map(|id| id.as_str().map_or(id.to_string(), From::from));
                report(number, id, replay(&Record { family: &family, index, fields }));
            }
            Err(cause) => {
                let cause = format!(
                    "the line is not JSON from column {} on; a case is one object on one line",
                    cause.column()
                );
                report(number, None, Err(Miss::Damaged(cause)));
            }
        }
        (index, last) = (index + 1, number);
    }
    if index == 0 {
        report(1, None, Err(Miss::Damaged("the file has no records".into())));
    }
    for (row, line) in (index..family.rows.get()).zip(last + 1..) {
        report(line, None, Err(Miss::Damaged(format!("row {row} of the arrays has no line"))));
    }
}
