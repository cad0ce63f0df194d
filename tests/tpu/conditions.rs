//! Each condition of the verdict, with its reason, beside a twin that is proved.

use std::collections::HashSet;

use tilesim_emulator::EXPLORING_SEEDS;
use tilesim_isa::tpu::{
    Buffer, Indexing, Instruction, Op, Operand, Parameter, Place, Program, Ref, Slot, Space, Window,
};

use crate::launch::{self, words};
use crate::sketch::Layout::*;
use crate::sketch::Step::{Load, Read, Store};
use crate::sketch::*;

fn signal(to: usize) -> Step {
    Step::Signal { to, semaphore: 0, amount: 1 }
}

fn wait(semaphore: usize, amount: i32) -> Step {
    Step::Wait { semaphore, amount }
}

const LOCAL: Dma = Dma { to: None, source: 0, target: 2, words: 2, landed: 2, sent: None };

fn send(to: usize, target: usize) -> Step {
    Step::Dma(Dma { to: Some(to), target, words: 1, sent: Some(3), ..LOCAL })
}

fn verdict_with(sketch: &Sketch, change: impl FnOnce(&mut Program)) -> String {
    let mut program = launch::program(sketch);
    change(&mut program);
    launch::run(sketch, &program, 0).report.verdict.expect("the run ends").to_string()
}

fn verdict(layout: Layout, actors: &[&[Step]]) -> String {
    verdict_with(&Sketch::new(layout, actors), |_| {})
}

#[track_caller]
fn assert_reason(verdict: String, reason: &str) {
    assert!(verdict.starts_with("not proved") && verdict.contains(reason), "{verdict}");
}

/// Adds a parameter, and returns its reference.
fn add(program: &mut Program, parameter: Parameter) -> Ref {
    program.parameters.push(parameter);
    Ref(program.parameters.len() - 1)
}

fn append(program: &mut Program, op: Op) {
    program.body.code.push(Instruction { op, site: program.call_site });
}

/// Makes the memory a block that every step sees, and fills with zeros.
fn keep_one_block(program: &mut Program) {
    let window = Window {
        array_shape: vec![MEMORY as u64],
        block: words(Space::Vmem, MEMORY),
        indexing: Indexing::Blocked,
        double_buffered: false,
        fetches: false,
        writes_back: true,
        site: program.call_site,
    };
    program.parameters[0] =
        Parameter::Block { operand: Operand::Output(0), window, index_map: None };
    (program.body.code, program.body.lanes) = (Vec::new(), vec![1, MEMORY]);
    let (starts, sizes) = (vec![Slot(0)], vec![MEMORY as i64]);
    let place =
        Place { reference: Ref(0), starts, sizes, steps: vec![1], manner: Default::default() };
    append(program, Op::Store { value: Slot(1), place, mask: None });
}

#[test]
fn a_later_dma_may_overtake_the_one_that_a_wait_got() {
    let receive = |steps: &[Step]| {
        verdict(Devices, &[steps, &[send(0, 1), wait(3, 4)], &[send(0, 2), wait(3, 4)]])
    };
    assert_eq!(
        receive(&[wait(2, 4), Load(1), wait(2, 4)]),
        "not proved: the wait at kernel.py:100 could be satisfied by the signal or DMA at \
         kernel.py:300 in place of another"
    );
    assert_eq!(receive(&[wait(2, 4), Load(5), wait(2, 4), Load(1), Load(2)]), "deterministic");
}

#[test]
fn a_signal_or_a_dma_passes_on_what_a_wait_got() {
    let (rival, half) = ([send(0, 2), wait(3, 4)], wait(2, 4));
    let reuses_its_source = [send(0, 1), wait(0, 1), Store(0), wait(3, 4)];
    let overtaken = "the wait at kernel.py:100 could be satisfied";
    assert_reason(
        verdict(Devices, &[&[half, signal(1), half], &reuses_its_source, &rival]),
        overtaken,
    );
    let onward = Step::Dma(Dma { source: 1, target: 4, words: 1, landed: 1, ..LOCAL });
    let receiver = [half, onward, half, wait(1, 4)];
    assert_reason(verdict(Devices, &[&receiver, &[send(0, 1), wait(3, 4)], &rival]), overtaken);
}

#[test]
fn a_wait_for_half_of_a_dma_proves_nothing_until_the_other_half() {
    let (start, half) = (Step::Dma(LOCAL), wait(2, 4));
    assert_reason(verdict(Devices, &[&[start, half, Load(3), half]]), "kernel.py:101 could pass");
    let quarter = wait(2, 2);
    assert_reason(verdict(Devices, &[&[start, quarter, quarter, Load(3), half]]), "could pass");
    assert_eq!(verdict(Devices, &[&[start, half, half, Load(3)]]), "deterministic");
}

#[test]
fn dmas_to_one_place_land_in_order_however_early_the_receiver_is() {
    let sender = [send(0, 1), wait(3, 4), send(0, 1), wait(3, 4)];
    assert_eq!(verdict(Devices, &[&[wait(2, 4), wait(2, 4), Load(1)], &sender]), "deterministic");
}

#[test]
fn a_read_must_be_ordered_with_every_signal() {
    let timed = "the `semaphore_read` at kernel.py:";
    assert_reason(verdict(Devices, &[&[Read(0), wait(0, 1)], &[signal(0)]]), timed);
    assert_reason(verdict(Devices, &[&[signal(1)], &[Read(0), wait(0, 1)]]), timed);
    assert_reason(verdict(Devices, &[&[Step::Dma(LOCAL), Read(2), wait(2, 8)]]), timed);
    assert_eq!(verdict(Devices, &[&[signal(0), Read(0), wait(0, 1), Read(0)]]), "deterministic");
}

#[test]
fn exploring_seeds_show_every_count_that_a_read_can_see() {
    let results = |actors: &[&[Step]], seeds: std::ops::Range<u64>| {
        let sketch = Sketch::new(Devices, actors);
        let program = launch::program(&sketch);
        seeds.map(|seed| launch::run(&sketch, &program, seed).memory).collect::<HashSet<_>>().len()
    };
    let exploring = |count| EXPLORING_SEEDS.start..EXPLORING_SEEDS.start + count;
    let early_or_late: &[&[Step]] = &[&[Step::Dma(LOCAL), Read(2), wait(2, 8)]];
    assert_eq!([0..16, exploring(2)].map(|seeds| results(early_or_late, seeds)), [1, 2]);
    let between: &[&[Step]] = &[&[Read(0), wait(0, 2)], &[signal(0), signal(0)]];
    assert_eq!([0..16, exploring(64)].map(|seeds| results(between, seeds)), [2, 3]);
}

#[test]
fn merged_signals_are_a_reason() {
    let flood = |count| verdict(Devices, &[&vec![signal(1); count], &[wait(0, count as i32)]]);
    assert_reason(flood(1025), "has merged its records");
    assert_eq!(flood(1024), "deterministic");
}

#[test]
fn a_negative_amount_is_a_reason() {
    let take = Step::Signal { to: 1, semaphore: 0, amount: -1 };
    assert_reason(verdict(Devices, &[&[signal(1)], &[take]]), "negative amount at kernel.py:200");
    assert_reason(verdict(Devices, &[&[wait(0, -1), wait(0, 1)]]), "negative amount");
}

#[test]
fn a_dma_that_outlasts_the_kernel_is_a_reason() {
    let sketch = Sketch::new(Devices, &[&[Step::Dma(LOCAL)]]);
    let verdict = verdict_with(&sketch, |program| program.may_leave_signals = true);
    assert_reason(verdict, "nothing awaits the signal or DMA at kernel.py:100");
}

#[test]
fn semaphores_that_pass_between_kernels_are_a_reason() {
    let verdict = verdict_with(&Sketch::new(Devices, &[&[]]), |program| {
        let buffer = Buffer { shape: vec![1], ..Buffer::semaphore("passed".into()) };
        add(program, Parameter::Semaphores { operand: Operand::Output(0), buffer });
    });
    assert_reason(verdict, "shares semaphores with other launches");
}

#[test]
fn odd_local_dmas_are_reasons() {
    let onto_itself = Step::Dma(Dma { target: 1, ..LOCAL });
    assert_reason(verdict(Devices, &[&[onto_itself, wait(2, 8)]]), "writes to its own source");
    let sending = Step::Dma(Dma { sent: Some(3), ..LOCAL });
    assert_reason(verdict(Devices, &[&[sending, wait(2, 8), wait(3, 8)]]), "has a send semaphore");
}

#[test]
fn two_cores_must_not_meet_unseen() {
    assert_reason(verdict(Cores, &[&[Store(0)], &[Load(0)]]), "kernel.py:100 to an operand");
    let ordered: &[&[Step]] = &[&[Store(0), signal(1)], &[wait(0, 1), Load(0)]];
    assert_eq!(verdict(Cores, ordered), "deterministic");
    let prefetching = verdict_with(&Sketch::new(Cores, ordered), |program| {
        add(
            program,
            Parameter::Scalars { operand: Operand::Input(0), buffer: words(Space::Smem, 1) },
        );
    });
    assert_reason(prefetching, "may overwrite scalars");
    let both_write_back = verdict_with(&Sketch::new(Cores, &[&[], &[]]), keep_one_block);
    assert_reason(both_write_back, "overlap, and land in any order");
}

#[test]
fn the_indices_of_a_parallel_axis_must_not_share_anything() {
    assert_reason(verdict(Steps, &[&[Store(0)], &[Load(0)]]), "elements used at kernel.py:200");
    assert_eq!(verdict(Steps, &[&[Load(0), Store(1)], &[Load(0), Store(2)]]), "deterministic");
    assert_reason(verdict(Steps, &[&[signal(0)], &[wait(0, 1)]]), "kernel.py:100 is still pending");
    let idle = Sketch::new(Steps, &[&[], &[]]);
    assert_reason(verdict_with(&idle, keep_one_block), "the output block at kernel.py:1 is kept");
    let to_a_core = Sketch::new(Steps, &[&[send(0, 1), wait(2, 4), wait(3, 4)], &[]]);
    assert_reason(
        verdict_with(&to_a_core, |_| {}),
        "at kernel.py:100 signals or accesses another core",
    );
    let random = |is_seeded: bool| {
        verdict_with(&idle, |program| {
            if is_seeded {
                append(program, Op::SeedRandom(vec![Slot(0)]));
            }
            append(program, Op::RandomBits { result: Slot(0) });
        })
    };
    assert_reason(random(false), "the random generator");
    assert_eq!(random(true), "deterministic");
}
