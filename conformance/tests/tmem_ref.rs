//! Running TMEM references, against the reference.

use ndarray::{ArrayD, IxDyn};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_conformance::generate::tmem_ref::{legal_tmem_ref, near_tmem_ref};
use tilesim_conformance::reference;
use tilesim_isa::Target;
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::tmem_ref::TmemRef;
use tilesim_ops::config::{Check, Config};
use tilesim_ops::single::{Failure, Tensor, TmemResult, tmem_ref, tmem_ref_inputs};

fn b200() -> Target {
    "b200".parse().unwrap()
}

fn inputs(op: &TmemRef) -> Vec<Tensor> {
    let mut state = 1u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state >> 32
    };
    let tensor = |(_, dtype, shape): (_, _, Vec<u64>)| {
        let shape = host_shape(&shape);
        Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(IxDyn(&shape), &mut next))
    };
    tmem_ref_inputs(op).into_iter().map(tensor).collect()
}

fn run(op: &TmemRef, inputs: &[Tensor]) -> TmemResult {
    tmem_ref(op, b200(), &inputs[0], inputs.get(1)).unwrap()
}

fn agrees_with_the_reference(op: &TmemRef) {
    let config = Config { id: None, target: b200(), operation: op.clone().into() };
    assert_eq!(reference::compare(&config, 1), Ok(()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn layouts_views_and_aliases_agree_with_the_reference(op in legal_tmem_ref()) {
        agrees_with_the_reference(&op);
    }

    #[test]
    fn whatever_passes_its_check_runs(
        op in near_tmem_ref(3).prop_filter("passes", |op| op.check(b200()).is_ok()),
    ) {
        agrees_with_the_reference(&op);
    }
}

#[test]
fn the_next_reference_starts_at_a_multiple_of_four_columns() {
    let op = TmemRef { other_shape: Some(vec![128, 3]), ..TmemRef::new([128, 9], Dtype::Int(32)) };
    assert_eq!(run(&op, &inputs(&op)).other_columns, Some(12..15));
}

#[test]
fn arrays_that_do_not_fit_are_named() {
    let op = TmemRef { other_shape: Some(vec![128, 8]), ..TmemRef::new([128, 8], Dtype::Int(32)) };
    let [value, other] = &inputs(&op)[..] else { panic!("two arrays") };
    let complaint = |value, other| match tmem_ref(&op, b200(), value, other) {
        Err(Failure::Inputs(text)) => text,
        outcome => panic!("{outcome:?}"),
    };
    assert!(complaint(other, Some(other)).starts_with("`value` must be int32"));
    assert!(complaint(value, Some(value)).starts_with("`other` must be float32"));
    assert!(complaint(value, None).contains("`other_shape`"));
}
