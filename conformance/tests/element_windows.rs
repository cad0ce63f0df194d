//! Windows whose index maps count elements of a padded array, as `pl.Element` does.

use tilesim_emulator::{Buffers, Kind, Options, Report, Stop, tpu};
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::{
    Buffer, Compute, Function, GridAxis, Indexing, Instruction, Op, Operand, Parameter, Place,
    Program, Ref, Slot, Space, Window,
};
use tilesim_isa::{SiteId, Sites, Target};

const ARRAY: [u8; 4] = [1, 2, 3, 4];
const PADDING: (u64, u64) = (2, 1);
const POISON: u8 = 0xff;

/// `ops`, after the first slot is set to `first`.
fn function(first: i32, lanes: &[usize], ops: impl IntoIterator<Item = Op>) -> Function {
    let splat = Compute::Splat(first as u32);
    let set = Op::Compute { result: Slot(0), function: splat, operands: Vec::new() };
    let code = [set].into_iter().chain(ops).map(|op| Instruction { op, site: SiteId::UNKNOWN });
    Function { code: code.collect(), lanes: lanes.into(), ..Function::default() }
}

fn window(size: u64, indexing: Indexing, is_input: bool) -> Window {
    Window {
        array_shape: vec![size],
        block: Buffer {
            name: "x".into(),
            space: Space::Vmem,
            shape: vec![3],
            element_bits: 8,
            dtype: None,
        },
        indexing,
        double_buffered: false,
        fetches: is_input,
        writes_back: !is_input,
        site: SiteId::UNKNOWN,
    }
}

/// The three elements that a body sees at this index of the padded array.
fn block_at(index: i32) -> Result<[u8; 3], Stop> {
    let place = |at| Place {
        reference: Ref(at),
        starts: vec![Slot(0)],
        sizes: vec![3],
        steps: vec![1],
        manner: Default::default(),
    };
    let copy = [
        Op::Load { result: Slot(1), place: place(0) },
        Op::Store { value: Slot(1), place: place(1), mask: None },
    ];
    let input = Parameter::Block {
        operand: Operand::Input(0),
        window: window(ARRAY.len() as u64, Indexing::Element(vec![PADDING]), true),
        index_map: Some(Function { results: vec![Slot(0)], ..function(index, &[1], []) }),
    };
    let output = Parameter::Block {
        operand: Operand::Output(0),
        window: window(3, Indexing::Blocked, false),
        index_map: None,
    };
    let program = Program {
        subcores: None,
        grid: vec![GridAxis { size: Some(1), parallel: false }],
        parameters: vec![input, output],
        body: Function { references: 2, ..function(0, &[1, 3], copy) },
        aliases: Vec::new(),
        sites: Sites::default(),
        call_site: SiteId::UNKNOWN,
        vmem_limit_bytes: None,
        may_leave_signals: false,
        starts_together: true,
    };
    let Chip::Tpu(chip) = "tpu-v5e".parse::<Target>().unwrap().chip else { unreachable!() };
    let mut block = [0; 3];
    let buffers = Buffers { inputs: vec![&ARRAY], outputs: vec![&mut block] };
    tpu::run(&program, chip, 0..1, buffers, &Options::default(), &mut Report::default())?;
    Ok(block)
}

#[test]
fn an_index_counts_from_the_start_of_the_padding() {
    let padded = [&[POISON; PADDING.0 as usize][..], &ARRAY, &[POISON; 3]].concat();
    for (index, expected) in (0..).zip(padded.windows(3)) {
        assert_eq!(block_at(index).unwrap(), expected, "{index}");
    }
}

#[test]
fn a_block_must_start_inside_the_padded_array() {
    for index in [-1, 7] {
        let Err(Stop::Finding(finding)) = block_at(index) else { panic!("{index} is accepted") };
        assert_eq!(finding.kind, Kind::OutOfBounds);
    }
}
