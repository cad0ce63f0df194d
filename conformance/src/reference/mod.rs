//! What each single operation must give, worked out with plain index arithmetic and no unit of the
//! emulator.

pub mod copy;
pub mod mma;
mod pipeline;
mod ptx_mma;
pub mod tensor_copy;
mod tmem;

use ndarray::{ArrayD, IxDyn};
use tilesim_emulator::Stop;
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::{Config, Operation, Rule};
use tilesim_ops::single::{self, Failure, Tensor};

/// Why a legal config was not found equal to its reference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unequal {
    /// It is illegal on a chip, as the reference also says.
    Finding,
    Unsupported(String),
    /// The reference has no answer, for this reason.
    Undecided(&'static str),
    /// tilesim is at fault in this result, or the reference is.
    Differs {
        result: &'static str,
        detail: String,
    },
}

type Compared = Result<(), Unequal>;

/// Runs a config that passes its check, on inputs from `seed`, and compares every result.
pub fn compare(config: &Config, seed: u64) -> Compared {
    const MAX_ELEMENTS: u64 = 1 << 21;
    if elements(&config.operation) > MAX_ELEMENTS {
        return Err(Unequal::Undecided("its arrays are too large"));
    }
    let (target, random) = (config.target, &mut fastrand::Rng::with_seed(seed));
    match &config.operation {
        Operation::AsyncCopy(op) => copy::compare(op, target, random),
        Operation::SplatStore(op) => copy::compare_splat(op, target, random),
        Operation::Wgmma(op) => {
            mma::compare(&op.clone().into(), random, |inputs| single::wgmma(op, target, inputs))
        }
        Operation::Tcgen05Mma(op) => {
            mma::compare(op, random, |inputs| single::tcgen05_mma(op, target, inputs))
        }
        Operation::TensorCopy(op) => tensor_copy::compare(op, target, random),
        Operation::TmemRef(op) => tmem::compare(op, target, random),
        Operation::BlockSpec(op) => pipeline::compare_blocks(op, target, random),
        Operation::TpuPipeline(op) => pipeline::compare(op, target, random),
        _ => Err(Unequal::Undecided("its operation has no reference")),
    }
}

/// About how many elements a run handles. It saturates.
pub fn elements(operation: &Operation) -> u64 {
    fn count(shape: impl IntoIterator<Item = u64>) -> u64 {
        shape.into_iter().fold(1, u64::saturating_mul)
    }
    fn total<N>(arrays: Vec<(N, Dtype, Vec<u64>)>) -> u64 {
        arrays.into_iter().map(|array| count(array.2)).fold(0, u64::saturating_add)
    }
    let padded = |array: &[u64], block: &[Option<u64>]| {
        let sizes = array.iter().zip(block).map(|(&extent, size)| (extent, size.unwrap_or(1)));
        count(sizes.map(|(extent, size)| extent.checked_next_multiple_of(size).unwrap_or(u64::MAX)))
    };
    match operation {
        Operation::AsyncCopy(op) => {
            let buffers =
                count(op.slice_shape.iter().flatten().copied().chain([op.collective_size]));
            buffers.saturating_add(count(op.gmem_shape.iter().copied()))
        }
        Operation::SplatStore(op) => count(op.shape.iter().copied()),
        Operation::TensorCopy(op) => {
            let strides = op.strides.iter().flatten().zip(&op.shape);
            let reach = strides.map(|(stride, size)| stride.saturating_mul(*size) / 8);
            let sizes = [&op.shape, &op.box_shape].map(|it| count(it.iter().copied()));
            reach.chain(sizes).fold(0, u64::saturating_add)
        }
        Operation::Wgmma(op) => total(single::wgmma_inputs(op)),
        Operation::Tcgen05Mma(op) => total(single::tcgen05_mma_inputs(op)),
        Operation::TmemRef(op) => total(single::tmem_ref_inputs(op)),
        Operation::BlockSpec(op) => match &op.block_shape {
            Some(block) => padded(&op.array_shape, block),
            None => count(op.array_shape.iter().copied()),
        },
        Operation::TpuPipeline(op) => {
            let operands = op.inputs.iter().chain(&op.outputs).map(|operand| {
                let blocks = count(operand.block_sizes().chain([pipeline::STEPS]));
                blocks.saturating_add(count(operand.array_shape.iter().copied()))
            });
            let scratch = op.scratch.iter().map(|it| count(it.block_shape.iter().copied()));
            operands.chain(scratch).fold(0, u64::saturating_add)
        }
        _ => 0,
    }
}

impl<R: Rule> From<Failure<R>> for Unequal {
    fn from(failure: Failure<R>) -> Unequal {
        match failure {
            Failure::Stopped(Stop::Unsupported(cause)) => Unequal::Unsupported(cause.what),
            other => Unequal::Differs { result: "no result", detail: other.to_string() },
        }
    }
}

fn dims(shape: &[u64]) -> IxDyn {
    IxDyn(&host_shape(shape))
}

fn noise(dtype: Dtype, shape: &[u64], random: &mut fastrand::Rng) -> Tensor {
    let mask = if dtype == Dtype::Bool { 1 } else { u64::MAX };
    Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(dims(shape), || random.u64(..) & mask))
}

/// Numbers from `choices`, which `dtype` must hold exactly.
fn picked(dtype: Dtype, shape: &[u64], choices: &[f64], random: &mut fastrand::Rng) -> Tensor {
    let choices = Tensor::from_values(dtype, &ndarray::arr1(choices).into_dyn());
    let choices = choices.bits().as_slice().expect("a new array is dense");
    let pick = || choices[random.usize(..choices.len())];
    Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(dims(shape), pick))
}

/// Compares the elements of `result` in row-major order.
fn same<T: PartialEq + std::fmt::Debug>(
    result: &'static str,
    actual: impl IntoIterator<Item = T>,
    expected: impl IntoIterator<Item = T>,
) -> Compared {
    let (mut actual, mut expected) = (actual.into_iter(), expected.into_iter());
    for index in 0usize.. {
        let detail = match (actual.next(), expected.next()) {
            (None, None) => break,
            (Some(actual), Some(expected)) if actual == expected => continue,
            (Some(actual), Some(expected)) => {
                format!("element {index} is {actual:?}, and the reference has {expected:?}")
            }
            _ => format!("it and the reference differ in length, from element {index} on"),
        };
        return Err(Unequal::Differs { result, detail });
    }
    Ok(())
}
