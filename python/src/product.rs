//! The tensor core's product, for the matmuls around a kernel.

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyInterruptedError;
use pyo3::prelude::*;
use tilesim::{Buffers, Dtype};
use tilesim_emulator::tensor_core;
use tilesim_isa::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Element};
use tilesim_isa::target::{Chip, Target};

use crate::{Interrupt, buffers, value_error};

/// Sets the f32 `out` to `a` times the transpose of `b`, whose rows have `row_bytes`.
#[pyfunction]
pub fn product(
    target: &str,
    dtype: &str,
    operands: [PyBuffer<u8>; 2],
    row_bytes: usize,
    out: PyBuffer<u8>,
    interrupt: &Bound<'_, Interrupt>,
) -> PyResult<()> {
    let Dtype::Float(format) = dtype.parse().map_err(value_error)? else {
        return Err(value_error("the operands must be floats"));
    };
    let Target { chip: Chip::Gpu(chip), .. } = target.parse().map_err(value_error)? else {
        return Err(value_error("the target must be a GPU"));
    };
    let (unit, element) = (chip.fastest_unit(), Element::Float(format));
    let arithmetic =
        Arithmetic { unit, a: element, b: element, d: Accumulator::F32, saturate: false };
    if !arithmetic.is_legal() {
        return Err(value_error(format!("the tensor core of {target} does not multiply {dtype}")));
    }
    let flag = &interrupt.get().0;
    let multiply = |Buffers { inputs, mut outputs }: Buffers| {
        let (rows, mut sums) =
            ([0, 1].map(|side| inputs[side].as_chunks().0), vec![0; outputs[0].len() / 4]);
        tensor_core::product(arithmetic, rows, row_bytes / DEPTH_BYTES, &mut sums, flag)?;
        let words = outputs[0].as_chunks_mut().0.iter_mut();
        words.zip(sums).for_each(|(word, sum)| *word = sum.to_le_bytes());
        Ok::<_, tilesim_emulator::Stop>(())
    };
    buffers::lend(&operands, &[out], |buffers| interrupt.py().detach(|| multiply(buffers)))
        .map_err(value_error)?
        .map_err(|stop| PyInterruptedError::new_err(stop.to_string()))
}
