//! Programs whose truth is plain, for the search and for the verdict.

use super::comparison::Tally;
use super::generator::access;
use super::program::Action::{Atom, Load, Reduce, Store};
use super::program::Operation::*;
use super::program::Strength::{Ordered, Weak};
use super::program::Value::{Constant, Own, OwnFloat};
use super::program::*;
use super::ptx::Layout;
use super::search::Flaw;

const WARPS: fn(u32) -> Place = |warp| Place { warp, ..Place::default() };
const CLUSTERS: fn(u32) -> Place = |cluster| Place { cluster, ..Place::default() };

/// Of three threads, an mbarrier that counts one arrival, and word 4 in shared memory.
#[track_caller]
fn flaw(place: fn(u32) -> Place, resident: u32, steps: &[(Threads, Operation)]) -> Option<Flaw> {
    let program = Program {
        places: (0..3).map(place).collect(),
        mbarriers: vec![Mbarrier { home: 0, count: 1 }],
        steps: steps
            .iter()
            .map(|&(threads, operation)| Step { threads, guard: None, operation })
            .collect(),
        homes: std::array::from_fn(|pair| (pair == 2).then_some(0)),
    };
    let mut tally = Tally::default();
    let [truth, _] = [Layout::InOrder, Layout::Branches]
        .map(|layout| tally.judge(&program, layout, resident, 1));
    tally.assert_none_wrong();
    truth.err()
}

fn strong(action: Action) -> Operation {
    Memory(access(action, Ordered, 2))
}

fn poll(test: Test, retry: Retry) -> Operation {
    Poll(access(Load, Ordered, 2), test, retry)
}

#[test]
fn atomics_must_commute_and_go_unread() {
    let sum = |action| flaw(CLUSTERS, 3, &[(7, strong(action)), (7, Keep)]);
    assert_eq!(sum(Reduce(Update::Add, Own)), None);
    assert_eq!(sum(Reduce(Update::AddFloat, OwnFloat)), Some(Flaw::DifferentBytes));
    assert_eq!(sum(Reduce(Update::Exchange, Own)), Some(Flaw::DifferentBytes));
    assert_eq!(sum(Atom(Update::Add, Constant(1))), Some(Flaw::DifferentBytes));
}

#[test]
fn a_poll_needs_its_writer_resident_and_its_value_to_last() {
    let (set, wait) = ((1, strong(Store(Constant(1)))), (2, poll(Test::Is(1), Retry::Nothing)));
    assert_eq!(flaw(CLUSTERS, 3, &[set, wait]), None);
    assert_eq!(flaw(CLUSTERS, 1, &[set, wait]), Some(Flaw::Hang));
    assert_eq!(flaw(CLUSTERS, 3, &[set, wait, (1, strong(Store(Constant(0))))]), Some(Flaw::Hang));
    let counting = (2, poll(Test::Is(1), Retry::Count));
    assert_eq!(flaw(CLUSTERS, 3, &[set, counting, (2, Keep)]), Some(Flaw::DifferentBytes));
}

#[test]
fn a_wait_must_meet_the_same_arrivals() {
    let [write, read] = [Store(Own), Load].map(|action| Memory(access(action, Weak, 2)));
    let (arrive, wait) = (Arrive { mbarrier: 0, count: 1, bytes: 0 }, Wait(0, Phase::Parity(0)));
    assert_eq!(flaw(WARPS, 1, &[(1, write), (1, arrive), (2, wait), (2, read), (2, Keep)]), None);
    assert_eq!(flaw(WARPS, 1, &[(1, arrive), (1, arrive), (2, wait)]), Some(Flaw::Hang));
    let [arrive, sync] = [false, true].map(|waits| Named { id: 1, warps: Some(2), waits });
    assert_eq!(flaw(WARPS, 1, &[(1, arrive), (2, sync), (4, arrive)]), Some(Flaw::Hang));
    assert_eq!(
        flaw(WARPS, 1, &[(1, arrive), (1, write), (2, sync), (2, read), (2, Keep)]),
        Some(Flaw::Race)
    );
}

#[test]
fn a_store_must_follow_every_lane_that_has_stored_before() {
    let [zero, seven] = [0, 7].map(|value| Memory(access(Store(Constant(value)), Weak, 2)));
    let lanes = |lane| Place { lane, ..Place::default() };
    assert_eq!(flaw(lanes, 1, &[(3, zero), (2, seven)]), Some(Flaw::Race));
    assert_eq!(flaw(lanes, 1, &[(3, zero), (7, WarpSync), (2, seven)]), None);
}

#[test]
fn a_block_must_outlive_a_copy_into_it() {
    let expect = (1, Arrive { mbarrier: 0, count: 1, bytes: STRIDE });
    let fetch = (1, Fetch { from: 0, to: 4, mbarrier: 0 });
    assert_eq!(flaw(WARPS, 1, &[expect, fetch]), Some(Flaw::Misuse));
    assert_eq!(flaw(WARPS, 1, &[expect, fetch, (2, Wait(0, Phase::Parity(0)))]), None);
}
