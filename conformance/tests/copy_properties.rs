//! Async copies and splat stores against plain index arithmetic.

use std::collections::HashSet;

use ndarray::{ArrayD, arr0, array};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_conformance::generate::copy as generate;
use tilesim_conformance::generate::tpu::{any_size, small_size};
use tilesim_conformance::reference::copy::sources;
use tilesim_conformance::reference::{Unequal, compare};
use tilesim_emulator::Stop;
use tilesim_isa::Target;
use tilesim_isa::gpu::Swizzle;
use tilesim_isa::host_shape;
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::async_copy::{AsyncCopy, AsyncCopyError, Direction, ReductionOp};
use tilesim_ops::config::{Check, Config, Operation};
use tilesim_ops::single::{AsyncCopyResult, Failure, Tensor, async_copy, splat_store};

const H100: Target = Target::ALL[0];

fn noise(dtype: Dtype, shape: &[u64], mut state: u64) -> Tensor {
    let shape = host_shape(shape);
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state ^ (state >> 32)
    };
    Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(shape, next))
}

fn run(copy: &AsyncCopy) -> Result<AsyncCopyResult, Failure<AsyncCopyError>> {
    let stores = copy.direction == Direction::SmemToGmem;
    let smem = stores.then(|| noise(copy.dtype, &copy.transformed_shape(), 2));
    async_copy(copy, H100, &noise(copy.dtype, &copy.gmem_shape, 1), smem.as_ref())
}

fn legal_load() -> impl Strategy<Value = AsyncCopy> {
    generate::aligned_load().prop_filter("refused", |copy| copy.check(H100).is_ok())
}

fn as_store(load: &AsyncCopy) -> AsyncCopy {
    AsyncCopy { direction: Direction::SmemToGmem, ..load.clone() }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(0), cases, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_load_equals_the_slice_in_every_block(copy in legal_load()) {
        let compared = compare(&Config { id: None, target: H100, operation: copy.clone().into() }, 1);
        prop_assert!(compared == Ok(()) || (copy.collective_size > 1 && compared == Err(Unequal::Finding)));
    }

    #[test]
    fn a_load_then_a_store_is_the_identity_on_the_slice(copy in legal_load()) {
        let load = AsyncCopy { collective_size: 1, ..copy };
        prop_assume!(load.check(H100).is_ok());
        let (loaded, other) = (run(&load).unwrap(), noise(load.dtype, &load.gmem_shape, 3));
        let stored = async_copy(&as_store(&load), H100, &other, Some(&loaded.smem)).unwrap();
        let (mut expected, before) = (Vec::from_iter(other.bits()), Vec::from_iter(loaded.gmem.bits()));
        sources(&load).into_iter().flatten().for_each(|at| expected[at] = before[at]);
        prop_assert_eq!(Vec::from_iter(stored.gmem.bits()), expected);
        prop_assert_eq!(stored.smem_raw, loaded.smem_raw);
    }

    #[test]
    fn a_legal_copy_runs_or_gets_a_finding(copy in generate::async_copy(small_size())) {
        if copy.check(H100).is_ok() && copy.gmem_shape.iter().product::<u64>() < 1 << 18 {
            let result = run(&copy);
            prop_assert!(matches!(result, Ok(_) | Err(Failure::Stopped(Stop::Finding(_)))), "{result:?}");
        }
    }

    #[test]
    fn a_legal_splat_store_fills_its_array(store in generate::splat_store(small_size()), bits: u64) {
        let value = Tensor::from_bits(store.dtype, arr0(bits | 1).into_dyn());
        match splat_store(&store, H100, &value) {
            Ok(result) => {
                prop_assert!(result.gmem.shape().iter().map(|&size| size as u64).eq(store.shape));
                prop_assert!(result.gmem.bits().iter().all(|&element| element == value.bits().sum()));
            }
            Err(failure) => prop_assert_eq!(failure, Failure::Refused(store.check(H100).unwrap_err())),
        }
    }
}

fn suggestion(operation: impl Into<Operation>, target: Target) -> Option<Config> {
    let config = Config { id: None, target, operation: operation.into() };
    config.check().map_or_else(|_| config.suggestion(), |()| Some(config.clone()))
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn any_config_is_checked_and_its_suggestion_passes(
        copy in generate::async_copy(any_size()),
        store in generate::splat_store(any_size()),
        target in prop::sample::select(&Target::ALL[..6]),
    ) {
        for config in [suggestion(copy, target), suggestion(store, target)].into_iter().flatten() {
            prop_assert!(config.check().is_ok() && !target.name.starts_with("tpu"));
        }
    }
}

#[test]
fn every_recorded_refusal_has_a_suggestion() {
    for name in ["async_copy", "splat_store"] {
        let path = tilesim_conformance::golden_folder().join(format!("verdicts/{name}.jsonl"));
        for mut record in tilesim_conformance::read_json_lines::<serde_json::Value>(&path).unwrap()
        {
            record.as_object_mut().unwrap().remove("expect");
            let config: Config = serde_json::from_value(record).unwrap();
            assert!(suggestion(config.operation, config.target).is_some(), "{:?}", config.id);
        }
    }
}

#[test]
fn each_swizzle_is_a_bijection_within_its_span() {
    assert_eq!(Swizzle::ALL.map(Swizzle::span), [16, 32, 64, 128]);
    for (swizzle, base_offset) in Swizzle::ALL.into_iter().flat_map(|s| (0..8).map(move |b| (s, b)))
    {
        let span = swizzle.span();
        let moved: Vec<u32> =
            (0..2048).map(|address| swizzle.apply(address, base_offset)).collect();
        assert_eq!(moved.iter().collect::<HashSet<_>>().len(), moved.len());
        assert!(
            moved
                .iter()
                .zip(0..)
                .all(|(to, from)| to / span == from / span && to % 16 == from % 16)
        );
    }
}

#[test]
fn each_reduction_combines_as_its_name_says() {
    use ReductionOp::*;
    let integers = [
        (Add, [8, 5, 7, 6]),
        (Smin, [3, -2, 0, 3]),
        (Smax, [5, 7, 7, 3]),
        (Umin, [3, 7, 0, 3]),
        (Umax, [5, -2, 7, 3]),
        (And, [1, 6, 0, 3]),
        (Or, [7, -1, 7, 3]),
        (Xor, [6, -7, 7, 0]),
    ];
    let cases = (integers.iter().flat_map(|&case| [32, 64].map(|bits| (Dtype::Int(bits), case))))
        .chain([(Inc, [4, 0, 1, 0]), (Dec, [2, 7, 7, 2])].map(|case| (Dtype::Int(32), case)))
        .chain([Float::F32, Float::F16, Float::Bf16].map(|f| (Dtype::Float(f), integers[0])))
        .chain([(Dtype::Float(Float::F16), (Min, [3, -2, 0, 3]))])
        .chain([(Dtype::Float(Float::Bf16), (Max, [5, 7, 7, 3]))]);
    for (dtype, (op, expected)) in cases {
        let [gmem, smem, expected] =
            [[3, -2, 0, 3], [5, 7, 7, 3], expected].map(|row: [i32; 4]| {
                Tensor::from_values(
                    dtype,
                    &ArrayD::from_shape_fn(vec![8], |at| row[at[0] % 4].into()),
                )
            });
        let copy =
            AsyncCopy { reduction_op: Some(op), ..as_store(&AsyncCopy::new(&[8], dtype, &[8])) };
        assert_eq!(
            async_copy(&copy, H100, &gmem, Some(&smem)).unwrap().gmem,
            expected,
            "{op} {dtype}"
        );
    }
}

#[test]
fn a_negative_index_counts_from_the_end_and_a_slice_beyond_it_pads() {
    let gmem = Tensor::from(array![[1, 2, 3, 4], [5, 6, 7, 8]]);
    let copy = AsyncCopy {
        slice_shape: vec![None, Some(8)],
        slice_start: Some(vec![-1, 0]),
        ..AsyncCopy::new(&[2, 4], gmem.dtype(), &[])
    };
    let loaded = async_copy(&copy, H100, &gmem, None).unwrap().smem;
    assert_eq!(loaded, Tensor::from(array![5, 6, 7, 8, 0, 0, 0, 0]));
    let failure = async_copy(&as_store(&copy), H100, &gmem, None).unwrap_err();
    assert!(failure.to_string().contains("needs `smem`"), "{failure}");
}

#[test]
fn tiles_do_not_excuse_a_copy_from_16_byte_alignment() {
    let judge = |gmem: &[u64], tiling: &[u64], tiles_before: u64| {
        let (mut slice, mut start) = (gmem.to_vec(), vec![0; gmem.len()]);
        let (last, tile) = (gmem.len() - 1, tiling[tiling.len() - 1]);
        (slice[last], start[last]) = (8 * tile, (tiles_before * tile) as i64);
        let plain = AsyncCopy::new(gmem, Dtype::Float(Float::Bf16), &slice);
        let copy = AsyncCopy { slice_start: Some(start), tiling: Some(tiling.into()), ..plain };
        compare(&Config { id: None, target: H100, operation: copy.into() }, 1)
    };
    for (start, expected) in [(1, Err(Unequal::Finding)), (4, Err(Unequal::Finding)), (8, Ok(()))] {
        assert_eq!(judge(&[1], &[1], start), expected);
        assert_eq!(judge(&[32], &[1], start), expected);
        assert_eq!(judge(&[4, 32], &[1, 1], start), expected);
        assert_eq!(judge(&[128], &[8], start), Ok(()));
    }
    assert_eq!((judge(&[4], &[16], 0), judge(&[8], &[16], 0)), (Err(Unequal::Finding), Ok(())));
}
