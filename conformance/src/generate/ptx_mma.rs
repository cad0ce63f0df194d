//! `tcgen05_mma` configs with `ptx`: the forms of `tcgen05.mma` that JAX does not emit.

use proptest::prelude::*;
use proptest::sample::select;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::mma::{MemorySpace, PtxForm, Tcgen05Mma, Wgmma};

/// The lhs, the rhs and the accumulator.
const TYPES: [[&str; 3]; 8] = [
    ["f16", "f16", "f32"],
    ["f16", "f16", "f16"],
    ["bf16", "bf16", "f32"],
    ["f32", "f32", "f32"],
    ["e4m3", "e5m2", "f32"],
    ["e2m1", "e3m2", "f32"],
    ["e2m3", "e2m1", "f16"],
    ["u8", "i8", "i32"],
];

fn dtype(name: &str) -> Dtype {
    name.parse().expect("the name is a type's")
}

/// Small, and passes its check on a B200 or, with `k96`, on a B300.
pub fn legal_ptx_mma() -> impl Strategy<Value = Tcgen05Mma> {
    prop_oneof![weight_stationary(), plain(), k96()]
}

/// The options of one legal config on the operands of another, or one option out of range.
pub fn near_ptx_mma() -> impl Strategy<Value = Tcgen05Mma> {
    (legal_ptx_mma(), legal_ptx_mma(), 0..6u8, any::<u64>()).prop_map(
        |(mut mma, other, which, any)| {
            let form = mma.ptx.get_or_insert_default();
            match which {
                0 => form.zero_column_mask = Some(any),
                1 => form.scale_input_d = any as u8 % 20,
                2 => form.disabled_lanes.push(any as u32 % 300),
                3 => form.lhs_shifts = any as u32 % 7,
                _ => mma.ptx = other.ptx,
            }
            mma
        },
    )
}

/// Of one or two instructions, with no option yet.
fn unscaled(rows: &'static [u64]) -> impl Strategy<Value = Tcgen05Mma> {
    let swizzles = [(); 2].map(|()| select(&[16, 32, 64, 128]));
    let flags = [0.4, 0.4, 0.3, 0.6].map(prop::bool::weighted);
    (select(&TYPES), select(rows), 1..=2u64, swizzles, flags).prop_map(
        |(types, m, steps, swizzles, [sparse, in_tmem, lhs_transpose, rhs_transpose])| {
            let ([lhs, rhs, acc], lhs_transpose) = (types.map(dtype), lhs_transpose && !in_tmem);
            let swizzle = |bytes, is_k_major: bool| match bytes {
                _ if !is_k_major && lhs.bits() == 32 => Some(128),
                32 if is_k_major && sparse => Some(64),
                bytes => Some(bytes),
            };
            let k = (steps * 256 / u64::from(lhs.bits().max(8))) << u32::from(sparse);
            let operands = Wgmma {
                rhs_dtype: rhs,
                acc_dtype: acc,
                lhs_memory_space: if in_tmem { MemorySpace::Tmem } else { MemorySpace::Smem },
                lhs_swizzle: swizzle(swizzles[0], !lhs_transpose),
                rhs_swizzle: swizzle(swizzles[1], rhs_transpose),
                lhs_transpose,
                rhs_transpose,
                ..Wgmma::new(m, 32, k, lhs)
            };
            Tcgen05Mma { sparse, ..operands.into() }
        },
    )
}

fn weight_stationary() -> impl Strategy<Value = Tcgen05Mma> {
    let mask = (any::<u64>(), 0..=32u64, prop::bool::weighted(0.8));
    (unscaled(&[32, 64, 128]), select(&[64, 64, 128, 256]), prop::option::weighted(0.7, mask))
        .prop_map(|(mut mma, n, mask)| {
            mma.operands.n = if mma.sparse { n.min(128) } else { n };
            let most = if mma.operands.m == 32 { 16 } else { 32 };
            // Spans and start counts of up to 8 columns.
            let zero_column_mask = mask.map(|(bits, shift, masks)| {
                bits & 0x0007_070f_0707_0707 | u64::from(masks) << 39 | (shift % (most + 1)) << 56
            });
            let form = PtxForm { weight_stationary: true, zero_column_mask, ..PtxForm::default() };
            Tcgen05Mma { ptx: Some(form), ..mma }
        })
}

fn plain() -> impl Strategy<Value = Tcgen05Mma> {
    let options = (0..=2u32, 0..=3u8, prop::collection::vec(0..256u32, 0..4));
    (unscaled(&[64, 128]), any::<[bool; 2]>(), options).prop_map(
        |(mma, [collective, ashift], (shifts, scale, lanes))| {
            let operands = &mma.operands;
            let may_shift = operands.m == 128 && operands.lhs_memory_space == MemorySpace::Tmem;
            let lhs_shifts = if may_shift { shifts } else { 0 };
            let form = PtxForm {
                lhs_shifts,
                ashift: ashift && lhs_shifts > 0,
                scale_input_d: if operands.lhs_dtype.bits() >= 16 { scale } else { 0 },
                disabled_lanes: lanes.iter().map(|lane| lane >> u32::from(!collective)).collect(),
                ..PtxForm::default()
            };
            Tcgen05Mma { collective, ptx: Some(form), ..mma }
        },
    )
}

fn k96() -> impl Strategy<Value = Tcgen05Mma> {
    let scales = select(&[("e8m0", 32), ("e8m0", 16), ("e4m3", 16)]);
    let sizes = (select(&[16, 16, 48, 144]), prop_oneof![3 => 1..=2u64, 1 => 3..=8u64]);
    (scales, sizes, [0.25, 0.5].map(prop::bool::weighted)).prop_map(
        |((scale, scale_block), (n, steps), [collective, in_tmem])| {
            let operands = Wgmma {
                lhs_memory_space: if in_tmem { MemorySpace::Tmem } else { MemorySpace::Smem },
                rhs_transpose: true,
                ..Wgmma::new(128, n, 96 * steps, dtype("e2m1"))
            };
            let ptx = Some(PtxForm { k96: true, ..PtxForm::default() });
            Tcgen05Mma {
                collective,
                scale_dtype: Some(dtype(scale)),
                scale_block,
                ptx,
                ..operands.into()
            }
        },
    )
}
