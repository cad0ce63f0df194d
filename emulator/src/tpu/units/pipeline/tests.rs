use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::{GridAxis, Operand, Space};
use tilesim_isa::{SiteId, Target};

use super::*;
use crate::tpu::grid::Grid;
use crate::tpu::memory::Memory;
use crate::tpu::topology::Topology;
use crate::{Actor, Buffers};

fn window(array: [u64; 2], block: [u64; 2], buffers: u32, is_input: bool) -> Window {
    Window {
        array_shape: array.into(),
        block: Buffer {
            name: "x".into(),
            space: Space::Vmem,
            shape: block.into(),
            element_bits: 8,
            dtype: None,
        },
        indexing: Indexing::Blocked,
        double_buffered: buffers == 2,
        fetches: is_input,
        writes_back: !is_input,
        site: SiteId::UNKNOWN,
    }
}

/// Visits `blocks` in both windows, writing each input block plus one. Without an `input`, the
/// output is updated in place. Returns the blocks that the body saw.
fn increment(
    windows: &[Window; 2],
    blocks: &[[i64; 2]],
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<Vec<Vec<u32>>, Stop> {
    let Chip::Tpu(chip) = "tpu-v5e".parse::<Target>().unwrap().chip else { unreachable!() };
    let buffers = Buffers { inputs: vec![input.unwrap_or_default()], outputs: vec![output] };
    let memory = Memory::new(
        chip,
        Topology::ONE_CORE,
        buffers,
        if input.is_some() { &[] } else { &[(0, 0)] },
    );
    let mut bus = Bus::new(memory, ());
    let grid = Grid::new(&[GridAxis { size: Some(blocks.len() as u64), parallel: false }], &[]);
    let sites = Sites::default();
    let mut pipeline = Pipeline::new(0, grid.share(0, 1).unwrap(), &sites);
    for (window, operand) in windows.iter().zip([Operand::Input(0), Operand::Output(0)]) {
        let array = bus.memory.operand(0, operand, &window.block, &window.array_shape);
        pipeline.add_window(&mut bus, window, array).unwrap();
    }
    let mut seen = Vec::new();
    while pipeline.advance(&mut bus, |_, _, step| Ok(blocks[step[0] as usize][..].into()))? {
        let views: Vec<_> = pipeline.blocks().collect();
        let mut lanes = vec![0; views[0].elements() as usize];
        bus.memory.read(views[0], &mut lanes).unwrap();
        seen.push(lanes.clone());
        lanes.iter_mut().for_each(|lane| *lane += 1);
        bus.memory.write(views[1], &lanes, None).unwrap();
    }
    Ok(seen)
}

fn pair(array: [u64; 2], block: [u64; 2], buffers: u32) -> [Window; 2] {
    [true, false].map(|is_input| window(array, block, buffers, is_input))
}

#[test]
fn an_edge_block_is_padded_with_poison_and_clipped_on_its_way_back() {
    let mut output = [0; 3];
    let seen =
        increment(&pair([1, 3], [1, 2], 1), &[[0, 0], [0, 1]], Some(&[1, 2, 3]), &mut output);
    assert_eq!(seen.unwrap(), [[1, 2], [3, 0xff]]);
    assert_eq!(output, [2, 3, 4]);
}

#[test]
fn a_block_is_not_fetched_again_while_its_index_stays() {
    let mut array = [10, 20];
    let seen = increment(&pair([1, 2], [1, 1], 1), &[[0, 0], [0, 0], [0, 1]], None, &mut array);
    assert_eq!(seen.unwrap(), [[10], [10], [20]]);
    assert_eq!(array, [11, 21]);
}

#[test]
fn a_second_buffer_fetches_before_the_previous_step_writes_back() {
    // Windows of two elements that overlap by one, in place.
    for (buffers, second_block) in [(1, [21, 30]), (2, [20, 30])] {
        let mut windows = pair([1, 3], [1, 2], buffers);
        windows.iter_mut().for_each(|w| w.indexing = Indexing::Element(vec![(0, 0); 2]));
        let seen = increment(&windows, &[[0, 0], [0, 1]], None, &mut [10, 20, 30]);
        assert_eq!(seen.unwrap()[1], second_block);
    }
}

#[test]
fn a_block_that_starts_outside_its_array_is_reported_at_its_own_step() {
    for stray in [2, -1] {
        let blocks = [[0, 0], [0, stray]];
        let stop = increment(&pair([1, 3], [1, 2], 2), &blocks, None, &mut [0; 3]).unwrap_err();
        let Stop::Finding(finding) = stop else { panic!("{stop}") };
        assert_eq!((finding.kind, finding.index), (Kind::OutOfBounds, Some(vec![0, 2 * stray])));
        assert_eq!(finding.at.actor, Actor::Core { core: 0, grid_step: vec![1] });
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn any_blocking_equals_the_unblocked_sum(
        array in [1..12u64, 1..12], block in [1..14u64, 1..14], buffers in 1..3u32,
    ) {
        let [rows, columns] = [0, 1].map(|axis| array[axis].div_ceil(block[axis]) as i64);
        let blocks: Vec<_> = (0..rows * columns).map(|at| [at / columns, at % columns]).collect();
        let input: Vec<_> = (0..(array[0] * array[1]) as u8).collect();
        let mut output = vec![0; input.len()];
        increment(&pair(array, block, buffers), &blocks, Some(&input), &mut output).unwrap();
        prop_assert_eq!(output, input.iter().map(|x| x + 1).collect::<Vec<_>>());
    }
}
