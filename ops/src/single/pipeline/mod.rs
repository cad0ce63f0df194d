//! A TPU's block pipeline, with closures as its index maps and its body.

mod configs;
mod session;

use std::fmt;

use crate::config::Check;
use crate::config::block_spec::Origin;
use crate::config::tpu_pipeline::{Operand, Scratch, TpuPipeline, TpuPipelineError};
use serde::Serialize;
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_isa::tpu::Space;

pub use configs::{
    BlockSpecResult, Walk, block_spec, block_spec_inputs, schedule, tpu_pipeline,
    tpu_pipeline_inputs,
};

use super::{Failure, Tensor};

/// What a `pallas_call` is to a TPU: a grid, windows onto arrays in HBM, and scratch.
///
/// ```
/// use ndarray::Array2;
/// use tilesim_ops::single::{BlockPipeline, Event, Tensor, Window};
///
/// // Adds up the three blocks of columns in each block of rows.
/// let x = Tensor::from(Array2::<f32>::ones((16, 384)));
/// let result = BlockPipeline::new(&[2, 3])
///     .input(&x, Window::new(&[8, 128], |step| [step[0], step[1]]))
///     .output(x.dtype(), &[16, 128], Window::new(&[8, 128], |step| [step[0], 0]))
///     .run("tpu-v5e".parse()?, |blocks| {
///         let mut sum = blocks.inputs[0].to_array::<f32>().unwrap();
///         if blocks.step[1] > 0 {
///             sum += &blocks.outputs[0].to_array::<f32>().unwrap();
///         }
///         blocks.outputs[0] = sum.into();
///     })?;
///
/// assert_eq!(result.outputs[0], Array2::from_elem((16, 128), 3f32).into());
/// assert_eq!(result.vmem_bytes, 4 * 4096);
/// let is_write_back = |event: &&Event| matches!(event, Event::WriteBack { .. });
/// assert_eq!(result.schedule.iter().filter(is_write_back).count(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct BlockPipeline<'a> {
    grid: Vec<u64>,
    config: TpuPipeline,
    inputs: Vec<&'a Tensor>,
    /// Those of the inputs, then those of the outputs.
    index_maps: Vec<IndexMap<'a>>,
    /// Where the windows' buffers are.
    space: Space,
}

type IndexMap<'a> = Box<dyn Fn(&[i64]) -> Vec<i64> + 'a>;

/// How the body sees an array: a `pl.BlockSpec`.
pub struct Window<'a> {
    block_shape: Vec<Option<u64>>,
    buffer_count: u64,
    index_map: IndexMap<'a>,
}

/// What the body gets at each step. What it leaves in `outputs` and `scratch` is kept.
///
/// Memory that nothing has written, such as a new output block or the part of a block beyond its
/// array's edge, has all bits set: NaN in a float, and -1 in an integer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Blocks {
    /// The index along each axis of the grid.
    pub step: Vec<i64>,
    /// The current block of each input, without its squeezed dimensions.
    pub inputs: Vec<Tensor>,
    /// The current block of each output. Each must keep its type and shape.
    pub outputs: Vec<Tensor>,
    /// As the previous step left them. Each must keep its type and shape.
    pub scratch: Vec<Tensor>,
}

/// What a block pipeline computed, and how it moved its blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PipelineResult {
    /// The whole arrays. Blocks that no step visited have all bits set.
    pub outputs: Vec<Tensor>,
    /// In the order in which the events start.
    pub schedule: Vec<Event>,
    /// All windows and scratch, with their padding.
    pub vmem_bytes: u64,
}

/// A line of the schedule. It displays as `fetch input0[0, 1] into buffer 1`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A copy of a block from HBM into a window.
    Fetch {
        /// Counted from 0, in the order in which the inputs were added.
        input: usize,
        /// What the index map returned. It counts blocks, not elements.
        block: Vec<i64>,
        /// Which of the window's buffers: 0 or 1.
        buffer: usize,
    },
    /// One call of the body.
    Body {
        /// The index along each axis of the grid.
        step: Vec<i64>,
    },
    /// A copy of a block from a window back to HBM.
    WriteBack {
        /// Counted from 0, in the order in which the outputs were added.
        output: usize,
        /// What the index map returned. It counts blocks, not elements.
        block: Vec<i64>,
        /// Which of the window's buffers: 0 or 1.
        buffer: usize,
    },
}

impl<'a> Window<'a> {
    /// A double-buffered window. `index_map` turns a grid step into an index that counts blocks.
    pub fn new<I: Into<Vec<i64>>>(
        block_shape: &[u64],
        index_map: impl Fn(&[i64]) -> I + 'a,
    ) -> Self {
        let block_shape: Vec<_> = block_shape.iter().copied().map(Some).collect();
        Window::squeezed(&block_shape, index_map)
    }

    /// A window in which a dimension that is `None` has size 1, and is hidden from the body.
    pub fn squeezed<I: Into<Vec<i64>>>(
        block_shape: &[Option<u64>],
        index_map: impl Fn(&[i64]) -> I + 'a,
    ) -> Self {
        let index_map = Box::new(move |step: &[i64]| index_map(step).into());
        Window { block_shape: block_shape.into(), buffer_count: 2, index_map }
    }

    /// `pl.Buffered(buffer_count)`.
    pub fn buffered(self, buffer_count: u64) -> Self {
        Window { buffer_count, ..self }
    }

    fn onto(self, dtype: Dtype, array_shape: Vec<u64>) -> (Operand, IndexMap<'a>) {
        let Window { block_shape, buffer_count, index_map } = self;
        (Operand { array_shape, block_shape, dtype, buffer_count }, index_map)
    }
}

impl<'a> BlockPipeline<'a> {
    /// One core walks the whole grid, with the last axis fastest.
    pub fn new(grid: &[u64]) -> Self {
        let (config, space) = (TpuPipeline::new(Vec::new(), Vec::new()), Space::Vmem);
        BlockPipeline {
            grid: grid.into(),
            config,
            inputs: Vec::new(),
            index_maps: Vec::new(),
            space,
        }
    }

    /// Adds the next of [`Blocks::inputs`]. A block is fetched only when its index changes.
    pub fn input(mut self, array: &'a Tensor, window: Window<'a>) -> Self {
        let shape = array.shape().iter().map(|&size| size as u64).collect();
        let (operand, index_map) = window.onto(array.dtype(), shape);
        self.index_maps.insert(self.inputs.len(), index_map);
        self.config.inputs.push(operand);
        self.inputs.push(array);
        self
    }

    /// Adds the next of [`Blocks::outputs`]. A block is written back when left, and never fetched.
    pub fn output(mut self, dtype: Dtype, shape: &[u64], window: Window<'a>) -> Self {
        let (operand, index_map) = window.onto(dtype, shape.into());
        self.index_maps.push(index_map);
        self.config.outputs.push(operand);
        self
    }

    /// Adds the next of [`Blocks::scratch`]: a buffer in VMEM that lasts from step to step.
    pub fn scratch(mut self, dtype: Dtype, shape: &[u64]) -> Self {
        self.config.scratch.push(Scratch { block_shape: shape.into(), dtype });
        self
    }

    /// In place of the target's default.
    pub fn vmem_limit_bytes(mut self, bytes: u64) -> Self {
        self.config.vmem_limit_bytes = Some(bytes);
        self
    }

    /// Checks the block shapes and the VMEM use, then calls `body` at each step.
    pub fn run(
        &self,
        target: Target,
        body: impl FnMut(&mut Blocks),
    ) -> Result<PipelineResult, Failure<TpuPipelineError>> {
        self.config.check(target).map_err(Failure::Refused)?;
        session::run(self, target, body)
    }
}

/// What configs, messages and findings call an operand's array.
fn name(origin: Origin) -> String {
    match origin {
        Origin::Input(index) => format!("input{index}"),
        Origin::Output(index) => format!("output{index}"),
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Event::Fetch { input, block, buffer } => {
                write!(f, "fetch {}{block:?} into buffer {buffer}", name(Origin::Input(*input)))
            }
            Event::Body { step } => write!(f, "body {step:?}"),
            Event::WriteBack { output, block, buffer } => {
                let name = name(Origin::Output(*output));
                write!(f, "write back {name}{block:?} from buffer {buffer}")
            }
        }
    }
}
