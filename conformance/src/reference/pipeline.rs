//! Block specs and pipelines, with no buffers and no DMAs.

use ndarray::{ArrayD, Dimension};
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::block_spec::{BlockSpec, IndexMap};
use tilesim_ops::config::tpu_pipeline::{Operand, TpuPipeline};
use tilesim_ops::single::{Event, Tensor, block_spec, tpu_pipeline};

use super::{Compared, dims, noise, picked, same};

/// The grid of a `tpu_pipeline` config.
pub(super) const STEPS: u64 = 8;

/// For each element of a block, its row-major place in the array, if it is inside.
fn places(array: &[u64], block: &[u64], index: &[u64]) -> Vec<Option<usize>> {
    let mut places = vec![Some(0)];
    for ((&extent, &size), &index) in array.iter().zip(block).zip(index) {
        let step = |outer: Option<usize>| {
            let inside =
                move |at: u64| outer.filter(|_| at < extent).map(|n| n as u64 * extent + at);
            (index * size..(index + 1) * size).map(move |at| Some(inside(at)? as usize))
        };
        places = places.into_iter().flat_map(step).collect();
    }
    places
}

/// Memory that nothing has written has all bits set.
fn unwritten(dtype: Dtype) -> Tensor {
    Tensor::from_bits(dtype, ArrayD::from_elem(dims(&[]), u64::MAX))
}

fn counts(array: &[u64], block: &[u64]) -> Vec<u64> {
    array.iter().zip(block).map(|(extent, &size)| extent.div_ceil(size)).collect()
}

pub(super) fn compare_blocks(
    spec: &BlockSpec,
    target: Target,
    random: &mut fastrand::Rng,
) -> Compared {
    let array = noise(spec.dtype, &spec.array_shape, random);
    let result = block_spec(spec, target, &array)?;
    let block: Vec<u64> = match &spec.block_shape {
        Some(block) => block.iter().map(|size| size.unwrap_or(1)).collect(),
        None => spec.array_shape.clone(),
    };
    let (bits, padding) = (Vec::from_iter(array.bits()), unwritten(spec.dtype).bits().sum());
    let steps = ndarray::indices(dims(&counts(&spec.array_shape, &block))).into_iter();
    let expected = steps.flat_map(|step| {
        let moves = u64::from(spec.index_map == IndexMap::Grid);
        let index: Vec<u64> = step.slice().iter().map(|&at| at as u64 * moves).collect();
        places(&spec.array_shape, &block, &index)
    });
    let expected = expected.map(|place| place.map_or(padding, |at| *bits[at]));
    same("blocks", result.blocks.bits().iter().copied(), expected)
}

/// The block that an operand is at, and its elements.
fn visit(operand: &Operand, step: u64) -> (Vec<u64>, Vec<Option<usize>>) {
    let block: Vec<u64> = operand.block_sizes().collect();
    let index: Vec<u64> = counts(&operand.array_shape, &block).iter().map(|n| step % n).collect();
    let places = places(&operand.array_shape, &block, &index);
    (index, places)
}

pub(super) fn compare(
    config: &TpuPipeline,
    target: Target,
    random: &mut fastrand::Rng,
) -> Compared {
    let array = |it: &Operand| picked(it.dtype, &it.array_shape, &[0.0, 1.0, -1.0, -2.0], random);
    let inputs: Vec<Tensor> = config.inputs.iter().map(array).collect();
    let result = tpu_pipeline(config, target, &inputs)?;

    let values: Vec<Vec<f64>> = inputs.iter().map(|it| it.values().into_iter().collect()).collect();
    let mut outputs: Vec<Vec<Option<f64>>> =
        config.outputs.iter().map(|it| vec![None; dims(&it.array_shape).size()]).collect();
    let operands = || config.inputs.iter().chain(&config.outputs);
    let mut moves: Vec<Vec<Vec<u64>>> = operands().map(|_| Vec::new()).collect();
    for step in 0..STEPS {
        let visits: Vec<_> = operands().map(|operand| visit(operand, step)).collect();
        let blocks = visits.iter().zip(&values).zip(&inputs).map(|((visit, values), input)| {
            let padding = unwritten(input.dtype()).values().sum();
            visit.1.iter().map(|place| place.map_or(padding, |at| values[at])).collect()
        });
        let blocks: Vec<Vec<f64>> = blocks.collect();
        for (output, visit) in outputs.iter_mut().zip(&visits[inputs.len()..]) {
            for (lane, place) in visit.1.iter().enumerate() {
                if let Some(at) = *place {
                    let terms = blocks.iter().map(|block| block[lane % block.len()]);
                    output[at] = Some(terms.fold(0.0, |sum, term| sum + term));
                }
            }
        }
        for (moves, (index, _)) in moves.iter_mut().zip(visits) {
            moves.extend((moves.last() != Some(&index)).then_some(index));
        }
    }
    for (actual, sums) in result.outputs.iter().zip(outputs) {
        let filled =
            ArrayD::from_shape_fn(dims(&[sums.len() as u64]), |at| sums[at[0]].unwrap_or(0.0));
        let (rounded, padding) =
            (Tensor::from_values(actual.dtype(), &filled), unwritten(actual.dtype()).bits().sum());
        let expected =
            rounded.bits().iter().zip(&sums).map(|(&bits, sum)| sum.map_or(padding, |_| bits));
        same("outputs", actual.bits().iter().copied(), expected)?;
    }
    moves.iter().enumerate().try_for_each(|(operand, moves)| {
        same("schedule", &dmas(&result.schedule, inputs.len(), operand), moves)
    })
}

/// The blocks that the schedule moves for one operand. Inputs are numbered first.
fn dmas(schedule: &[Event], inputs: usize, operand: usize) -> Vec<Vec<u64>> {
    let blocks = schedule.iter().filter_map(|event| match event {
        Event::Fetch { input, block, .. } if *input == operand => Some(block),
        Event::WriteBack { output, block, .. } if inputs + output == operand => Some(block),
        _ => None,
    });
    blocks.map(|block| block.iter().map(|&at| at as u64).collect()).collect()
}
