//! What the options of `ptx` do to an MMA, in terms of plain matrices.

use ndarray::{Array2, Axis};
use tilesim_ops::config::mma::{PtxForm, Tcgen05Mma};
use tilesim_ops::single::{MmaInputs, Tensor};

use super::mma::{matrix, plain_product};

pub(super) fn product(op: &Tcgen05Mma, form: &PtxForm, inputs: &MmaInputs) -> Array2<f64> {
    let (rows, n) = (inputs.lhs.shape()[0], op.operands.n as usize);
    let before = inputs.acc.as_ref().map_or(Array2::zeros((rows, n)), matrix);
    let mut pass = MmaInputs { acc: None, ..inputs.clone() };
    if let Some(mask) = form.zero_column_mask {
        let shift = (mask >> 56) as usize;
        let mut rhs = inputs.rhs.bits().select(Axis(1), &Vec::from_iter(shift..shift + n));
        let parts = 128 / op.operands.m as usize;
        let zeros = (0..parts).flat_map(|part| sub_mask(mask, part).take(n / parts));
        for (mut column, _) in rhs.axis_iter_mut(Axis(1)).zip(zeros).filter(|it| it.1) {
            column.fill(0);
        }
        pass.rhs = Tensor::from_bits(inputs.rhs.dtype(), rhs);
    }
    let mut sum = &before / 2f64.powi(form.scale_input_d.into());
    let next_rows = Vec::from_iter((0..rows).map(|row| if row % 32 == 31 { row } else { row + 1 }));
    for _ in 0..=form.lhs_shifts {
        sum += &plain_product(&pass);
        pass.lhs = Tensor::from_bits(pass.lhs.dtype(), pass.lhs.bits().select(Axis(0), &next_rows));
    }
    for ((row, column), value) in sum.indexed_iter_mut() {
        if form.disabled_lanes.contains(&lane(op, row, column)) {
            *value = before[(row, column)];
        }
    }
    sum
}

/// Whether each column is zero, as a counter that runs through the two spans would have it.
fn sub_mask(mask: u64, part: usize) -> impl Iterator<Item = bool> {
    let [counts @ .., flags, skip_span, use_span, _] = mask.to_le_bytes();
    let span = move |is_zero: bool| if is_zero { skip_span } else { use_span };
    let mut is_zero = flags >> part & 1 != 0;
    let mut count = counts[part];
    std::iter::repeat_with(move || {
        let now = is_zero;
        (is_zero, count) =
            if count >= span(is_zero) { (!is_zero, 0) } else { (is_zero, count + 1) };
        now && flags >> 7 != 0
    })
}

/// The lane of an element of the result, without `.ws`. The second block's count from 128.
fn lane(op: &Tcgen05Mma, row: usize, column: usize) -> u32 {
    let (m, n) = (op.operands.m as usize, op.operands.n as usize);
    let own = match row % m {
        row if m == 128 => row,
        row if op.collective && !op.sparse => row + 64 * (2 * column / n),
        row => row / 16 * 32 + row % 16,
    };
    (row / m * 128 + own) as u32
}
