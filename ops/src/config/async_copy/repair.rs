//! The copies nearest to one that breaks a rule.

use super::plan::CHUNK_BITS;
use super::{AsyncCopy, AsyncCopyError as Error, Direction, ReductionOp};
use tilesim_isa::gpu::Swizzle;
use tilesim_isa::gpu::tma::MAX_BOX_SIZE;
use tilesim_isa::number::Dtype;

impl AsyncCopy {
    /// Nearest first. Some may leave `error` as it is.
    pub(super) fn candidates(&self, error: &Error) -> Vec<AsyncCopy> {
        let bits = u64::from(self.dtype.bits().max(1));
        let chunk = (CHUNK_BITS / bits).max(1);
        let untransposed = self.with(|c| c.transpose = None);
        let alone = self.with(|c| c.collective_size = 1);
        match *error {
            Error::Target(_) | Error::NoTma(_) => Vec::new(),
            Error::Malformed { field, .. } => vec![self.well_formed(field)],
            Error::NegativeStart(_) => {
                let starts = self.slice_start.iter().flatten().zip(&self.slice_shape);
                let starts = starts.map(|(&start, length)| length.map_or(start, |_| start.max(0)));
                vec![AsyncCopy { slice_start: Some(starts.collect()), ..self.clone() }]
            }
            Error::SmemLimit { bytes, limit } => {
                let excess = bytes.div_ceil(limit.into());
                let natural = self.with(|c| c.smem_shape = None);
                let smaller = (0..self.slice_shape.len()).map(|axis| {
                    natural.with_lengths(|at, length, tile| {
                        if at == axis { (length / excess / tile).max(1) * tile } else { length }
                    })
                });
                std::iter::once(natural.clone()).chain(smaller).collect()
            }
            Error::ReductionType { op, dtype } => {
                let ops = [Some(sibling(op, dtype)), None];
                ops.map(|op| self.with(|c| c.reduction_op = op)).into()
            }
            Error::CollectiveStore => vec![alone],
            Error::SliceTiling { .. } => {
                let rounded = |which: usize| {
                    self.with_lengths(|_, length, tile| multiples(length, tile)[which])
                };
                vec![rounded(0), rounded(1)]
            }
            Error::SmemShape { ref slice, .. } => {
                vec![self.with(|c| c.smem_shape = Some(slice.clone()))]
            }
            Error::GmemStrides => self.padded(self.gmem_shape.len().saturating_sub(1), chunk),
            Error::ArrayTiling { dimension, tile, .. } => {
                let mut axes: Vec<usize> = (0..self.slice_shape.len()).collect();
                axes.sort_by_key(|&axis| self.slice_shape[axis].is_some());
                axes.get(dimension).map_or(Vec::new(), |&axis| self.padded(axis, tile))
            }
            Error::Rank => {
                let indexed = |count| {
                    untransposed
                        .with(|c| c.slice_shape.iter_mut().take(count).for_each(|s| *s = None))
                };
                let untiled = untransposed.with(|c| c.tiling = None);
                let counts = 1..=self.slice_shape.len().saturating_sub(self.tiles().len().max(1));
                counts.map(indexed).chain([untiled]).collect()
            }
            Error::CollectiveSplit { blocks, .. } => {
                let sizes = [16, 8, 4, 3, 2, 1].into_iter().filter(|&size| size < blocks);
                sizes.map(|size| self.with(|c| c.collective_size = size)).collect()
            }
            Error::RowBits(row_bits) => {
                let rows = multiples(row_bits / bits, chunk).map(|row| self.with_row(row));
                [untransposed, alone].into_iter().chain(rows).collect()
            }
            Error::SwizzleWidth { expected, actual, .. } => {
                let mut repairs = vec![self.with_row(expected.max(1))];
                if self.tiles().is_empty() && actual.is_multiple_of(expected) {
                    repairs.push(untransposed.with(|c| c.tiling = Some(vec![8, expected])));
                }
                let fitting = Swizzle::from_span(actual.saturating_mul(bits) / 8);
                repairs.push(self.with(|c| c.swizzle = fitting.map(|s| s.span().into())));
                repairs
            }
            Error::BoxSize(_) => vec![
                self.with_lengths(|_, length, tile| length.min(tile.saturating_mul(MAX_BOX_SIZE))),
                untransposed.with(|c| c.tiling = None),
            ],
            Error::Dtype(dtype) => {
                let width = dtype.bits().clamp(8, 64).next_power_of_two();
                vec![self.with(|c| c.dtype = Dtype::Uint(width as u8))]
            }
            Error::LastStride(_) => vec![untransposed.clone(), untransposed.with_row(chunk)],
            Error::ReducingLoad => vec![
                self.with(|c| c.reduction_op = None),
                self.with(|c| c.direction = Direction::SmemToGmem),
            ],
            Error::SwizzleSize(_) => vec![self.with(|c| c.swizzle = None)],
            Error::ClusterSize { limit, .. } => {
                vec![self.with(|c| c.collective_size = limit.into())]
            }
        }
    }

    fn with(&self, change: impl FnOnce(&mut AsyncCopy)) -> AsyncCopy {
        let mut copy = self.clone();
        change(&mut copy);
        copy
    }

    /// `change` takes the axis, its length and its tile size, which is 1 if it has none.
    fn with_lengths(&self, change: impl Fn(usize, u64, u64) -> u64) -> AsyncCopy {
        let mut tiles = self.tiles().iter().rev();
        self.with(|c| {
            for (axis, length) in c.slice_shape.iter_mut().enumerate().rev() {
                *length = length.map(|l| change(axis, l, tiles.next().map_or(1, |&t| t.max(1))));
            }
        })
    }

    /// Sets the innermost dimension of the tile, or else of the slice.
    fn with_row(&self, row: u64) -> AsyncCopy {
        self.with(|c| {
            match (c.tiling.as_mut().and_then(|t| t.last_mut()), c.slice_shape.last_mut()) {
                (Some(tile), Some(Some(_))) => *tile = row,
                (_, Some(length)) => *length = Some(row),
                _ => {}
            }
        })
    }

    fn padded(&self, axis: usize, unit: u64) -> Vec<AsyncCopy> {
        let sizes = self.gmem_shape.get(axis).into_iter().flat_map(|&size| multiples(size, unit));
        sizes.map(|size| self.with(|c| c.gmem_shape[axis] = size)).collect()
    }

    fn well_formed(&self, field: &str) -> AsyncCopy {
        self.with(|c| match field {
            "gmem_shape" => c.gmem_shape.iter_mut().for_each(|size| *size = (*size).max(1)),
            "slice_shape" => {
                c.slice_shape.resize(c.gmem_shape.len(), Some(0));
                for (length, &size) in c.slice_shape.iter_mut().zip(&c.gmem_shape) {
                    *length = length.map(|length| if length == 0 { size } else { length });
                }
            }
            "dtype" => c.dtype = Dtype::Uint(8),
            "slice_start" => c.slice_start = None,
            "tiling" => c.tiling = None,
            "transpose" => c.transpose = None,
            _ => c.collective_size = 1,
        })
    }
}

/// The positive multiples of `unit` on either side of `value`, the nearer first.
fn multiples(value: u64, unit: u64) -> [u64; 2] {
    let below = (value / unit).max(1) * unit;
    let above = value.checked_next_multiple_of(unit).unwrap_or(below);
    if value.abs_diff(below) < above.abs_diff(value) { [below, above] } else { [above, below] }
}

/// The same reduction under the name that it has for `dtype`.
fn sibling(op: ReductionOp, dtype: Dtype) -> ReductionOp {
    use ReductionOp::*;
    let [min, max] = match dtype {
        Dtype::Int(_) => [Smin, Smax],
        Dtype::Uint(_) => [Umin, Umax],
        _ => [Min, Max],
    };
    match op {
        Min | Smin | Umin => min,
        Max | Smax | Umax => max,
        other => other,
    }
}
