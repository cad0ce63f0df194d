//! Replays tables of one scalar instruction: `scalar_*`, and the special function unit's samples.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::case::compare;
use crate::family::Record;
use crate::{Array, Arrays, Case, Miss, Outcome, kernel};

/// The name of the file with the special function unit's samples.
pub(crate) const SAMPLES: &str = "samples";

#[derive(Deserialize)]
struct Table {
    ptx: String,
    inputs: Vec<String>,
    output: String,
}

/// An operand's values, and the width of its register.
type Column = (Vec<u64>, usize);

fn column(array: &Array) -> Column {
    (array.elements(), 8 * array.element_bytes())
}

pub(crate) fn replay(record: &Record) -> Outcome {
    let Table { ptx, inputs, output } = record.parse()?;
    let read = |name: &String| Ok(column(&*record.array(name)?));
    check(&ptx, inputs.iter().map(read).collect::<Result<_, Miss>>()?, read(&output)?)
}

/// A case for each instruction, which has the arrays `INSTRUCTION:in` and `INSTRUCTION:out`.
pub(crate) fn replay_samples(path: &Path, report: &mut dyn FnMut(Case)) {
    let mut report = |line, id, outcome| report(Case { file: path.into(), line, id, outcome });
    let arrays: BTreeMap<_, _> = match Arrays::open(path) {
        Ok(mut file) => file.all().map(|(name, array)| (name, array.map_err(Miss::from))).collect(),
        Err(error) => return report(1, None, Err(error.into())),
    };
    let mut instructions: Vec<_> = arrays
        .keys()
        .map(|name| name.rsplit_once(':').map_or(&name[..], |parts| parts.0))
        .collect();
    instructions.dedup();
    if instructions.is_empty() {
        report(1, None, Err(Miss::Damaged("the file has no arrays".into())));
    }
    for (instruction, line) in instructions.into_iter().zip(1..) {
        let get = |side| arrays.get(&format!("{instruction}:{side}")).cloned().transpose();
        let outcome = get("in").and_then(|input| sample(instruction, input, get("out")?));
        report(line, Some(instruction.into()), outcome);
    }
}

fn sample(instruction: &str, input: Option<Array>, output: Option<Array>) -> Outcome {
    let output = output.ok_or_else(|| Miss::Damaged("the results are missing".into()))?;
    let inputs = match input {
        None => vec![((0..1 << 16).collect(), 16)],
        Some(pairs) if pairs.shape().len() == 2 => {
            (0..2).filter_map(|index| Some(column(&pairs.row(index)?))).collect()
        }
        Some(input) => vec![column(&input)],
    };
    let operands = if inputs.len() == 2 { "%0, %1, %2" } else { "%0, %1" };
    check(&format!("{instruction} {operands}"), inputs, column(&output))
}

fn check(instruction: &str, inputs: Vec<Column>, (expected, result_bits): Column) -> Outcome {
    let mut text = format!(".reg .b{result_bits} r0; ");
    for (index, (_, bits)) in inputs.iter().enumerate() {
        let (number, offset) = (index + 1, 8 * index);
        text += &format!(".reg .b{bits} r{number}; ld.global.b{bits} r{number}, [from+{offset}]; ");
    }
    text +=
        &format!("{}; st.global.b{result_bits} [to], r0;", kernel::with_registers(instruction)?);
    let inputs: Vec<_> = inputs.into_iter().map(|column| column.0).collect();
    compare(instruction, &[expected.len()], &expected, &kernel::run(&text, &inputs, 1)?[0])
}
