//! Single MMAs against plain arithmetic, and against themselves under another storage.

use ndarray::ArrayD;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_conformance::reference::mma::{exact_inputs, matrix, plain_product};
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::Check;
use tilesim_ops::config::mma::{MemorySpace, Tcgen05Mma, Wgmma};
use tilesim_ops::single::{Failure, MmaInputs, Tensor, tcgen05_mma, tcgen05_mma_unchecked, wgmma};

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::with_cases(cases)
    }
}

fn dtype(name: &str) -> Dtype {
    name.parse().unwrap()
}

/// Inputs for which every sum is exact, or else with floats of all sizes.
fn inputs(op: &Tcgen05Mma, seed: u64, exact: bool) -> MmaInputs {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut inputs = exact_inputs(op, random);
    let arrays = [&mut inputs.lhs, &mut inputs.rhs].into_iter().chain(&mut inputs.acc);
    for array in arrays.filter(|array| !exact && matches!(array.dtype(), Dtype::Float(_))) {
        let value = || (2.0 * random.f64() - 1.0) * 2f64.powi(random.i32(-3..3));
        let values = ArrayD::from_shape_simple_fn(array.shape(), value);
        *array = Tensor::from_values(array.dtype(), &values);
    }
    inputs
}

#[derive(Clone, Copy, Debug)]
struct Storage {
    swizzles: [u32; 2],
    transposes: [bool; 2],
    lhs_elsewhere: bool,
}

fn storage() -> impl Strategy<Value = Storage> {
    let swizzle = || prop::sample::select(&[16, 32, 64, 128][..]);
    ([swizzle(), swizzle()], any::<[bool; 2]>(), any::<bool>()).prop_map(
        |(swizzles, transposes, lhs_elsewhere)| Storage { swizzles, transposes, lhs_elsewhere },
    )
}

/// The types of the lhs, the rhs, the accumulator and the scales, and the scales' block.
type Types = (&'static str, &'static str, &'static str, Option<(&'static str, u64)>);

const KINDS: &[Types] = &[
    ("f16", "f16", "f32", None),
    ("f16", "f16", "f16", None),
    ("bf16", "bf16", "f32", None),
    ("f32", "f32", "f32", None),
    ("e4m3", "e5m2", "f32", None),
    ("e2m1", "e3m2", "f32", None),
    ("e2m3", "e2m1", "f16", None),
    ("i8", "u8", "i32", None),
    ("e5m2", "e4m3", "f32", Some(("e8m0", 32))),
    ("e2m1", "e4m3", "f32", Some(("e8m0", 32))),
    ("e2m1", "e2m1", "f32", Some(("e8m0", 32))),
    ("e2m1", "e2m1", "f32", Some(("e8m0", 16))),
    ("e2m1", "e2m1", "f32", Some(("e4m3", 16))),
];

fn blackwell_op() -> impl Strategy<Value = Tcgen05Mma> {
    let sizes = (
        prop::sample::select(&[64u64, 128][..]),
        prop::sample::select(&[32u64, 96, 160, 256, 512][..]),
        1..6u64,
    );
    (prop::sample::select(KINDS), sizes, any::<[bool; 2]>()).prop_map(
        |((lhs, rhs, acc, scales), (m, n, steps), [collective, sparse])| {
            let packed = scales.is_some() && lhs == rhs;
            let k = (steps * 256 / u64::from(dtype(lhs).bits().max(if packed { 4 } else { 8 })))
                << u32::from(sparse);
            let m = if sparse || (scales.is_some() && !collective) { 128 } else { m };
            let n = if n == 512 && (collective || sparse || scales.is_some()) { 64 } else { n };
            let operands = Wgmma {
                rhs_dtype: dtype(rhs),
                acc_dtype: dtype(acc),
                ..Wgmma::new(m, n, k, dtype(lhs))
            };
            let (scale_dtype, scale_block) = (
                scales.map(|scales| dtype(scales.0)),
                scales.map_or(32, |scales| scales.1 << u32::from(sparse)),
            );
            Tcgen05Mma { collective, sparse, scale_dtype, scale_block, ..operands.into() }
        },
    )
}

fn run_on_blackwell(op: &Tcgen05Mma, storage: Storage, inputs: &MmaInputs) -> Tensor {
    let mut op = op.clone();
    let operands = &mut op.operands;
    let is_packed = op.scale_dtype.is_some() && operands.lhs_dtype == operands.rhs_dtype;
    let may_transpose = !is_packed && operands.lhs_dtype != Dtype::Float(Float::F32);
    let in_tmem = storage.lhs_elsewhere && operands.n < 512;
    operands.lhs_memory_space = if in_tmem { MemorySpace::Tmem } else { MemorySpace::Smem };
    operands.lhs_transpose = storage.transposes[0] && may_transpose && !in_tmem;
    operands.rhs_transpose = storage.transposes[1] || !may_transpose;
    [operands.lhs_swizzle, operands.rhs_swizzle] = storage.swizzles.map(Some);
    // No source has a layout for a sparse step's 64 bytes of K in the 32-byte swizzle.
    if op.sparse && operands.rhs_transpose && storage.swizzles[1] == 32 {
        operands.rhs_swizzle = Some(64);
    }
    tcgen05_mma_unchecked(&op, "b200".parse().unwrap(), inputs)
        .unwrap_or_else(|error| panic!("{op:?}: {error}"))
}

fn hopper_op() -> impl Strategy<Value = Wgmma> {
    let types = [
        ("f16", "f32"),
        ("f16", "f16"),
        ("bf16", "f32"),
        ("f32", "f32"),
        ("e4m3", "f32"),
        ("e5m2", "f16"),
        ("i8", "i32"),
    ];
    (prop::sample::select(types.to_vec()), 1..3u64, 1..5u64, 1..3u64).prop_map(
        |((operands, acc), m, n, k)| {
            let k = k * 1024 / u64::from(dtype(operands).bits());
            Wgmma { acc_dtype: dtype(acc), ..Wgmma::new(64 * m, 64 * n, k, dtype(operands)) }
        },
    )
}

fn run_on_hopper(op: &Wgmma, storage: Storage, inputs: &MmaInputs) -> Tensor {
    let (may_transpose, swizzle) = (
        op.lhs_dtype.bits() == 16,
        Some(storage.swizzles[0].max(if op.lhs_dtype == Dtype::Int(8) { 64 } else { 32 })),
    );
    let in_registers = storage.lhs_elsewhere && op.lhs_dtype.bits() < 32;
    let op = Wgmma {
        lhs_memory_space: if in_registers { MemorySpace::Registers } else { MemorySpace::Smem },
        lhs_transpose: storage.transposes[0] && may_transpose && !in_registers,
        rhs_transpose: storage.transposes[1] || !may_transpose,
        lhs_swizzle: swizzle,
        rhs_swizzle: swizzle,
        ..op.clone()
    };
    wgmma(&op, "h100".parse().unwrap(), inputs).unwrap_or_else(|error| panic!("{op:?}: {error}"))
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn tcgen05_equals_the_plain_product(op in blackwell_op(), storage in storage(), seed: u64) {
        let inputs = inputs(&op, seed, true);
        prop_assert_eq!(matrix(&run_on_blackwell(&op, storage, &inputs)), plain_product(&inputs));
    }

    #[test]
    fn wgmma_equals_the_plain_product(op in hopper_op(), storage in storage(), seed: u64) {
        let inputs = inputs(&op.clone().into(), seed, true);
        prop_assert_eq!(matrix(&run_on_hopper(&op, storage, &inputs)), plain_product(&inputs));
    }
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn tcgen05_bits_do_not_depend_on_storage(op in blackwell_op(), first in storage(), second in storage(), seed: u64) {
        let inputs = inputs(&op, seed, false);
        prop_assert_eq!(run_on_blackwell(&op, first, &inputs), run_on_blackwell(&op, second, &inputs));
    }

    #[test]
    fn wgmma_bits_do_not_depend_on_storage(op in hopper_op(), first in storage(), second in storage(), seed: u64) {
        let inputs = inputs(&op.clone().into(), seed, false);
        prop_assert_eq!(run_on_hopper(&op, first, &inputs), run_on_hopper(&op, second, &inputs));
    }
}

/// Every config that JAX accepted runs, and gives the plain product.
#[test]
fn accepted_verdicts_equal_the_plain_product() {
    let mut ran = 0;
    for (family, target) in [("wgmma", "h100"), ("tcgen05_mma", "b200")] {
        let path = tilesim_conformance::golden_folder().join(format!("verdicts/{family}.jsonl"));
        let target = target.parse().unwrap();
        for line in std::fs::read_to_string(path)
            .unwrap()
            .lines()
            .filter(|line| line.contains(r#""ok": true"#))
        {
            let op: Tcgen05Mma = serde_json::from_str(line).unwrap();
            let inputs = inputs(&op, ran, true);
            let result = if family == "wgmma" {
                wgmma(&op.operands, target, &inputs)
            } else {
                tcgen05_mma(&op, target, &inputs)
            };
            let result = result.unwrap_or_else(|error| panic!("{line}: {error}"));
            assert!(matrix(&result) == plain_product(&inputs), "{line}");
            ran += 1;
        }
    }
    assert_eq!(ran, 384);
}

#[test]
fn a_run_is_checked_and_so_are_its_arrays() {
    let (op, b200) =
        (Tcgen05Mma::from(Wgmma::new(128, 64, 64, dtype("f16"))), "b200".parse().unwrap());
    let good = inputs(&op, 0, true);
    let narrow = Tcgen05Mma { operands: Wgmma { k: 48, ..op.operands.clone() }, ..op.clone() };
    assert_eq!(
        tcgen05_mma(&narrow, b200, &good),
        Err(Failure::Refused(narrow.check(b200).unwrap_err()))
    );
    for (inputs, message) in [
        (
            MmaInputs { rhs: good.lhs.clone(), ..good.clone() },
            "`rhs` must be float16[64, 64], but it is float16[128, 64]",
        ),
        (
            MmaInputs { metadata: Some(good.lhs.clone()), ..good.clone() },
            "the operation takes no `metadata`",
        ),
    ] {
        assert_eq!(tcgen05_mma(&op, b200, &inputs).unwrap_err().to_string(), message);
    }
}

#[test]
fn metadata_that_the_manual_leaves_undefined_is_a_finding() {
    let op = Tcgen05Mma { sparse: true, ..Wgmma::new(128, 64, 128, dtype("f16")).into() };
    let mut inputs = inputs(&op, 0, true);
    inputs.metadata =
        Some(Tensor::from_values(dtype("u2"), &ArrayD::from_elem(vec![128, 64], 1.0)));
    let error = tcgen05_mma(&op, "b200".parse().unwrap(), &inputs).unwrap_err().to_string();
    assert!(error.contains("illegal-instruction") && error.contains("0b0101"), "{error}");
}

#[test]
fn the_top_bit_of_a_ue4m3_scale_is_ignored() {
    let operands = Wgmma { rhs_transpose: true, ..Wgmma::new(128, 64, 256, dtype("e2m1")) };
    let op = Tcgen05Mma { scale_dtype: Some(dtype("e4m3")), scale_block: 16, ..operands.into() };
    let mut inputs = inputs(&op, 1, true);
    let expected = plain_product(&inputs);
    let lhs_scale = &mut inputs.scales.as_mut().unwrap()[0];
    *lhs_scale = Tensor::from_bits(dtype("e4m3"), lhs_scale.bits() | 0x80);
    assert_eq!(matrix(&tcgen05_mma(&op, "b200".parse().unwrap(), &inputs).unwrap()), expected);
}
