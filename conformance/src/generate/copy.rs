//! Async copies and splat stores.

use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::async_copy::{AsyncCopy, Direction, ReductionOp};
use tilesim_ops::config::splat_store::SplatStore;

fn dtype() -> impl Strategy<Value = Dtype> {
    let floats = [Float::F32, Float::F16, Float::Bf16, Float::E4m3, Float::E2m1].map(Dtype::Float);
    let integers = [2, 4, 8, 16, 32, 64].map(Dtype::Int);
    select([&floats[..], &integers, &[Dtype::Uint(32), Dtype::Uint(64)]].concat())
}

fn any_dtype() -> impl Strategy<Value = Dtype> {
    let odd = [
        Dtype::Bool,
        Dtype::Float(Float::E4m3Fnuz),
        Dtype::Float(Float::F64),
        Dtype::Float(Float::E3m2),
    ];
    prop_oneof![9 => dtype(), 1 => select(odd.to_vec())]
}

pub fn reduction_op() -> impl Strategy<Value = ReductionOp> {
    use ReductionOp::*;
    select(&[Add, Min, Max, Umin, Umax, Smin, Smax, Inc, Dec, And, Or, Xor][..])
}

/// Loads that mostly pass their check. Each starts inside its array, on a tile and on 16 bytes,
/// and may reach beyond the end.
pub fn aligned_load() -> impl Strategy<Value = AsyncCopy> {
    // Each dimension is drawn in its own unit: the array's size, the slice's length and its start.
    let dimension = || (1..4u64, weighted(0.6, 1..4u64), 0..3u64);
    let layout = (select(&[16u64, 32, 64, 128][..]), any::<bool>(), weighted(0.4, any::<u64>()));
    (dtype(), vec(dimension(), 1..7), layout, select(&[1u64, 1, 1, 2, 4, 6][..])).prop_map(
        |(dtype, dimensions, (swizzle, tiled, shuffle), collective_size)| {
            let (rank, row) = (dimensions.len(), swizzle * 8 / u64::from(dtype.bits()));
            let tiled = tiled && rank > 1;
            let mut copy = AsyncCopy { collective_size, ..AsyncCopy::new(&[], dtype, &[]) };
            for (from_end, (size, length, start)) in (0..rank).rev().zip(dimensions) {
                let (unit, length) = match from_end {
                    0 if !tiled && swizzle > 16 => (row, Some(1)),
                    0 => (row, length.or(Some(1))),
                    1 if tiled => (8, length.or(Some(1))),
                    1 => (4, length),
                    _ => (1, length),
                };
                copy.gmem_shape.push(size * unit);
                copy.slice_shape.push(length.map(|length| length * unit));
                copy.slice_start.get_or_insert_default().push((start % size * unit) as i64);
            }
            (copy.swizzle, copy.tiling) = (Some(swizzle), tiled.then(|| vec![8, row]));
            copy.transpose = shuffle.map(|mut draw| {
                let mut order: Vec<usize> = (0..copy.transformed_shape().len()).collect();
                for axis in 1..order.len().saturating_sub(1) {
                    order.swap(axis, draw as usize % (axis + 1));
                    draw >>= 8;
                }
                order
            });
            copy
        },
    )
}

/// An [`aligned_load`] in which any of the fields may have been replaced, with sizes from `size`.
pub fn async_copy(size: BoxedStrategy<u64>) -> impl Strategy<Value = AsyncCopy> {
    let sizes = || weighted(0.08, vec(size.clone(), 0..4));
    let entry = || weighted(0.25, (0..6usize, size.clone()));
    let start = prop_oneof![9 => -40..40i64, 1 => select(&[i64::MIN, 1 << 31, i64::MAX][..])];
    let entries = (entry(), entry(), weighted(0.3, (0..6usize, start)));
    let lists = (sizes(), sizes(), sizes(), weighted(0.1, vec(0..4usize, 0..5)));
    let scalars = (
        weighted(0.1, any_dtype()),
        weighted(0.15, prop_oneof![select(&[32, 64, 128][..]), size.clone()]),
        weighted(0.1, size.clone()),
        weighted(0.1, reduction_op()),
    );
    (aligned_load(), entries, lists, scalars, proptest::bool::weighted(0.3)).prop_map(
        |(mut copy, (size, length, start), lists, scalars, stores)| {
            let rank = copy.gmem_shape.len();
            size.into_iter().for_each(|(axis, size)| copy.gmem_shape[axis % rank] = size);
            length.into_iter().for_each(|(axis, size)| copy.slice_shape[axis % rank] = Some(size));
            if let (Some((axis, start)), Some(starts)) = (start, &mut copy.slice_start) {
                starts[axis % rank] = start;
            }
            let (gmem_shape, tiling, smem_shape, transpose) = lists;
            let (dtype, swizzle, blocks, reduction_op) = scalars;
            AsyncCopy {
                gmem_shape: gmem_shape.unwrap_or(copy.gmem_shape),
                dtype: dtype.unwrap_or(copy.dtype),
                swizzle: swizzle.or(copy.swizzle),
                tiling: tiling.or(copy.tiling),
                transpose: transpose.or(copy.transpose),
                smem_shape,
                direction: if stores { Direction::SmemToGmem } else { Direction::GmemToSmem },
                collective_size: blocks.unwrap_or(if stores { 1 } else { copy.collective_size }),
                reduction_op,
                ..copy
            }
        },
    )
}

/// An [`aligned_load`], or the same slice as a store, perhaps with a reduction that suits its type.
pub fn aligned_copy() -> impl Strategy<Value = AsyncCopy> {
    (aligned_load(), 0..4u8, reduction_op()).prop_map(|(load, kind, op)| {
        let reduction_op = match (kind, load.dtype) {
            (0 | 1, _) => return load,
            (2, _) => None,
            (_, Dtype::Float(_)) => {
                Some([ReductionOp::Add, ReductionOp::Min, ReductionOp::Max][op as usize % 3])
            }
            _ => Some(op),
        };
        AsyncCopy { direction: Direction::SmemToGmem, collective_size: 1, reduction_op, ..load }
    })
}

pub fn splat_store(size: BoxedStrategy<u64>) -> impl Strategy<Value = SplatStore> {
    (vec(size, 0..3), any_dtype()).prop_map(|(shape, dtype)| SplatStore { shape, dtype })
}
