//! Block specs and pipelines.

use proptest::collection::vec;
use proptest::option::{of, weighted};
use proptest::prelude::*;
use proptest::sample::select;
use tilesim_isa::Target;
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::Chip;
use tilesim_ops::config::block_spec::{BlockSpec, IndexMap, MemorySpace};
use tilesim_ops::config::tpu_pipeline::{Operand, Scratch, TpuPipeline};

pub fn target() -> impl Strategy<Value = Target> {
    let is_tpu = |target: &Target| matches!(target.chip, Chip::Tpu(_));
    select(Target::ALL.iter().copied().filter(is_tpu).collect::<Vec<_>>())
}

/// Sizes on and near the edges of tiles, small enough to run at rank 2.
pub fn small_size() -> BoxedStrategy<u64> {
    prop_oneof![3 => select(&[1, 8, 16, 128, 256][..]), 1 => 1..300u64].boxed()
}

/// Sizes of a few tiles at most.
pub fn tiny_size() -> BoxedStrategy<u64> {
    prop_oneof![3 => select(&[1, 2, 8, 16, 128][..]), 2 => 1..20u64, 1 => 120..270u64].boxed()
}

/// Sizes up to those that fill VMEM.
pub fn large_size() -> BoxedStrategy<u64> {
    prop_oneof![small_size(), 1..20_000u64, (8..15u32).prop_map(|shift| 1 << shift)].boxed()
}

/// Sizes that are zero or overflow, too.
pub fn any_size() -> BoxedStrategy<u64> {
    let extreme = select(&[0, 1 << 32, 1 << 55, 1 << 63, u64::MAX][..]);
    prop_oneof![4 => large_size(), 1 => extreme, 1 => any::<u64>()].boxed()
}

fn dtype() -> impl Strategy<Value = Dtype> {
    let floats = [Float::F32, Float::Bf16, Float::E4m3].map(Dtype::Float);
    let usual = [&floats[..], &[Dtype::Bool, Dtype::Int(2), Dtype::Int(4), Dtype::Uint(16)]];
    let odd = [Float::F64, Float::E3m2].map(Dtype::Float);
    prop_oneof![30 => select(usual.concat()), 1 => select(odd.to_vec())]
}

/// An array's shape and a block's, mostly of the same rank.
fn shapes(
    size: BoxedStrategy<u64>,
    max_rank: usize,
) -> impl Strategy<Value = (Vec<u64>, Vec<Option<u64>>)> {
    let block = weighted(0.9, size.clone());
    let axis = (size, block.clone(), any::<bool>())
        .prop_map(|(extent, size, whole)| (extent, if whole { Some(extent) } else { size }));
    (vec(axis, 0..=max_rank), weighted(0.05, vec(block, 0..=max_rank))).prop_map(|(axes, other)| {
        let (array, block) = axes.into_iter().unzip();
        (array, other.unwrap_or(block))
    })
}

pub fn block_spec(size: BoxedStrategy<u64>, max_rank: usize) -> impl Strategy<Value = BlockSpec> {
    use MemorySpace::{Any, Hbm, Smem, Vmem};
    let (space, map) = (of(select(&[Vmem, Smem, Hbm, Any][..])), [IndexMap::Grid, IndexMap::Zeros]);
    (shapes(size, max_rank), dtype(), space, select(map.to_vec()), any::<[bool; 2]>()).prop_map(
        |((array_shape, block), dtype, memory_space, index_map, [whole, dynamic_shapes])| {
            let block_shape = (!whole).then_some(block);
            BlockSpec { array_shape, dtype, block_shape, memory_space, index_map, dynamic_shapes }
        },
    )
}

pub fn tpu_pipeline(
    size: BoxedStrategy<u64>,
    max_rank: usize,
) -> impl Strategy<Value = TpuPipeline> {
    let operand = || {
        let count = prop_oneof![9 => 1..3u64, 1 => 0..5u64];
        (shapes(size.clone(), max_rank), dtype(), count).prop_map(
            |((array_shape, block_shape), dtype, buffer_count)| Operand {
                array_shape,
                block_shape,
                dtype,
                buffer_count,
            },
        )
    };
    let scratch = (vec(size.clone(), 0..=max_rank.min(2)), dtype())
        .prop_map(|(block_shape, dtype)| Scratch { block_shape, dtype });
    (vec(operand(), 0..3), vec(operand(), 1..3), vec(scratch, 0..2), of(0..1u64 << 24)).prop_map(
        |(inputs, outputs, scratch, vmem_limit_bytes)| TpuPipeline {
            inputs,
            outputs,
            scratch,
            vmem_limit_bytes,
        },
    )
}
