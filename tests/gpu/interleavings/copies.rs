//! Holds the race checker equal to a search of every interleaving, on small random programs.
//!
//! The search knows nothing of clocks. A race is a reachable state in which two accesses to one cell,
//! one of them a write, could both happen next. A copy is a process of its own, from when it is issued.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tilesim::{Error, Kind};

use crate::kernel::Ptx;

const WARPS: usize = 3;
const CELLS: usize = 3;
/// Of each kind. Every barrier has one phase, which takes all the program's arrivals on it.
const BARRIERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Load(usize),
    Store(usize),
    Arrive(usize),
    Wait(usize),
    /// A bulk copy into a cell, counted by an mbarrier.
    Fetch(usize, usize),
    /// A bulk copy out of a cell, in a group of its own.
    Export(usize),
    /// Waits until at most this many of the warp's latest groups are still reading.
    AwaitExports(usize),
    NamedArrive(usize),
    NamedWait(usize),
}
use Step::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Fine,
    Race,
    Deadlock,
}

/// Steps, each with its warp, in an order that the warps could take.
#[derive(Debug)]
struct Program(Vec<(usize, Step)>);

/// One access, or one way of synchronising from a warp to another.
fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let choices = (0..10, 0..WARPS, 1..WARPS, 0..CELLS, 0..BARRIERS);
    choices.prop_map(|(choice, warp, distance, cell, barrier)| {
        let other = (warp + distance) % WARPS;
        match choice {
            0 | 1 => vec![(warp, Load(cell))],
            2 => vec![(warp, Store(cell))],
            3 => vec![(warp, Store(cell)), (warp, Arrive(barrier)), (other, Wait(barrier))],
            4 => vec![(warp, Fetch(cell, barrier)), (other, Wait(barrier))],
            5 => vec![(warp, Export(cell)), (warp, AwaitExports(distance - 1))],
            6 => vec![(warp, Arrive(barrier)), (other, Wait(barrier)), (other, Load(cell))],
            7 => vec![(warp, Wait(barrier))],
            8 => vec![(warp, NamedArrive(barrier)), (other, NamedWait(barrier))],
            _ => vec![(warp, NamedWait(barrier)), (other, NamedWait(barrier))],
        }
    })
}

impl Program {
    /// Makes the steps legal: a warp joins a named barrier once, and outlives its copies.
    fn new(steps: Vec<(usize, Step)>) -> Program {
        let mut joined = HashSet::new();
        let is_legal = |&(warp, step): &(usize, Step)| match step {
            NamedArrive(barrier) | NamedWait(barrier) => joined.insert((warp, barrier)),
            _ => true,
        };
        let mut steps: Vec<_> = steps.into_iter().filter(is_legal).collect();
        let ending = |&(warp, step): &(usize, Step)| match step {
            Fetch(_, barrier) => Some((warp, Wait(barrier))),
            Export(_) => Some((warp, AwaitExports(0))),
            _ => None,
        };
        steps.extend(Vec::from_iter(steps.iter().filter_map(ending)));
        Program(steps)
    }

    fn indices(&self, test: impl Fn(usize, Step) -> bool) -> Vec<usize> {
        (0..self.0.len()).filter(|&index| test(self.0[index].0, self.0[index].1)).collect()
    }

    fn arrivals(&self, barrier: usize) -> Vec<usize> {
        self.indices(|_, step| matches!(step, Arrive(on) | Fetch(_, on) if on == barrier))
    }

    fn members(&self, barrier: usize) -> Vec<usize> {
        self.indices(|_, step| matches!(step, NamedArrive(on) | NamedWait(on) if on == barrier))
    }

    /// The steps that could be finished next, given the sets of those begun and finished.
    fn ready(&self, begun: u64, finished: u64) -> Vec<usize> {
        let all = |set: u64, indices: &[usize]| indices.iter().all(|index| set >> index & 1 == 1);
        let is_ready = |&index: &usize| match self.0[index] {
            (_, Wait(barrier)) => {
                let arrivals = self.arrivals(barrier);
                !arrivals.is_empty() && all(finished, &arrivals)
            }
            (_, NamedWait(barrier)) => all(begun, &self.members(barrier)),
            (warp, AwaitExports(pending)) => {
                let mut groups = self.indices(|by, step| by == warp && matches!(step, Export(_)));
                groups.retain(|&group| group < index);
                all(finished, &groups[..groups.len().saturating_sub(pending)])
            }
            _ => true,
        };
        (0..self.0.len())
            .filter(|index| (begun & !finished) >> index & 1 == 1)
            .filter(is_ready)
            .collect()
    }

    /// A step begins once the earlier ones of its warp are finished, or are copies in flight.
    fn begun(&self, finished: u64) -> u64 {
        let mut is_held = [false; WARPS];
        let mut begun = 0;
        for (index, &(warp, step)) in self.0.iter().enumerate() {
            begun |= u64::from(!is_held[warp]) << index;
            is_held[warp] |= finished >> index & 1 == 0 && !matches!(step, Fetch(..) | Export(_));
        }
        begun
    }

    fn search(&self) -> Outcome {
        let access = |index: &usize| match self.0[*index].1 {
            Load(cell) | Export(cell) => Some((cell, false)),
            Store(cell) | Fetch(cell, _) => Some((cell, true)),
            _ => None,
        };
        let (mut seen, mut states, mut outcome) = (HashSet::new(), vec![0u64], Outcome::Fine);
        while let Some(finished) = states.pop() {
            let ready = self.ready(self.begun(finished), finished);
            let accesses: Vec<_> = ready.iter().filter_map(access).collect();
            let sharers = |cell| accesses.iter().filter(|other| other.0 == cell).count();
            if accesses.iter().any(|&(cell, writes)| writes && sharers(cell) > 1) {
                return Outcome::Race;
            }
            if ready.is_empty() && finished.count_ones() < self.0.len() as u32 {
                outcome = Outcome::Deadlock;
            }
            let next = ready.iter().map(|index| finished | 1 << index);
            states.extend(next.filter(|&state| seen.insert(state)));
        }
        outcome
    }

    fn ptx(&self, index: usize) -> String {
        let cell = |cell: usize| format!("[SHARED+{}]", 64 + 16 * cell);
        let mbarrier = |barrier: usize| format!("[SHARED+{}]", 8 * barrier);
        let named =
            |barrier: usize| format!("{}, {}", barrier + 1, 32 * self.members(barrier).len());
        let (warp, step) = self.0[index];
        let text = match step {
            // A load whose value goes nowhere would be dropped.
            Load(at) => format!("ld.shared.u32 %r0, {}; @%p1 st.global.u32 [OUTPUT+{}], %r0;", cell(at), 16 * index),
            Store(at) => format!("@%p1 st.shared.u32 {}, {index}; fence.proxy.async;", cell(at)),
            Arrive(on) => format!("@%p1 mbarrier.arrive.shared.b64 _, {};", mbarrier(on)),
            Wait(on) => format!(
                "again: mbarrier.try_wait.parity.shared.b64 %p2, {}, 0; @!%p2 bra again;",
                mbarrier(on)
            ),
            Fetch(at, on) => format!(
                "@%p1 mbarrier.arrive.expect_tx.shared.b64 _, {1}, 16;
                 @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes {0}, [INPUT], 16, {1};",
                cell(at),
                mbarrier(on)
            ),
            Export(at) => format!(
                "@%p1 cp.async.bulk.global.shared::cta.bulk_group [OUTPUT+{}], {}, 16; cp.async.bulk.commit_group;",
                16 * index,
                cell(at)
            ),
            AwaitExports(pending) => format!("cp.async.bulk.wait_group.read {pending};"),
            NamedArrive(on) => format!("bar.arrive {};", named(on)),
            NamedWait(on) => format!("bar.sync {};", named(on)),
        };
        format!(
            "shr.u32 %r1, THREAD, 5; setp.ne.u32 %p0, %r1, {warp}; setp.eq.u32 %p1, THREAD, {};
             @%p0 bra others; {text} others:",
            32 * warp
        )
    }

    fn emulate(&self, seed: u64) -> Outcome {
        let mut start = "setp.eq.u32 %p0, THREAD, 0; mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1+64], 0;".to_owned();
        for barrier in 0..BARRIERS {
            let (offset, count) = (8 * barrier, self.arrivals(barrier).len().max(1));
            start += &format!("@%p0 mbarrier.init.shared.b64 [SHARED+{offset}], {count};");
        }
        let mut kernel =
            Ptx::new(&[&start, "fence.proxy.async; bar.sync 0;"]).threads(32 * WARPS as u32);
        kernel.lines.extend((0..self.0.len()).map(|index| self.ptx(index)));
        (kernel.input, kernel.options.seed) = (vec![7; 4], seed);
        match kernel.run() {
            Ok(_) => Outcome::Fine,
            Err(Error::Finding(finding)) if finding.kind == Kind::Race => Outcome::Race,
            Err(Error::Finding(finding)) if finding.kind == Kind::Deadlock => Outcome::Deadlock,
            Err(error) => panic!("{error} in {self:?}"),
        }
    }
}

#[test]
fn the_checker_finds_a_race_exactly_when_some_interleaving_has_one() {
    let programs =
        prop::collection::vec(steps(), 1..7).prop_map(|steps| Program::new(steps.concat()));
    let (mut runner, mut counts) = (TestRunner::deterministic(), [0; 3]);
    for seed in 0..3000 {
        let program = programs.new_tree(&mut runner).unwrap().current();
        let expected = program.search();
        assert_eq!(program.emulate(seed), expected, "{program:?}");
        counts[expected as usize] += 1;
    }
    assert!(counts.iter().all(|&count| count > 300), "too few of one outcome: {counts:?}");
}
