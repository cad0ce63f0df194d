//! TMEM references: where their elements lie, and what views and aliases of them see.

use std::ops::Range;

use crate::config::Check;
use crate::config::tmem_ref::{Access, TmemLayout, TmemRef, TmemRefError};
use ndarray::{Array2, ArrayD, IxDyn};
use tilesim_isa::Target;
use tilesim_isa::gpu::tcgen05::TMEM_LANES;
use tilesim_isa::host_shape;
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::Chip;

use super::{Failure, Script, Tensor};

const LANES: usize = TMEM_LANES as usize;
const OTHER_DTYPE: Dtype = Dtype::Float(Float::F32);

/// Tensor memory after [`tmem_ref`]'s stores.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TmemResult {
    /// The columns that hold the reference.
    pub columns: Range<u64>,
    /// Those of the second reference, if there is an `other_shape`.
    pub other_columns: Option<Range<u64>>,
    /// The whole allocation, as 128 lanes by columns. Cells that no reference covers are zero.
    pub raw: Array2<u32>,
    /// What the `async_load` returns, if that is the access.
    pub loaded: Option<Tensor>,
    /// What the other reference holds in the end.
    pub other: Option<Tensor>,
}

/// The name, type and shape of each array that [`tmem_ref`] takes.
pub fn tmem_ref_inputs(op: &TmemRef) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    let other = op.other_shape.clone().map(|shape| ("other", OTHER_DTYPE, shape));
    [("value", op.dtype, op.shape.clone())].into_iter().chain(other).collect()
}

/// Stores `other` into the other reference, then `value` into the reference, and loads both.
///
/// An aliased `other` is therefore overwritten where the two overlap.
///
/// ```
/// use ndarray::Array2;
/// use tilesim_ops::single::{Tensor, tmem_ref};
/// use tilesim_ops::config::tmem_ref::TmemRef;
/// use tilesim_isa::number::Dtype;
///
/// let op = TmemRef { packed: Some(true), ..TmemRef::new([128, 8], Dtype::Uint(16)) };
/// let value = Array2::from_shape_fn((128, 8), |(row, column)| (16 * row + column) as u16);
/// let result = tmem_ref(&op, "b200".parse()?, &Tensor::from(value), None)?;
/// assert_eq!(result.columns, 0..4);
/// assert_eq!(result.raw[[1, 2]], 0x0015_0014);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn tmem_ref(
    op: &TmemRef,
    target: Target,
    value: &Tensor,
    other: Option<&Tensor>,
) -> Result<TmemResult, Failure<TmemRefError>> {
    op.check(target).map_err(Failure::Refused)?;
    let Chip::Gpu(chip) = target.chip else { unreachable!("only GPUs pass the check") };
    value.expect("value", op.dtype, &op.shape).map_err(Failure::Inputs)?;
    let own = Placed::new(op.layout().map_err(Failure::Refused)?, op.dtype, &op.shape, 0);
    let second = match (op.other_layout().map_err(Failure::Refused)?, &op.other_shape, other) {
        (Some(layout), Some(shape), Some(other)) => {
            other.expect("other", OTHER_DTYPE, shape).map_err(Failure::Inputs)?;
            let first = if op.aliased { 0 } else { own.layout.aligned_columns() };
            Some((Placed::new(layout, OTHER_DTYPE, shape, first), other))
        }
        (None, _, None) => None,
        _ => return Err(Failure::Inputs("`other` and `other_shape` go together".into())),
    };
    let view = (op.access == Some(Access::AsyncLoad)).then(|| own.sliced(op)).transpose();
    let view = view.map_err(Failure::Refused)?;

    let blocks = 1 + usize::from(op.collective);
    let stores = || second.iter().map(|(placed, other)| (placed, *other)).chain([(&own, value)]);
    let end = stores().map(|(placed, _)| placed.columns().end).fold(0, u64::max);
    let mut script = Script::new(chip, blocks as u32, TMEM_LANES, 4);
    let tmem = script.allocate_tmem(end, op.collective, 0);
    let zeros = vec![script.constant(0); tmem.columns as usize];
    script.store_tmem(&tmem, 0, &zeros);
    for (placed, tensor) in stores() {
        let registers = script.load_words("value", &placed.cells(tensor).repeat(blocks));
        script.store_tmem(&tmem, placed.first, &registers);
    }
    let loads = [view.as_ref(), second.as_ref().map(|(placed, _)| placed)];
    for columns in
        loads.iter().flatten().map(|placed| placed.columns()).chain(Some(0..tmem.columns))
    {
        let registers = script.load_tmem(&tmem, columns);
        script.store_words("loaded", &registers);
    }
    script.free_tmem(&tmem);

    // The blocks of a pair hold the same, so the first stands for both.
    let mut buffers = script.run()?;
    let mut take = |columns: u64| {
        let bytes = buffers.pop().unwrap_or_default();
        let cells = bytes.as_chunks().0;
        Array2::from_shape_fn((LANES, columns as usize), |(lane, column)| {
            u32::from_le_bytes(cells[lane * columns as usize + column])
        })
    };
    let raw = take(tmem.columns);
    let [other, loaded] = [loads[1], loads[0]]
        .map(|placed| placed.map(|placed| placed.tensor(&take(placed.layout.columns()))));
    let other_columns = loads[1].map(Placed::columns);
    Ok(TmemResult { columns: own.columns(), other_columns, raw, loaded, other })
}

/// A reference or a view, at its place in the allocation.
#[derive(Clone)]
struct Placed {
    layout: TmemLayout,
    dtype: Dtype,
    shape: Vec<usize>,
    first: u64,
}

impl Placed {
    fn new(layout: TmemLayout, dtype: Dtype, shape: &[u64], first: u64) -> Placed {
        Placed { layout, dtype, shape: host_shape(shape), first }
    }

    /// A slice is a narrower reference at a later column.
    fn sliced(&self, op: &TmemRef) -> Result<Placed, TmemRefError> {
        let Some([start, size]) = op.column_slice else { return Ok(self.clone()) };
        let shape = [self.layout.shape()[0], size];
        let layout = TmemLayout::infer(&shape, op.dtype, op.packed, op.collective)?;
        Ok(Placed::new(layout, op.dtype, &shape, self.first + self.layout.cell(0, start).column))
    }

    fn columns(&self) -> Range<u64> {
        self.first..self.first + self.layout.columns()
    }

    /// The lane, the column and the lowest bit of an element, by its row-major index.
    fn locate(&self, index: usize) -> (usize, usize, u64) {
        let (index, width) = (index as u64, self.layout.shape()[1]);
        let cell = self.layout.cell(index / width, index % width);
        (cell.lane as usize, cell.column as usize, cell.slot * u64::from(self.dtype.bits()))
    }

    /// The cells of `tensor`, lane after lane.
    fn cells(&self, tensor: &Tensor) -> Vec<u32> {
        let columns = self.layout.columns() as usize;
        let mut cells = vec![0; LANES * columns];
        for (index, &bits) in tensor.bits().iter().enumerate() {
            let (lane, column, shift) = self.locate(index);
            cells[lane * columns + column] |= (bits as u32) << shift;
        }
        cells
    }

    fn tensor(&self, cells: &Array2<u32>) -> Tensor {
        let mut bits = ArrayD::zeros(IxDyn(&self.shape));
        for (index, element) in bits.iter_mut().enumerate() {
            let (lane, column, shift) = self.locate(index);
            *element = u64::from(cells[[lane, column]] >> shift);
        }
        Tensor::from_bits(self.dtype, bits)
    }
}
