//! What a TPU's block pipeline moves around each grid step.

use tilesim_ops::single::{Walk, schedule};

use super::diagram::{Cell, Diagram};
use crate::Target;
use crate::cli::{Status, Stop};
use crate::config::block_spec::{BlockSpec, MemorySpace};
use crate::config::tpu_pipeline::{Operand, TpuPipeline};
use crate::single::Event;

const SHOWN_STEPS: usize = 24;

pub fn of_block_spec(spec: &BlockSpec, target: Target) -> Result<Diagram, Stop> {
    if matches!(spec.memory_space, Some(MemorySpace::Hbm | MemorySpace::Any)) {
        let text = "error: an operand that stays in HBM has no block schedule to draw";
        return Err(Stop::Report(Status::Unsupported, text.into()));
    }
    let window = Operand::new(spec.array_shape.clone(), &spec.block_sizes(), spec.dtype);
    let pipeline = TpuPipeline::new(vec![window], Vec::new());
    Ok(draw(&pipeline, &schedule(&pipeline, Walk::Blocks(spec.index_map), target)?))
}

pub fn of_pipeline(pipeline: &TpuPipeline, target: Target) -> Result<Diagram, Stop> {
    let mut diagram = draw(pipeline, &schedule(pipeline, Walk::Diagonal, target)?);
    diagram.notes.push(format!("VMEM: {} bytes", pipeline.vmem_bytes()));
    Ok(diagram)
}

fn draw(pipeline: &TpuPipeline, events: &[Event]) -> Diagram {
    let inputs = (0..pipeline.inputs.len()).map(|input| format!("input{input}"));
    let names: Vec<_> =
        inputs.chain((0..pipeline.outputs.len()).map(|it| format!("output{it}"))).collect();
    let operands: Vec<_> = pipeline.operands().map(|(_, operand)| operand).collect();
    let mut rows =
        vec![std::iter::once(String::new()).chain(names.clone()).map(Cell::from).collect()];
    let (mut moved, mut steps) = (vec![(0, 0); names.len()], 0);
    for event in events {
        let mut row = vec![Cell::default(); names.len() + 1];
        let (window, block, buffer, verb) = match event {
            Event::Body { step } => {
                steps += 1;
                row[0] = format!("step {step:?}").into();
                rows.extend((steps <= SHOWN_STEPS).then_some(row));
                continue;
            }
            Event::Fetch { input, block, buffer } => (*input, block, buffer, "into"),
            Event::WriteBack { output, block, buffer } => {
                (pipeline.inputs.len() + output, block, buffer, "from")
            }
        };
        moved[window] =
            (moved[window].0 + 1, moved[window].1 + u128::from(bytes(operands[window], block)));
        if steps < SHOWN_STEPS {
            let cell = Cell {
                text: format!("{block:?} {verb} slot {buffer}"),
                colour: Some(*buffer as u64),
            };
            // Copies share a row as long as they go from left to right.
            match rows.last_mut() {
                Some(last)
                    if last[0].text == "  copy"
                        && last[window + 1..].iter().all(|it| it.text.is_empty()) =>
                {
                    last[window + 1] = cell;
                }
                _ => {
                    (row[0], row[window + 1]) = ("  copy".to_owned().into(), cell);
                    rows.push(row);
                }
            }
        }
    }
    let mut notes = Vec::from_iter(
        (steps > SHOWN_STEPS).then(|| format!("... and {} more steps", steps - SHOWN_STEPS)),
    );
    for ((name, operand), (copies, bytes)) in names.iter().zip(&operands).zip(&moved) {
        let whole = operand.dtype.bytes(&operand.array_shape).unwrap_or(u64::MAX);
        notes
            .push(format!("{name}: {bytes} bytes moved, of an array of {whole}; copies: {copies}"));
    }
    notes.push(format!("In all: {} bytes moved", moved.iter().map(|it| it.1).sum::<u128>()));
    Diagram {
        title: format!("Block schedule, in the order in which things start; steps: {steps}"),
        rows,
        notes,
    }
}

/// Of the part of a block that is inside its array.
fn bytes(operand: &Operand, block: &[i64]) -> u64 {
    let sizes = operand.block_sizes().zip(&operand.array_shape).zip(block);
    let inside =
        sizes.map(|((size, extent), &at)| size.min(extent.saturating_sub(at as u64 * size)));
    operand.dtype.bytes(&inside.collect::<Vec<_>>()).unwrap_or(u64::MAX)
}
