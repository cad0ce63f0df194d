//! Running TMEM references, against a reference that follows the tilings of JAX's `TMEMLayout`s.

use ndarray::{Array2, ArrayD, IxDyn, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_conformance::generate::tmem_ref::{legal_tmem_ref, near_tmem_ref};
use tilesim_emulator::single::{Failure, Tensor, TmemResult, tmem_ref, tmem_ref_inputs};
use tilesim_isa::Target;
use tilesim_isa::config::Check;
use tilesim_isa::config::tmem_ref::TmemRef;
use tilesim_isa::number::Dtype;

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
        let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
        Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(IxDyn(&shape), &mut next))
    };
    tmem_ref_inputs(op).into_iter().map(tensor).collect()
}

fn run(op: &TmemRef, inputs: &[Tensor]) -> TmemResult {
    tmem_ref(op, b200(), &inputs[0], inputs.get(1)).unwrap()
}

/// Lanes by cells: splits the array into tiles, and brings the warp and lane dimensions to the front.
fn image(tensor: &Tensor, packed: bool, collective: bool) -> Array2<u32> {
    let &[.., rows, columns] = tensor.shape() else { panic!("not a matrix") };
    let matrices = tensor.bits().len() / rows / columns;
    let (tiled, order) = match (rows, collective) {
        (128, _) => ([matrices, 4, 32, 1, columns], [1, 3, 2, 0, 4]),
        (_, false) => ([matrices, 4, 16, 2, columns / 2], [1, 3, 2, 0, 4]),
        (_, true) => ([matrices, 2, 32, 2, columns / 2], [3, 1, 2, 0, 4]),
    };
    let tiles = tensor.bits().to_shape(tiled).unwrap().permuted_axes(order);
    let (elements, bits) = (Vec::from_iter(tiles.iter().copied()), tensor.dtype().bits());
    let cells = elements.chunks(if packed { 32 / bits as usize } else { 1 });
    let cells: Vec<u32> =
        cells.map(|cell| cell.iter().rfold(0, |word, part| word << bits | part) as u32).collect();
    Array2::from_shape_vec((128, cells.len() / 128), cells).unwrap()
}

fn agrees_with_the_reference(op: &TmemRef) {
    let inputs = inputs(op);
    let result = run(op, &inputs);
    let own = image(&inputs[0], op.packed == Some(true), op.collective);
    assert_eq!(result.columns, 0..own.ncols() as u64);

    let mut raw = Array2::zeros((128, 512));
    let other = inputs.get(1).map(|other| {
        let cells = image(other, false, op.collective);
        let first = if op.aliased { 0 } else { own.ncols().next_multiple_of(4) };
        let columns = first..first + cells.ncols();
        raw.slice_mut(s![.., columns.clone()]).assign(&cells);
        columns
    });
    raw.slice_mut(s![.., ..own.ncols()]).assign(&own);
    let end = own.ncols().max(other.as_ref().map_or(0, |columns| columns.end));
    assert_eq!(result.raw, raw.slice(s![.., ..end.next_power_of_two().max(32)]));

    assert_eq!(
        result.other_columns,
        other.clone().map(|range| range.start as u64..range.end as u64)
    );
    let seen = result.other.map(|other| image(&other, false, op.collective));
    assert_eq!(seen, other.map(|columns| raw.slice(s![.., columns]).to_owned()));

    let loaded = op.access.map(|_| {
        let [start, size] = op.column_slice.unwrap_or([0, op.shape[1]]).map(|size| size as usize);
        let bits = inputs[0].bits().slice(s![.., start..start + size]);
        Tensor::from_bits(op.dtype, bits.to_owned().into_dyn())
    });
    assert_eq!(result.loaded, loaded);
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
