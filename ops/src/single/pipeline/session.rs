//! One run of a [`BlockPipeline`]: it turns tensors into the TPU's bytes and lanes, and back.

use std::marker::PhantomData;

use crate::config::Rule;
use crate::config::block_spec::Origin;
use crate::config::tpu_pipeline::Operand;
use ndarray::{ArrayD, IxDyn};
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::{self, Buffer, Indexing, Space, vmem};
use tilesim_isa::{SiteId, Sites, Target};

use super::{BlockPipeline, Blocks, Event, PipelineResult, name};
use crate::single::{Failure, Tensor};
use tilesim_emulator::tpu::hosted::{self, Direction, Dma, Host};
use tilesim_emulator::{Actor, Buffers, Fault};

/// A [`Tensor`] of this many takes 1 GiB.
const MAX_ELEMENTS: u64 = 1 << 27;
/// Each step adds to the schedule.
const MAX_STEPS: u64 = 1 << 20;

struct Session<'p, 'a, B, R> {
    pipeline: &'p BlockPipeline<'a>,
    body: B,
    scratch: Vec<Tensor>,
    schedule: Vec<Event>,
    rules: PhantomData<R>,
}

/// Runs a pipeline that has passed a check of the rules `R`.
pub(super) fn run<R: Rule>(
    pipeline: &BlockPipeline,
    target: Target,
    body: impl FnMut(&mut Blocks),
) -> Result<PipelineResult, Failure<R>> {
    let Chip::Tpu(chip) = target.chip else { unreachable!("every check refuses a GPU") };
    let config = &pipeline.config;
    check_limits(pipeline)?;
    let windows: Vec<_> = config
        .operands()
        .map(|(origin, operand)| window(origin, operand, pipeline.space))
        .collect();
    let inputs: Vec<_> = pipeline.inputs.iter().map(|input| input.to_bytes()).collect();
    let bytes = |output: &Operand| output.dtype.bytes(&output.array_shape).unwrap_or_default();
    let mut outputs: Vec<_> = config.outputs.iter().map(|o| vec![0; bytes(o) as usize]).collect();
    let buffers = Buffers {
        inputs: inputs.iter().map(Vec::as_slice).collect(),
        outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
    };
    let scratch = config.scratch.iter().map(|scratch| {
        Tensor::from_bits(
            scratch.dtype,
            ArrayD::from_elem(host_shape(&scratch.block_shape), u64::MAX),
        )
    });
    let (scratch, schedule) = (scratch.collect(), Vec::new());
    let mut session = Session { pipeline, body, scratch, schedule, rules: PhantomData };
    hosted::run(chip, &pipeline.grid, &windows, buffers, &mut session)?;
    let outputs = config.outputs.iter().zip(outputs).map(|(output, bytes)| {
        Tensor::from_bytes(output.dtype, &host_shape(&output.array_shape), &bytes)
            .expect("the bytes were sized for this shape")
    });
    let vmem_bytes = if pipeline.space == Space::Vmem { config.vmem_bytes() } else { 0 };
    Ok(PipelineResult { outputs: outputs.collect(), schedule: session.schedule, vmem_bytes })
}

fn check_limits<R: Rule>(pipeline: &BlockPipeline) -> Result<(), Failure<R>> {
    let config = &pipeline.config;
    let steps = product(pipeline.grid.iter().copied());
    if steps > MAX_STEPS {
        return Err(unsupported(format!("a grid of {steps} steps (at most {MAX_STEPS})")));
    }
    let mut elements = 0u64;
    for (_, operand) in config.operands() {
        if ![2, 4, 8, 16, 32].contains(&operand.dtype.bits()) {
            return Err(unsupported(format!("{} on a TPU", operand.dtype)));
        }
        elements = elements.saturating_add(product(operand.array_shape.iter().copied()));
        elements = elements.saturating_add(product(operand.block_sizes()));
    }
    let scratch = config.scratch.iter().map(|scratch| product(scratch.block_shape.iter().copied()));
    check_elements(scratch.fold(elements, u64::saturating_add))
}

pub(super) fn check_elements<R: Rule>(elements: u64) -> Result<(), Failure<R>> {
    if elements > MAX_ELEMENTS {
        return Err(unsupported(format!("a run on {elements} elements (at most {MAX_ELEMENTS})")));
    }
    Ok(())
}

fn unsupported<R: Rule>(what: String) -> Failure<R> {
    Fault::unsupported(what).at(&Sites::default()[SiteId::UNKNOWN], Actor::Launch).into()
}

pub(super) fn product(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(1, u64::saturating_mul)
}

fn window(origin: Origin, operand: &Operand, space: Space) -> (tpu::Operand, tpu::Window) {
    let place = match origin {
        Origin::Input(index) => tpu::Operand::Input(index),
        Origin::Output(index) => tpu::Operand::Output(index),
    };
    let (shape, element_bits) = (operand.block_sizes().collect(), operand.dtype.bits());
    let window = tpu::Window {
        array_shape: operand.array_shape.clone(),
        block: Buffer {
            name: name(origin),
            space,
            shape,
            element_bits,
            dtype: Some(operand.dtype),
        },
        indexing: Indexing::Blocked,
        double_buffered: operand.buffer_count == 2
            && !vmem::covers(&operand.array_shape, operand.block_sizes()),
        fetches: matches!(origin, Origin::Input(_)),
        writes_back: matches!(origin, Origin::Output(_)),
        site: SiteId::UNKNOWN,
    };
    (place, window)
}

/// The block's shape without its squeezed dimensions.
fn visible_shape(operand: &Operand) -> Vec<u64> {
    operand.block_shape.iter().flatten().copied().collect()
}

fn tensor(dtype: Dtype, shape: &[u64], lanes: &[u32]) -> Tensor {
    let bits = lanes.iter().map(|&lane| lane.into()).collect();
    let bits = ArrayD::from_shape_vec(IxDyn(&host_shape(shape)), bits);
    Tensor::from_bits(dtype, bits.expect("a buffer has a lane for each element"))
}

fn signed(step: &[u64]) -> Vec<i64> {
    step.iter().map(|&index| index as i64).collect()
}

impl<B: FnMut(&mut Blocks), R: Rule> Host for Session<'_, '_, B, R> {
    type Error = Failure<R>;

    fn block_index(&self, window: usize, step: &[u64]) -> Vec<i64> {
        self.pipeline.index_maps[window](&signed(step))
    }

    fn started(&mut self, Dma { direction, window, block, buffer }: Dma) {
        self.schedule.push(match direction {
            Direction::Fetch => Event::Fetch { input: window, block, buffer },
            Direction::WriteBack => {
                Event::WriteBack { output: window - self.pipeline.inputs.len(), block, buffer }
            }
        });
    }

    fn body(&mut self, step: &[u64], lanes: &mut [Vec<u32>]) -> Result<(), Failure<R>> {
        let config = &self.pipeline.config;
        let mut inputs: Vec<_> = (config.operands().zip(&*lanes))
            .map(|((_, operand), lanes)| tensor(operand.dtype, &visible_shape(operand), lanes))
            .collect();
        let (outputs, scratch) =
            (inputs.split_off(config.inputs.len()), std::mem::take(&mut self.scratch));
        let mut blocks = Blocks { step: signed(step), inputs, outputs, scratch };
        self.schedule.push(Event::Body { step: signed(step) });
        (self.body)(&mut blocks);

        let misfit = |cause| Failure::Inputs(format!("after the body at step {step:?}, {cause}"));
        let Blocks { outputs, scratch, .. } = blocks;
        if (outputs.len(), scratch.len()) != (config.outputs.len(), config.scratch.len()) {
            return Err(misfit("`outputs` or `scratch` has another length".into()));
        }
        for (index, (block, output)) in outputs.iter().zip(&config.outputs).enumerate() {
            let name = format!("outputs[{index}]");
            block.expect(&name, output.dtype, &visible_shape(output)).map_err(misfit)?;
            lanes[config.inputs.len() + index] = block.bits().iter().map(|&b| b as u32).collect();
        }
        for (index, (block, declared)) in scratch.iter().zip(&config.scratch).enumerate() {
            let name = format!("scratch[{index}]");
            block.expect(&name, declared.dtype, &declared.block_shape).map_err(misfit)?;
        }
        self.scratch = scratch;
        Ok(())
    }
}
