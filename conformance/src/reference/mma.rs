//! MMAs, on inputs for which no sum is rounded.

use ndarray::{Array2, ArrayD};
use tilesim_isa::number::Dtype;
use tilesim_ops::config::mma::{MmaError, Tcgen05Mma};
use tilesim_ops::single::{Failure, MmaInputs, Tensor, tcgen05_mma_inputs};

use super::{Compared, dims, picked, ptx_mma, same};

pub(super) fn compare(
    op: &Tcgen05Mma,
    random: &mut fastrand::Rng,
    run: impl FnOnce(&MmaInputs) -> Result<Tensor, Failure<MmaError>>,
) -> Compared {
    let inputs = exact_inputs(op, random);
    let actual = run(&inputs)?;
    let mut expected = match &op.ptx {
        Some(form) => ptx_mma::product(op, form, &inputs),
        None => plain_product(&inputs),
    };
    if let Dtype::Uint(bits) = actual.dtype() {
        expected.mapv_inplace(|sum| sum.rem_euclid(2f64.powi(bits.into())));
    }
    same("out", matrix(&actual), expected)
}

/// Small integers, and powers of two as scales. Half of the time there is an accumulator.
pub fn exact_inputs(op: &Tcgen05Mma, random: &mut fastrand::Rng) -> MmaInputs {
    let wanted = tcgen05_mma_inputs(op);
    let unit = 2f64.powi(op.ptx.as_ref().map_or(0, |form| form.scale_input_d).into());
    let make = |name: &str| {
        let (_, dtype, shape) = wanted.iter().find(|input| input.0 == name)?;
        let choices: &[f64] = match (name, dtype) {
            ("metadata", _) => return Some(metadata(op, shape, random)),
            ("acc", _) if random.bool() => return None,
            ("acc", _) if unit > 1.0 => &[-unit, 0.0, unit],
            ("lhs_scale" | "rhs_scale", _) => &[0.5, 1.0, 2.0],
            (_, Dtype::Uint(_)) => &[0.0, 1.0, 2.0],
            _ => &[-2.0, -1.0, 0.0, 1.0, 2.0],
        };
        Some(picked(*dtype, shape, choices, random))
    };
    MmaInputs::from_named(make).expect("an MMA takes an lhs and an rhs")
}

fn metadata(op: &Tcgen05Mma, shape: &[u64], random: &mut fastrand::Rng) -> Tensor {
    let pairs: &[[u64; 2]] = match op.operands.lhs_dtype.bits() {
        32 => &[[0, 1], [2, 3]],
        _ => &[[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]],
    };
    let mut places = std::iter::repeat_with(|| pairs[random.usize(..pairs.len())]).flatten();
    let places = ArrayD::from_shape_simple_fn(dims(shape), || places.next().unwrap_or(0));
    Tensor::from_bits(Dtype::Uint(2), places)
}

pub fn matrix(tensor: &Tensor) -> Array2<f64> {
    tensor.values().into_dimensionality().expect("an MMA's arrays are matrices")
}

pub fn plain_product(inputs: &MmaInputs) -> Array2<f64> {
    let (mut lhs, mut rhs) = (matrix(&inputs.lhs), matrix(&inputs.rhs));
    if let Some(metadata) = inputs.metadata.as_ref().map(matrix) {
        let mut dense = Array2::zeros((lhs.nrows(), rhs.nrows()));
        for ((row, kept), &value) in lhs.indexed_iter() {
            let column = match metadata.ncols() * 2 / lhs.ncols() {
                4 => 2 * kept + metadata[(row, 2 * kept)] as usize / 2,
                2 => kept / 2 * 4 + metadata[(row, kept)] as usize,
                _ => kept / 4 * 8 + 2 * metadata[(row, kept / 2)] as usize + kept % 2,
            };
            dense[(row, column)] = value;
        }
        lhs = dense;
    }
    if let Some([lhs_scale, rhs_scale]) =
        inputs.scales.as_ref().map(|scales| scales.each_ref().map(matrix))
    {
        let block = rhs.nrows() / lhs_scale.ncols();
        lhs.indexed_iter_mut().for_each(|((row, k), value)| *value *= lhs_scale[(row, k / block)]);
        rhs.indexed_iter_mut()
            .for_each(|((k, column), value)| *value *= rhs_scale[(column, k / block)]);
    }
    let product = lhs.dot(&rhs);
    inputs.acc.as_ref().map_or(product.clone(), |acc| product + matrix(acc))
}
