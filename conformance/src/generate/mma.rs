//! `wgmma` configs for an H100 and `tcgen05_mma` configs for a B200.

use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::Semantics;
use tilesim_ops::config::mma::{MemorySpace, Tcgen05Mma, Wgmma};

const F32: Dtype = Dtype::Float(Float::F32);
const F16: Dtype = Dtype::Float(Float::F16);
const BF16: Dtype = Dtype::Float(Float::Bf16);
const E4M3: Dtype = Dtype::Float(Float::E4m3);
const E5M2: Dtype = Dtype::Float(Float::E5m2);
const E8M0: Dtype = Dtype::Float(Float::E8m0);
const F4: Dtype = Dtype::Float(Float::E2m1);
const I8: Dtype = Dtype::Int(8);
const I32: Dtype = Dtype::Int(32);

/// The lhs, the rhs and the accumulator that both tensor cores take.
const COMMON_TYPES: [[Dtype; 3]; 9] = [
    [F16, F16, F32],
    [F16, F16, F16],
    [BF16, BF16, F32],
    [BF16, BF16, F32],
    [I8, I8, I32],
    [E4M3, E4M3, F32],
    [E4M3, E5M2, F32],
    [E5M2, E4M3, F16],
    [E5M2, E5M2, F32],
];

/// Operand types, with the type of their scales and the dense block of each.
const SCALED_TYPES: [([Dtype; 3], Dtype, u64); 5] = [
    ([E4M3, E4M3, F32], E8M0, 32),
    ([E5M2, E4M3, F32], E8M0, 32),
    ([F4, F4, F32], E8M0, 32),
    ([F4, F4, F32], E8M0, 16),
    ([F4, F4, F32], E4M3, 16),
];

pub(super) fn semantics() -> impl Strategy<Value = Semantics> {
    select(&[Semantics::Warpgroup, Semantics::Lane])
}

/// Every kind of element, most of which no tensor core takes.
pub(super) fn any_dtype() -> impl Strategy<Value = Dtype> {
    const OTHERS: [Dtype; 8] = [
        Dtype::Bool,
        Dtype::Int(2),
        Dtype::Int(4),
        Dtype::Uint(8),
        Dtype::Int(16),
        Dtype::Uint(32),
        Dtype::Float(Float::F64),
        Dtype::Float(Float::E3m2),
    ];
    select([&[F32, F16, BF16, E4M3, E5M2, E8M0, F4, I8, I32][..], &OTHERS].concat())
}

/// Mostly near the sizes that rules name, and sometimes absurd.
pub(super) fn any_size() -> impl Strategy<Value = u64> {
    prop_oneof![
        6 => select(&[8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 264, 384, 512, 1024]),
        1 => 0..140u64,
        1 => select(&[0, 1, 1 << 28, (1 << 28) + 1, 1 << 32, 1 << 63, u64::MAX]),
    ]
}

fn swizzle_width(swizzle: u32, dtype: Dtype) -> u64 {
    (8 * swizzle / dtype.bits()).into()
}

/// Small, and passes its check.
pub fn legal_wgmma() -> impl Strategy<Value = Wgmma> {
    let types = select([&COMMON_TYPES[..], &[[F32; 3]]].concat());
    let counts = (1..=2u64, prop_oneof![4 => 1..=4u64, 1 => 1..=32u64], 1..=2u64);
    (types, select(&[32, 64, 128]), counts, any::<[bool; 4]>(), semantics()).prop_map(
        |([lhs, rhs, acc], swizzle, (m, n, k), flags, lowering_semantics)| {
            let [registers, lhs_transpose, rhs_transpose, inferred] = flags;
            let (width, transposable) = (swizzle_width(swizzle, lhs), lhs.bits() == 16);
            let registers = registers && lhs != F32 && (lhs, swizzle) != (I8, 32);
            let rhs_transpose = rhs_transpose || !transposable;
            let n = (n * if rhs_transpose { 8 } else { width }).min(256);
            let inferred = inferred && lowering_semantics == Semantics::Warpgroup;
            Wgmma {
                rhs_dtype: rhs,
                acc_dtype: acc,
                lhs_memory_space: if registers {
                    MemorySpace::Registers
                } else {
                    MemorySpace::Smem
                },
                lhs_swizzle: (!inferred).then_some(swizzle),
                rhs_swizzle: Some(swizzle),
                lhs_transpose: lhs_transpose && transposable && !registers,
                rhs_transpose,
                lowering_semantics,
                ..Wgmma::new(64 * m, n, width * k, lhs)
            }
        },
    )
}

/// Small, and passes its check.
pub fn legal_tcgen05_mma() -> impl Strategy<Value = Tcgen05Mma> {
    let types = prop_oneof![
        3 => select(&COMMON_TYPES).prop_map(|types| (types, None)),
        2 => select(&SCALED_TYPES).prop_map(|(types, scale, block)| (types, Some((scale, block)))),
    ];
    let features = [0.3; 5].map(prop::bool::weighted);
    let counts = (prop_oneof![4 => 1..=2u64, 1 => 1..=32u64], 1..=2u64);
    (types, select(&[32, 64, 128]), counts, features, any::<bool>(), semantics()).prop_map(
        |(([lhs, rhs, acc], scales), swizzle, (n, k), features, rhs_transpose, semantics)| {
            let [collective, sparse, tmem, half_height, lhs_transpose] = features;
            let rhs_transpose = rhs_transpose || lhs == F4;
            let swizzle = if sparse && rhs_transpose { swizzle.max(64) } else { swizzle };
            let width = swizzle_width(swizzle, lhs);
            let tmem = tmem && !(sparse && scales.is_some());
            let half_height = half_height && !sparse && !tmem && (collective || scales.is_none());
            let m = if half_height { 64 } else { 128 };

            // A pair, or the two lane groups of a single block with 64 rows, each take half of n.
            let halves = 1 + u64::from(collective || half_height);
            let step =
                (8 << u32::from(collective) << u32::from(lhs == I8)).max(8 << u32::from(sparse));
            let whole_tiles = !rhs_transpose || (half_height && !collective);
            let n =
                (n * if whole_tiles { width.max(step) } else { step }).min(256 / halves) * halves;

            let density = 1 + u64::from(sparse);
            let block = scales.map(|(_, block)| block * density);
            let k = k * (width * density).max(64 * u64::from(sparse)).max(4 * block.unwrap_or(0));
            let operands = Wgmma {
                rhs_dtype: rhs,
                acc_dtype: acc,
                lhs_memory_space: if tmem { MemorySpace::Tmem } else { MemorySpace::Smem },
                lhs_swizzle: Some(swizzle),
                rhs_swizzle: Some(swizzle),
                lhs_transpose: lhs_transpose && !tmem && lhs != F4 && width <= m,
                rhs_transpose,
                lowering_semantics: semantics,
                ..Wgmma::new(m, n, k, lhs)
            };
            Tcgen05Mma {
                collective,
                sparse,
                scale_dtype: scales.map(|(dtype, _)| dtype),
                scale_block: block.unwrap_or(32),
                ..operands.into()
            }
        },
    )
}

/// A change to one field, or to a pair that goes together.
#[derive(Clone, Debug)]
enum Nudge {
    Size(usize, u64),
    Dtypes(usize, Dtype),
    Swizzle(usize, Option<u32>),
    Tiling(bool, [u64; 2]),
    Space(bool, MemorySpace),
    Scales(Option<Dtype>),
    Flip(usize),
}

fn nudge() -> impl Strategy<Value = Nudge> {
    let swizzle = option::weighted(0.8, select(&[0, 16, 32, 32, 64, 64, 128, 128, u32::MAX]));
    let space = select(&[MemorySpace::Smem, MemorySpace::Tmem, MemorySpace::Registers]);
    prop_oneof![
        4 => (0..6usize, any_size()).prop_map(|(which, size)| Nudge::Size(which, size)),
        2 => (0..3usize, any_dtype()).prop_map(|(which, dtype)| Nudge::Dtypes(which, dtype)),
        2 => (0..3usize, swizzle).prop_map(|(which, bytes)| Nudge::Swizzle(which, bytes)),
        1 => (any::<bool>(), [any_size(), any_size()]).prop_map(|(lhs, t)| Nudge::Tiling(lhs, t)),
        1 => (any::<bool>(), select(&[16, 32, 64]), select(&[16, 32, 64, 128]))
            .prop_map(|(lhs, rows, columns)| Nudge::Tiling(lhs, [rows, columns])),
        1 => (prop::bool::weighted(0.8), space).prop_map(|(lhs, space)| Nudge::Space(lhs, space)),
        1 => option::of(select(&[E8M0, E4M3, E5M2, F32])).prop_map(Nudge::Scales),
        3 => (0..6usize).prop_map(Nudge::Flip),
    ]
}

fn nudged(mut mma: Tcgen05Mma, nudge: Nudge) -> Tcgen05Mma {
    let operands = &mut mma.operands;
    match nudge {
        Nudge::Size(0, size) => operands.m = size,
        Nudge::Size(1, size) => operands.n = size,
        Nudge::Size(2, size) => operands.k = size,
        Nudge::Size(3, size) => operands.rhs_k = Some(size),
        Nudge::Size(4, size) => operands.acc_shape = Some([operands.m, size]),
        Nudge::Size(_, size) => mma.scale_block = size,
        Nudge::Dtypes(0, dtype) => (operands.lhs_dtype, operands.rhs_dtype) = (dtype, dtype),
        Nudge::Dtypes(1, dtype) => operands.rhs_dtype = dtype,
        Nudge::Dtypes(_, dtype) => operands.acc_dtype = dtype,
        Nudge::Swizzle(0, bytes) => (operands.lhs_swizzle, operands.rhs_swizzle) = (bytes, bytes),
        Nudge::Swizzle(1, bytes) => operands.lhs_swizzle = bytes,
        Nudge::Swizzle(_, bytes) => operands.rhs_swizzle = bytes,
        Nudge::Tiling(true, tile) => operands.lhs_tiling = Some(tile),
        Nudge::Tiling(false, tile) => operands.rhs_tiling = Some(tile),
        Nudge::Space(true, space) => operands.lhs_memory_space = space,
        Nudge::Space(false, space) => mma.acc_memory_space = space,
        Nudge::Scales(dtype) => mma.scale_dtype = dtype,
        Nudge::Flip(0) => operands.lhs_transpose ^= true,
        Nudge::Flip(1) => operands.rhs_transpose ^= true,
        Nudge::Flip(2) => mma.lhs_packed ^= true,
        Nudge::Flip(3) => mma.collective ^= true,
        Nudge::Flip(4) => mma.sparse ^= true,
        Nudge::Flip(_) => mma.scale_transpose ^= true,
    }
    mma
}

/// A legal config with up to `changes` fields changed, to any value at all.
pub fn near_wgmma(changes: usize) -> impl Strategy<Value = Wgmma> {
    (legal_wgmma(), prop::collection::vec(nudge(), 0..=changes))
        .prop_map(|(mma, nudges)| nudges.into_iter().fold(mma.into(), nudged).operands)
}

/// A legal config with up to `changes` fields changed, to any value at all.
pub fn near_tcgen05_mma(changes: usize) -> impl Strategy<Value = Tcgen05Mma> {
    (legal_tcgen05_mma(), prop::collection::vec(nudge(), 0..=changes))
        .prop_map(|(mma, nudges)| nudges.into_iter().fold(mma, nudged))
}
