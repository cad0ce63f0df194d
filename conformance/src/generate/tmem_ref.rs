//! `tmem_ref` configs for a B200.

use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::Semantics;
use tilesim_ops::config::tmem_ref::{Access, TmemRef, View};

use super::mma::{any_dtype, any_size, semantics};

const DTYPES: [Dtype; 7] = [
    Dtype::Float(Float::F32),
    Dtype::Int(32),
    Dtype::Float(Float::Bf16),
    Dtype::Float(Float::F16),
    Dtype::Int(8),
    Dtype::Float(Float::E4m3),
    Dtype::Uint(4),
];

fn shape() -> impl Strategy<Value = [u64; 2]> {
    (select(&[64, 128]), 1..=4u64).prop_map(|(rows, count)| [rows, 16 * count])
}

/// Small, and passes its check.
pub fn legal_tmem_ref() -> impl Strategy<Value = TmemRef> {
    let slice = option::of((0..8u64, 1..=8u64));
    (shape(), select(&DTYPES), option::of(shape()), slice, any::<[bool; 5]>(), semantics())
        .prop_map(|([rows, columns], dtype, other, slice, flags, lowering_semantics)| {
            let [packed, collective, aliased, loaded, batched] = flags;
            let aliased = aliased && other.is_some();
            let unloadable = (aliased && rows == 64) || (!packed && dtype.bits() < 16);
            let loaded = loaded && !(unloadable && lowering_semantics == Semantics::Lane);
            let column_slice = slice.filter(|_| loaded && rows == 128).map(|(start, size)| {
                let start = 8 * start % columns;
                [start, (8 * size).min(columns - start)]
            });
            let batch = (batched && !loaded).then_some(3);
            TmemRef {
                packed: Some(packed),
                collective,
                other_shape: other.map(Vec::from),
                other_collective: collective && other.is_some(),
                aliased,
                column_slice,
                access: loaded.then_some(Access::AsyncLoad),
                lowering_semantics,
                ..TmemRef::new(Vec::from_iter(batch.into_iter().chain([rows, columns])), dtype)
            }
        })
}

#[derive(Clone, Debug)]
enum Nudge {
    Shape(Vec<u64>),
    OtherShape(Vec<u64>),
    Columns(u64),
    Dtype(Dtype),
    Packed(Option<bool>),
    Slice([u64; 2]),
    View(View),
    Access(Access),
    FlipCollective,
    FlipAliased,
}

fn nudge() -> impl Strategy<Value = Nudge> {
    let any_shape = || prop::collection::vec(any_size(), 0..4);
    prop_oneof![
        any_shape().prop_map(Nudge::Shape),
        any_shape().prop_map(Nudge::OtherShape),
        any_size().prop_map(Nudge::Columns),
        any_dtype().prop_map(Nudge::Dtype),
        any::<Option<bool>>().prop_map(Nudge::Packed),
        prop_oneof![[any_size(), any_size()], [0..9u64, 0..9u64]].prop_map(Nudge::Slice),
        select(&[View::TransposeRef, View::Transpose, View::Reshape]).prop_map(Nudge::View),
        select(&[Access::AsyncLoad, Access::Load, Access::Store]).prop_map(Nudge::Access),
        Just(Nudge::FlipCollective),
        Just(Nudge::FlipAliased),
    ]
}

fn nudged(mut config: TmemRef, nudge: Nudge) -> TmemRef {
    match nudge {
        Nudge::Shape(shape) => config.shape = shape,
        Nudge::OtherShape(shape) => config.other_shape = Some(shape),
        Nudge::Columns(columns) => {
            config.shape.pop();
            config.shape.push(columns);
        }
        Nudge::Dtype(dtype) => config.dtype = dtype,
        Nudge::Packed(packed) => config.packed = packed,
        Nudge::Slice(slice) => config.column_slice = Some(slice),
        Nudge::View(view) => config.view = Some(view),
        Nudge::Access(access) => config.access = Some(access),
        Nudge::FlipCollective => config.collective ^= true,
        Nudge::FlipAliased => config.aliased ^= true,
    }
    config
}

/// A legal config with up to `changes` fields changed, to any value at all.
pub fn near_tmem_ref(changes: usize) -> impl Strategy<Value = TmemRef> {
    (legal_tmem_ref(), prop::collection::vec(nudge(), 0..=changes))
        .prop_map(|(config, nudges)| nudges.into_iter().fold(config, nudged))
}
