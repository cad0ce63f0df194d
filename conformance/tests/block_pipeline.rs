//! Block specs and pipelines: their checks, their results and their schedules.

use ndarray::{Array2, ArrayD, Axis, IxDyn, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_conformance::generate::tpu as generate;
use tilesim_emulator::{Kind, Stop};
use tilesim_isa::Target;
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::block_spec::{BlockSpec, IndexMap, MemorySpace};
use tilesim_ops::config::tpu_pipeline::{Bytes, Operand, TpuPipeline};
use tilesim_ops::config::{Check, Rule};
use tilesim_ops::single::{
    BlockPipeline, Blocks, Event, Failure, Tensor, Window, block_spec, block_spec_inputs,
    tpu_pipeline, tpu_pipeline_inputs,
};

const I32: Dtype = Dtype::Int(32);

fn v5e() -> Target {
    "tpu-v5e".parse().unwrap()
}

fn counting(shape: &[u64]) -> ArrayD<i32> {
    let shape = host_shape(shape);
    let count = shape.iter().product::<usize>() as i32;
    ArrayD::from_shape_vec(IxDyn(&shape), (0..count).collect()).unwrap()
}

fn tensors(inputs: Vec<(String, Dtype, Vec<u64>)>) -> Vec<Tensor> {
    let tensor = |(_, dtype, shape): (_, _, Vec<u64>)| {
        Tensor::from_bits(dtype, counting(&shape).mapv(|value| value as u64))
    };
    inputs.into_iter().map(tensor).collect()
}

fn words(tensor: &Tensor) -> ArrayD<i32> {
    tensor.to_array().unwrap()
}

fn spec(array: &[u64], block: &[u64]) -> BlockSpec {
    let block_shape = Some(block.iter().copied().map(Some).collect());
    BlockSpec { block_shape, ..BlockSpec::new(array, I32) }
}

fn copy(blocks: &mut Blocks) {
    blocks.outputs[0] = blocks.inputs[0].clone();
}

/// The rules of `docs/reference/tpu.md`, for one input and one output that visit these blocks.
fn schedule_by_the_rules(visits: &[[i64; 2]], buffers: [usize; 2]) -> Vec<Event> {
    let enters = |at: usize, side: usize| at == 0 || visits[at][side] != visits[at - 1][side];
    let buffer = |at, side| ((0..=at).filter(|&at| enters(at, side)).count() - 1) % buffers[side];
    let mut events = Vec::new();
    for (at, visit) in visits.iter().enumerate() {
        let fetched = match (buffers[0], at) {
            (1, _) => at..at + 1,
            (_, 0) => 0..2,
            _ => at + 1..at + 2,
        };
        for at in fetched.filter(|&at| at < visits.len() && enters(at, 0)) {
            let block = vec![visits[at][0], 0];
            events.push(Event::Fetch { input: 0, block, buffer: buffer(at, 0) });
        }
        events.push(Event::Body { step: vec![at as i64] });
        if at + 1 == visits.len() || enters(at + 1, 1) {
            let block = vec![visit[1], 0];
            events.push(Event::WriteBack { output: 0, block, buffer: buffer(at, 1) });
        }
    }
    events
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn a_pipeline_equals_the_unblocked_sum(
        array in [1..4u64, 1..40, 1..400], tiles in [1..3u64, 1..3], buffers in [1..3u64, 1..3],
        target in generate::target(),
    ) {
        let (x, block) = (counting(&array), [8 * tiles[0], 128 * tiles[1]]);
        let input = Tensor::from(x.view());
        let grid = [array[1].div_ceil(block[0]), array[2].div_ceil(block[1]), array[0]];
        let layer = Window::squeezed(&[None, Some(block[0]), Some(block[1])], |at| [at[2], at[0], at[1]]);
        let result = BlockPipeline::new(&grid)
            .output(I32, &array[1..], Window::new(&block, |at| [at[0], at[1]]).buffered(buffers[1]))
            .input(&input, layer.buffered(buffers[0]))
            .run(target, |blocks| match blocks.step[2] {
                0 => copy(blocks),
                _ => blocks.outputs[0] = (words(&blocks.outputs[0]) + words(&blocks.inputs[0])).into(),
            });
        prop_assert_eq!(words(&result.unwrap().outputs[0]), x.sum_axis(Axis(0)));
    }

    #[test]
    fn the_schedule_follows_the_rules(
        visits in prop::collection::vec([0..3i64, 0..3], 1..9), buffers in [1..3usize, 1..3],
    ) {
        let (input, visits) = (Tensor::from(counting(&[24, 128])), &visits);
        let window = |side: usize| {
            Window::new(&[8, 128], move |at| [visits[at[0] as usize][side], 0]).buffered(buffers[side] as u64)
        };
        let pipeline = BlockPipeline::new(&[visits.len() as u64]).input(&input, window(0));
        let result = pipeline.output(I32, &[24, 128], window(1)).run(v5e(), copy).unwrap();
        prop_assert_eq!(result.schedule, schedule_by_the_rules(visits, buffers));
        prop_assert_eq!(result.vmem_bytes as usize, 4096 * (buffers[0] + buffers[1]));
    }

    #[test]
    fn a_config_that_passes_runs_or_stops(
        spec in generate::block_spec(generate::small_size(), 2),
        pipeline in generate::tpu_pipeline(generate::small_size(), 2),
        target in generate::target(),
    ) {
        let spec = spec.suggestion(target).unwrap_or(spec);
        let result = block_spec(&spec, target, &tensors(block_spec_inputs(&spec))[0]);
        prop_assert!(matches!(result, Ok(_) | Err(Failure::Stopped(_))), "{result:?}");
        let pipeline = pipeline.suggestion(target).unwrap_or(pipeline);
        let result = tpu_pipeline(&pipeline, target, &tensors(tpu_pipeline_inputs(&pipeline)));
        prop_assert!(matches!(result, Ok(_) | Err(Failure::Stopped(_))), "{result:?}");
    }
}

/// Whether the operation passes as it is, or as suggested.
fn is_mendable<C: Check + PartialEq>(operation: &C, target: Target) -> bool {
    let Err(error) = operation.check(target) else { return true };
    assert!(!error.to_string().is_empty());
    operation.suggestion(target).is_some_and(|fixed| fixed.check(target).is_ok())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_config_is_checked_without_a_panic(
        spec in generate::block_spec(generate::any_size(), 4),
        pipeline in generate::tpu_pipeline(generate::any_size(), 4),
        target in prop::sample::select(Target::ALL),
    ) {
        let mendable = [is_mendable(&spec, target), is_mendable(&pipeline, target)];
        prop_assert!(target.name.starts_with("tpu") || mendable == [false; 2]);
    }

    #[test]
    fn the_suggestion_passes(
        spec in generate::block_spec(generate::large_size(), 3),
        mut pipeline in generate::tpu_pipeline(generate::large_size(), 3),
        target in generate::target(),
    ) {
        // Only its author can tell how much scratch a body needs.
        pipeline.scratch.retain(|scratch| scratch.vmem_bytes() < 1 << 23);
        prop_assert!(is_mendable(&spec, target) && is_mendable(&pipeline, target));
    }
}

#[test]
fn the_nearest_legal_block_is_suggested() {
    for (array, block, nearest) in [
        (&[2048, 1024][..], &[1024, 100][..], &[1024, 128][..]),
        (&[2048, 1024], &[99, 300], &[96, 256]),
        (&[2048, 100], &[5, 64], &[8, 100]),
        (&[3, 20, 1000], &[2, 19, 990], &[2, 20, 1000]),
        (&[8192], &[64], &[128]),
        (&[8192], &[300], &[256]),
        (&[8192], &[3000], &[3072]),
        (&[4, 16, 256], &[8, 128], &[4, 8, 128]),
        (&[16, 256], &[1, 8, 128], &[8, 128]),
        (&[16, 256], &[0, 128], &[16, 128]),
    ] {
        assert_eq!(spec(array, block).suggestion(v5e()), Some(spec(array, nearest)));
    }
}

#[test]
fn dynamic_shapes_add_jaxs_sentence() {
    let spec = BlockSpec { dynamic_shapes: true, ..spec(&[16, 256], &[4, 128]) };
    let message = spec.check(v5e()).unwrap_err().to_string();
    let expected = "of the overall array.  In dynamic shape export - your kernel symbolic args must \
        be annotated with constraints where the computation *after* applying any grid mapping is \
        divisible by 8 and 128 respectively. Ex: (mod(floordiv(m_dim, grid_size), 8) == 0))Block spec";
    assert!(message.contains(expected), "{message}");
}

#[test]
fn sizes_are_printed_as_the_compiler_prints_them() {
    let printed = [1023, 1024, 12 << 10, 1 << 20, 3 << 29].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(printed, ["1023B", "1.0K", "12.0K", "1.00M", "1.50G"]);
}

#[test]
fn a_block_spec_shows_each_block_in_its_memory() {
    let array = counting(&[12, 256]);
    let run = |spec: BlockSpec| block_spec(&spec, v5e(), &array.view().into()).unwrap();
    let result = run(spec(&[12, 256], &[8, 128]));
    let blocks = words(&result.blocks);
    assert_eq!(blocks.slice(s![1, 1, ..4, ..]), array.slice(s![8.., 128..]));
    assert!(blocks.slice(s![1, .., 4.., ..]).iter().all(|&padding| padding == -1));
    assert_eq!(result.vmem_bytes, 8192);
    assert_eq!(result.schedule[1].to_string(), "fetch input0[0, 1] into buffer 1");

    let zeros = BlockSpec { index_map: IndexMap::Zeros, ..spec(&[12, 256], &[8, 128]) };
    assert_eq!(
        words(&run(zeros.clone()).blocks).slice(s![1, 1, .., ..]),
        array.slice(s![..8, ..128])
    );
    for (space, events) in [(MemorySpace::Smem, 2), (MemorySpace::Hbm, 1)] {
        let result =
            run(BlockSpec { block_shape: None, memory_space: Some(space), ..zeros.clone() });
        assert_eq!(words(&result.blocks).slice(s![0, 0, .., ..]).into_dyn(), array);
        assert_eq!((result.schedule.len(), result.vmem_bytes), (events, 0));
    }
}

#[test]
fn a_pipeline_config_adds_its_inputs_along_the_diagonal() {
    let blocked = Operand::new([16, 256], &[8, 128], I32);
    let row = Operand::new([128], &[128], I32);
    let config = TpuPipeline::new(vec![blocked.clone(), row], vec![blocked]);
    let result = tpu_pipeline(&config, v5e(), &tensors(tpu_pipeline_inputs(&config))).unwrap();
    let expected =
        Array2::from_shape_fn((16, 256), |(row, column)| match row / 8 == column / 128 {
            true => (256 * row + column + column % 128) as i32,
            false => -1,
        });
    assert_eq!(words(&result.outputs[0]), expected.into_dyn());
    let last: Vec<_> = result.schedule.iter().rev().take(2).map(Event::to_string).collect();
    assert_eq!(last, ["write back output0[1, 1] from buffer 1", "body [7]"]);
    assert!(matches!(tpu_pipeline(&config, v5e(), &[]), Err(Failure::Inputs(_))));
}

#[test]
fn scratch_starts_unwritten_and_lasts() {
    let mut seen = Vec::new();
    let result = BlockPipeline::new(&[3]).scratch(I32, &[1]).run(v5e(), |blocks| {
        seen.push(words(&blocks.scratch[0])[0]);
        blocks.scratch[0] = (words(&blocks.scratch[0]) + 5).into();
    });
    assert_eq!((seen, result.unwrap().vmem_bytes), (vec![-1, 4, 9], 512));
}

#[test]
fn misuse_gets_its_cause() {
    let pipeline = |steps, dtype, index: &'static [i64]| {
        BlockPipeline::new(&[steps]).output(dtype, &[256], Window::new(&[128], move |_| index))
    };
    for index in [&[2][..], &[-1], &[i64::MAX], &[], &[0, 0]] {
        let failure = pipeline(1, I32, index).run(v5e(), |_| {}).unwrap_err();
        let Failure::Stopped(Stop::Finding(finding)) = failure else { panic!("{failure}") };
        assert_eq!(finding.kind, Kind::OutOfBounds);
    }
    let refused = pipeline(1, I32, &[0]).vmem_limit_bytes(1023).run(v5e(), |_| {});
    assert!(matches!(refused, Err(Failure::Refused(rule)) if rule.name() == "vmem-limit"));
    let huge = Window::new(&[1024], |_| [0]);
    for (result, cause) in [
        (pipeline(1 << 40, I32, &[0]).run(v5e(), |_| {}), "1099511627776 steps"),
        (pipeline(1, Dtype::Int(64), &[0]).run(v5e(), |_| {}), "int64 on a TPU"),
        (BlockPipeline::new(&[]).output(I32, &[1 << 40], huge).run(v5e(), |_| {}), "elements"),
        (pipeline(1, I32, &[0]).run(v5e(), |blocks| blocks.outputs.clear()), "another length"),
        (
            pipeline(1, I32, &[0]).run(v5e(), |blocks| blocks.outputs[0] = counting(&[3]).into()),
            "`outputs[0]` must be int32[128], but it is int32[3]",
        ),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
