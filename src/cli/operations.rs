//! Runs each operation on its inputs, and names what comes out.

use ndarray::{ArrayD, IxDyn};
use tilesim_isa::host_shape;

use super::inputs::{Inputs, Wanted};
use super::{Status, Stop};
use crate::config::{Config, Operation, Rule};
use crate::single::{self, Event, Failure, MmaInputs, Tensor};
use crate::{Dtype, Error};

/// How many events of a pipeline's schedule are shown.
const SHOWN_EVENTS: usize = 64;

pub struct Results {
    pub arrays: Vec<(String, Tensor)>,
    /// Facts that are not arrays, a line each.
    pub notes: Vec<String>,
}

impl<const N: usize> From<[(&str, Tensor); N]> for Results {
    fn from(arrays: [(&str, Tensor); N]) -> Results {
        let arrays = arrays.into_iter().map(|(name, tensor)| (name.to_owned(), tensor));
        Results { arrays: arrays.collect(), notes: Vec::new() }
    }
}

impl<R: Rule> From<Failure<R>> for Stop {
    fn from(failure: Failure<R>) -> Stop {
        match failure {
            Failure::Refused(rule) => {
                Stop::Report(Status::Fault, format!("{}: {rule}", rule.class()))
            }
            Failure::Inputs(cause) => Stop::bad_input(cause),
            Failure::Stopped(stop) => match Error::from(stop) {
                Error::Unsupported(cause) => Stop::Report(Status::Unsupported, cause.to_string()),
                other => Stop::Report(Status::Fault, other.to_string()),
            },
        }
    }
}

pub fn run(config: &Config, inputs: &mut Inputs) -> Result<Results, Stop> {
    let target = config.target;
    Ok(match &config.operation {
        Operation::AsyncCopy(copy) => {
            let given = inputs.take(single::async_copy_inputs(copy))?;
            let result = single::async_copy(copy, target, &given[0], given.get(1))?;
            match given.get(1) {
                None => [("smem", result.smem), ("smem_raw", result.smem_raw)].into(),
                Some(_) => [("out", result.gmem), ("smem_raw", result.smem_raw)].into(),
            }
        }
        Operation::TensorCopy(copy) => {
            let given = inputs.take(single::tensor_copy_inputs(copy, target))?;
            let result = single::tensor_copy(copy, target, &given[0], given.get(1))?;
            let notes = vec![format!("bytes moved: {}", result.bytes)];
            match given.get(1) {
                None => Results { notes, ..[("smem_raw", result.smem_raw)].into() },
                Some(_) => Results { notes, ..[("out", result.gmem)].into() },
            }
        }
        Operation::SplatStore(store) => {
            let given = inputs.take(single::splat_store_inputs(store))?;
            let result = single::splat_store(store, target, &given[0])?;
            let (stores, length) = (result.stores_per_thread, result.vector_length);
            let notes = vec![format!("stores per thread: {stores}; elements per store: {length}")];
            Results { notes, ..[("out", result.gmem)].into() }
        }
        Operation::Wgmma(mma) => {
            let given = mma_inputs(single::wgmma_inputs(mma), inputs)?;
            [("out", single::wgmma(mma, target, &given)?)].into()
        }
        Operation::Tcgen05Mma(mma) => {
            let given = mma_inputs(single::tcgen05_mma_inputs(mma), inputs)?;
            [("out", single::tcgen05_mma(mma, target, &given)?)].into()
        }
        Operation::TmemRef(reference) => {
            let given = inputs.take(single::tmem_ref_inputs(reference))?;
            let result = single::tmem_ref(reference, target, &given[0], given.get(1))?;
            let arrays = [
                ("tmem_raw", Some(result.raw.into())),
                ("loaded", result.loaded),
                ("other_after", result.other),
            ];
            let arrays =
                arrays.into_iter().filter_map(|(name, tensor)| Some((name.into(), tensor?)));
            let mut notes = vec![format!("columns: {:?}", result.columns)];
            notes.extend(
                result.other_columns.map(|columns| format!("other's columns: {columns:?}")),
            );
            Results { arrays: arrays.collect(), notes }
        }
        Operation::BlockSpec(spec) => {
            let given = inputs.take(single::block_spec_inputs(spec))?;
            let result = single::block_spec(spec, target, &given[0])?;
            let notes = pipeline_notes(result.vmem_bytes, &result.schedule);
            Results { notes, ..[("blocks", result.blocks)].into() }
        }
        Operation::TpuPipeline(pipeline) => {
            let given = inputs.take(single::tpu_pipeline_inputs(pipeline))?;
            let result = single::tpu_pipeline(pipeline, target, &given)?;
            let names = (0..).map(|index| format!("output{index}"));
            let notes = pipeline_notes(result.vmem_bytes, &result.schedule);
            Results { arrays: names.zip(result.outputs).collect(), notes }
        }
        other => {
            let text = format!("error: `tilesim run` does not support `{}`", other.name());
            return Err(Stop::Report(Status::Unsupported, text));
        }
    })
}

/// There is an accumulator to add to only if a file gives one.
fn mma_inputs(
    wanted: Vec<(&str, Dtype, Vec<u64>)>,
    inputs: &mut Inputs,
) -> Result<MmaInputs, Stop> {
    inputs.take(wanted.into_iter().map(Wanted::from).map(|wanted| match &*wanted.name {
        "acc" => Wanted { seeded: None, ..wanted },
        "metadata" => Wanted { seeded: Some(seeded_metadata), ..wanted },
        _ => wanted,
    }))?;
    Ok(MmaInputs::from_named(|name| inputs.get(name)).expect("an MMA takes an lhs and an rhs"))
}

/// Each pair of neighbours is two different places of four, in ascending order.
fn seeded_metadata(dtype: Dtype, shape: &[u64], random: &mut fastrand::Rng) -> Tensor {
    const PAIRS: [[u64; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];
    let mut places = std::iter::repeat_with(|| PAIRS[random.u8(..6) as usize]).flatten();
    let shape = host_shape(shape);
    Tensor::from_bits(
        dtype,
        ArrayD::from_shape_simple_fn(IxDyn(&shape), || places.next().unwrap_or(0)),
    )
}

fn pipeline_notes(vmem_bytes: u64, schedule: &[Event]) -> Vec<String> {
    let mut notes = vec![format!("VMEM: {vmem_bytes} bytes"), "schedule:".to_owned()];
    notes.extend(schedule.iter().take(SHOWN_EVENTS).map(|event| format!("  {event}")));
    if schedule.len() > SHOWN_EVENTS {
        notes.push(format!("  ... and {} more", schedule.len() - SHOWN_EVENTS));
    }
    notes
}
