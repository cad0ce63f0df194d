//! Runs the two configs that describe a pipeline but have no body of their own.

use crate::config::Check;
use crate::config::block_spec::{BlockSpec, BlockSpecError, IndexMap, MemorySpace, Origin};
use crate::config::tpu_pipeline::{Operand, TpuPipeline, TpuPipelineError};
use ndarray::{ArrayD, IxDyn};
use tilesim_isa::Target;
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_isa::tpu::Space;

use super::session::{self, check_elements, product};
use super::{BlockPipeline, Blocks, Event, PipelineResult, Window, name};
use crate::single::{Failure, Tensor};

/// The grid of a `tpu_pipeline` config.
const STEPS: u64 = 8;

/// What [`block_spec`] saw on its walk over the grid.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockSpecResult {
    /// What the body sees at each step: the grid's axes, then the block's that are not squeezed.
    pub blocks: Tensor,
    /// Each fetch and body, in the order in which they start.
    pub schedule: Vec<Event>,
    /// Zero if the block is in another memory.
    pub vmem_bytes: u64,
}

/// The name, type and shape of the one array that [`block_spec`] takes.
pub fn block_spec_inputs(spec: &BlockSpec) -> Vec<(String, Dtype, Vec<u64>)> {
    vec![("array".into(), spec.dtype, spec.array_shape.clone())]
}

/// Walks a grid with a step for each block of `array`, and collects the blocks that a body sees.
///
/// ```
/// use ndarray::Array2;
/// use tilesim_ops::single::{Tensor, block_spec};
/// use tilesim_ops::config::block_spec::BlockSpec;
///
/// let array = Tensor::from(Array2::<f32>::zeros((12, 128)));
/// let mut spec = BlockSpec::new([12, 128], array.dtype());
/// spec.block_shape = Some(vec![Some(8), Some(128)]);
/// let blocks = block_spec(&spec, "tpu-v5e".parse()?, &array)?.blocks;
/// assert_eq!(blocks.shape(), [2, 1, 8, 128]);
/// assert!(blocks.values()[[1, 0, 4, 0]].is_nan()); // Row 12 is beyond the edge.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn block_spec(
    spec: &BlockSpec,
    target: Target,
    array: &Tensor,
) -> Result<BlockSpecResult, Failure<BlockSpecError>> {
    spec.check(target).map_err(Failure::Refused)?;
    array.expect("array", spec.dtype, &spec.array_shape).map_err(Failure::Inputs)?;
    let whole = || spec.array_shape.iter().copied().map(Some).collect();
    let block: Vec<_> = spec.block_shape.clone().unwrap_or_else(whole);
    let grid = block_counts(&spec.array_shape, &block);
    let shape: Vec<_> = grid.iter().chain(block.iter().flatten()).copied().collect();
    check_elements(product(shape.iter().copied()))?;
    let stacked = |bits| {
        let bits = ArrayD::from_shape_vec(IxDyn(&host_shape(&shape)), bits);
        Tensor::from_bits(spec.dtype, bits.expect("each step adds one block"))
    };
    let space = match spec.memory_space {
        None | Some(MemorySpace::Vmem) => Space::Vmem,
        Some(MemorySpace::Smem) => Space::Smem,
        // There is no window: the one step sees the array itself.
        Some(MemorySpace::Hbm | MemorySpace::Any) => {
            let blocks = stacked(array.bits().iter().copied().collect());
            let schedule = vec![Event::Body { step: vec![0; grid.len()] }];
            return Ok(BlockSpecResult { blocks, schedule, vmem_bytes: 0 });
        }
    };
    let window = Window::squeezed(&block, |step| block_index(spec.index_map, step));
    let pipeline = BlockPipeline { space, ..BlockPipeline::new(&grid).input(array, window) };
    let mut seen = Vec::new();
    let PipelineResult { schedule, vmem_bytes, .. } =
        session::run(&pipeline, target, |blocks| seen.extend(blocks.inputs[0].bits()))?;
    Ok(BlockSpecResult { blocks: stacked(seen), schedule, vmem_bytes })
}

/// The name, type and shape of each array that [`tpu_pipeline`] takes: `input0`, `input1`, ...
pub fn tpu_pipeline_inputs(config: &TpuPipeline) -> Vec<(String, Dtype, Vec<u64>)> {
    let inputs = (0..).map(Origin::Input).zip(&config.inputs);
    inputs.map(|(origin, input)| (name(origin), input.dtype, input.array_shape.clone())).collect()
}

/// Runs eight steps, with a body that fills each output block with the sum of the input blocks.
///
/// Along a dimension with `n` blocks, step `i` is at block `i % n`. Blocks are added element by
/// element in row-major order, and a shorter one repeats. Blocks that no step visits stay unwritten.
pub fn tpu_pipeline(
    config: &TpuPipeline,
    target: Target,
    inputs: &[Tensor],
) -> Result<PipelineResult, Failure<TpuPipelineError>> {
    config.check(target).map_err(Failure::Refused)?;
    if inputs.len() != config.inputs.len() {
        let (wanted, given) = (config.inputs.len(), inputs.len());
        return Err(Failure::Inputs(format!("the pipeline has {wanted} inputs, but got {given}")));
    }
    for (input, (name, dtype, shape)) in inputs.iter().zip(tpu_pipeline_inputs(config)) {
        input.expect(&name, dtype, &shape).map_err(Failure::Inputs)?;
    }
    let pipeline = BlockPipeline {
        grid: vec![STEPS],
        config: config.clone(),
        inputs: inputs.iter().collect(),
        index_maps: config.operands().map(|(_, operand)| diagonal(operand)).collect(),
        space: Space::Vmem,
    };
    session::run(&pipeline, target, add_inputs)
}

/// The schedule of a config, without moving its data.
///
/// The check of the config that `windows` come from must have passed.
pub fn schedule(
    windows: &TpuPipeline,
    walk: Walk,
    target: Target,
) -> Result<Vec<Event>, Failure<TpuPipelineError>> {
    // An array with one element for each block has the same schedule.
    let miniature = |operand: &Operand| Operand {
        array_shape: block_counts(&operand.array_shape, &operand.block_shape),
        block_shape: vec![Some(1); operand.block_shape.len()],
        ..operand.clone()
    };
    let [inputs, outputs] =
        [&windows.inputs, &windows.outputs].map(|all| all.iter().map(miniature).collect());
    let config = TpuPipeline::new(inputs, outputs);
    let mut arrays = Vec::new();
    for input in &config.inputs {
        check_elements(product(input.array_shape.iter().copied()))?;
        arrays.push(Tensor::from_bits(input.dtype, ArrayD::zeros(host_shape(&input.array_shape))));
    }
    let (grid, index_maps) = match walk {
        Walk::Diagonal => (vec![STEPS], config.operands().map(|(_, it)| diagonal(it)).collect()),
        Walk::Blocks(map) => {
            let grid = config.inputs.first().map(|input| input.array_shape.clone());
            let index_map: super::IndexMap = Box::new(move |step| block_index(map, step));
            (grid.unwrap_or_default(), vec![index_map])
        }
    };
    let inputs = arrays.iter().collect();
    let pipeline = BlockPipeline { grid, config, inputs, index_maps, space: Space::Smem };
    Ok(session::run(&pipeline, target, |_| {})?.schedule)
}

/// The grid and the index maps for a [`schedule`].
#[derive(Clone, Copy)]
pub enum Walk {
    /// As [`block_spec`] walks its one window.
    Blocks(IndexMap),
    /// As [`tpu_pipeline`] does.
    Diagonal,
}

fn block_index(map: IndexMap, step: &[i64]) -> Vec<i64> {
    match map {
        IndexMap::Grid => step.to_vec(),
        IndexMap::Zeros => vec![0; step.len()],
    }
}

fn block_counts(array: &[u64], block: &[Option<u64>]) -> Vec<u64> {
    array.iter().zip(block).map(|(extent, size)| extent.div_ceil(size.unwrap_or(1))).collect()
}

fn diagonal(operand: &Operand) -> super::IndexMap<'static> {
    let counts = block_counts(&operand.array_shape, &operand.block_shape);
    Box::new(move |step| counts.iter().map(|&count| step[0] % count as i64).collect())
}

fn add_inputs(blocks: &mut Blocks) {
    let inputs: Vec<_> = blocks.inputs.iter().map(Tensor::values).collect();
    for output in &mut blocks.outputs {
        let mut sum = ArrayD::zeros(output.shape());
        for input in &inputs {
            sum.iter_mut().zip(input.iter().cycle()).for_each(|(sum, value)| *sum += value);
        }
        *output = Tensor::from_values(output.dtype(), &sum);
    }
}
