//! TMEM references, by the tilings of JAX's `TMEMLayout`s.

use std::ops::Range;

use ndarray::{Array2, s};
use tilesim_isa::Target;
use tilesim_ops::config::tmem_ref::TmemRef;
use tilesim_ops::single::{Tensor, tmem_ref, tmem_ref_inputs};

use super::{Compared, noise, same};

/// Lanes by cells: splits the array into tiles, and brings the warp and lane dimensions to the front.
fn image(tensor: &Tensor, packed: bool, collective: bool) -> Array2<u32> {
    let &[.., rows, columns] = tensor.shape() else { unreachable!("the check needs a matrix") };
    let matrices = tensor.bits().len() / rows / columns;
    let (tiled, order) = match (rows, collective) {
        (128, _) => ([matrices, 4, 32, 1, columns], [1, 3, 2, 0, 4]),
        (_, false) => ([matrices, 4, 16, 2, columns / 2], [1, 3, 2, 0, 4]),
        (_, true) => ([matrices, 2, 32, 2, columns / 2], [3, 1, 2, 0, 4]),
    };
    let tiles = tensor
        .bits()
        .to_shape(tiled)
        .expect("the check allows only whole tiles")
        .permuted_axes(order);
    let (elements, bits) = (Vec::from_iter(tiles.iter().copied()), tensor.dtype().bits());
    let cells = elements.chunks(if packed { 32 / bits as usize } else { 1 });
    let cells: Vec<u32> =
        cells.map(|cell| cell.iter().rfold(0, |word, part| word << bits | part) as u32).collect();
    Array2::from_shape_vec((128, cells.len() / 128), cells)
        .expect("the check allows only whole tiles")
}

pub(super) fn compare(op: &TmemRef, target: Target, random: &mut fastrand::Rng) -> Compared {
    let arrays = tmem_ref_inputs(op).into_iter();
    let inputs: Vec<_> = arrays.map(|(_, dtype, shape)| noise(dtype, &shape, random)).collect();
    let result = tmem_ref(op, target, &inputs[0], inputs.get(1))?;

    let own = image(&inputs[0], op.packed == Some(true), op.collective);
    let other = inputs.get(1).map(|other| {
        let cells = image(other, false, op.collective);
        let first = if op.aliased { 0 } else { own.ncols().next_multiple_of(4) };
        (first..first + cells.ncols(), cells)
    });
    let end = own.ncols().max(other.as_ref().map_or(0, |other| other.0.end));
    let mut raw = Array2::zeros((128, end.next_power_of_two().max(32)));
    if let Some((columns, cells)) = &other {
        raw.slice_mut(s![.., columns.clone()]).assign(cells);
    }
    raw.slice_mut(s![.., ..own.ncols()]).assign(&own);

    let other = other.map(|other| other.0);
    let widened = |columns: Range<usize>| columns.start as u64..columns.end as u64;
    same("columns", [result.columns], [widened(0..own.ncols())])?;
    same("other_columns", result.other_columns, other.clone().map(widened))?;
    same("tmem_raw", &result.raw, &raw)?;
    let seen = result.other.map(|other| image(&other, false, op.collective));
    let expected = other.map(|columns| raw.slice(s![.., columns]));
    same("other_after", seen.iter().flatten(), expected.into_iter().flatten())?;
    let loaded = op.access.map(|_| {
        let [start, size] = op.column_slice.unwrap_or([0, op.shape[1]]).map(|size| size as usize);
        inputs[0].bits().slice(s![.., start..start + size])
    });
    same("loaded", result.loaded.iter().flat_map(Tensor::bits), loaded.into_iter().flatten())
}
