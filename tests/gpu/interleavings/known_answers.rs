//! Holds the reference itself to litmus shapes whose answers the PTX manual gives.

use super::program::Access::*;
use super::program::Operation::*;
use super::program::Scope::*;
use super::program::Semantics::*;
use super::program::{Barrier, Operation, Phase, Place, Program, Semantics, Step, Word};
use super::search::Verdict::{self, *};

const DATA: Word = Word::Global(0);
const FLAG: Word = Word::Global(1);
const GATE: Word = Word::Global(2);
const WRITE: Line = (Memory(Store(42), DATA), Weak);
const READ: Line = (Memory(Load, DATA), Weak);
const SET: Operation = Memory(Store(1), FLAG);
const POLL: Operation = Memory(Poll(1), FLAG);
const OPEN: Line = (Memory(Store(1), GATE), Relaxed(Gpu));
const PASS: Line = (Memory(Poll(1), GATE), Relaxed(Gpu));

type Line = (Operation, Semantics);

/// Each thread is a block of one cluster.
fn verdict(threads: &[&[Line]]) -> Verdict {
    let places = (0..threads.len() as u32).map(|block| Place { block, ..Place::default() });
    let steps = threads.iter().enumerate().flat_map(|(thread, lines)| {
        lines.iter().map(move |&(operation, semantics)| Step::new(thread, operation, semantics))
    });
    super::search::verdict(&Program { places: places.collect(), steps: steps.collect() })
}

#[test]
fn a_message_needs_a_release_and_an_acquire_that_include_each_other() {
    let message = |set, poll| verdict(&[&[WRITE, (SET, set)], &[(POLL, poll), READ]]);
    assert_eq!(message(Release(Cluster), Acquire(Sys)), NeverRaces);
    assert_eq!(message(Relaxed(Sys), Acquire(Sys)), AlwaysRaces);
    assert_eq!(message(Release(Sys), Volatile), AlwaysRaces);
    assert_eq!(message(Release(Cta), Acquire(Sys)), AlwaysRaces);
}

/// 8.10.6, "Message Passing".
#[test]
fn fences_form_patterns_with_relaxed_accesses() {
    let message = |before, after| {
        let writer = [WRITE, (Fence, before), (SET, Relaxed(Sys))];
        verdict(&[&writer, &[(POLL, Volatile), (Fence, after), READ]])
    };
    assert_eq!(message(AcqRel(Sys), AcqRel(Sys)), NeverRaces);
    assert_eq!(message(Release(Gpu), Acquire(Gpu)), NeverRaces);
    assert_eq!(message(Sc(Gpu), Sc(Gpu)), NeverRaces);
    assert_eq!(message(Acquire(Gpu), Acquire(Gpu)), AlwaysRaces);
    assert_eq!(message(Sc(Cta), Sc(Gpu)), AlwaysRaces);
}

#[test]
fn a_load_that_does_not_wait_may_race() {
    let reader = [(Memory(Load, FLAG), Acquire(Gpu)), READ];
    assert_eq!(verdict(&[&[WRITE, (SET, Release(Gpu))], &reader]), Either);
}

/// 8.10.3, both litmus tests.
#[test]
fn atomics_race_unless_they_are_morally_strong() {
    let atom = |scope| [(Memory(Atom(1), DATA), Relaxed(scope))];
    assert_eq!(verdict(&[&atom(Sys), &atom(Sys)]), NeverRaces);
    assert_eq!(verdict(&[&atom(Cta), &atom(Gpu)]), AlwaysRaces);
}

/// 8.11.1.
#[test]
fn a_reduction_forms_no_acquire_pattern() {
    let message = |access| {
        let reader = [PASS, (Memory(access, FLAG), Relaxed(Sys)), (Fence, Acquire(Gpu)), READ];
        verdict(&[&[WRITE, (SET, Release(Gpu)), OPEN], &reader])
    };
    assert_eq!(message(Atom(2)), NeverRaces);
    assert_eq!(message(Red(2)), AlwaysRaces);
}

/// 8.9.2.
#[test]
fn observation_leads_through_atomics_only() {
    let message = |access| {
        let relay = [(POLL, Relaxed(Gpu)), (Memory(access, FLAG), Relaxed(Gpu)), OPEN];
        let reader = [PASS, (Memory(Load, FLAG), Acquire(Gpu)), READ];
        verdict(&[&[WRITE, (SET, Release(Gpu))], &relay, &reader])
    };
    assert_eq!(message(Red(2)), NeverRaces);
    assert_eq!(message(Store(2)), AlwaysRaces);
}

/// 8.9.5, the second case of causality order.
#[test]
fn an_observed_write_precedes_what_follows_the_read() {
    let reader = [(POLL, Relaxed(Gpu)), (Memory(Store(2), FLAG), Weak)];
    assert_eq!(verdict(&[&[(SET, Relaxed(Gpu))], &reader]), NeverRaces);
}

/// 8.9.5.
#[test]
fn synchronization_is_cumulative() {
    let message = |poll| {
        let relay = [(POLL, poll), (OPEN.0, Release(Gpu))];
        verdict(&[&[WRITE, (SET, Release(Gpu))], &relay, &[(PASS.0, Acquire(Gpu)), READ]])
    };
    assert_eq!(message(Acquire(Gpu)), NeverRaces);
    assert_eq!(message(Relaxed(Gpu)), AlwaysRaces);
}

/// 8.9.3. The relay fixes the fences' order in time, but nothing makes that their Fence-SC order.
#[test]
fn fence_sc_order_is_free_unless_an_axiom_forces_it() {
    let (fence, relay) = ((Fence, Sc(Gpu)), [(POLL, Relaxed(Gpu)), OPEN]);
    let writer = [WRITE, fence, (SET, Relaxed(Gpu))];
    assert_eq!(verdict(&[&writer, &relay, &[PASS, fence, READ]]), Either);
    let overwrite = (Memory(Store(2), FLAG), Relaxed(Gpu));
    assert_eq!(verdict(&[&writer, &relay, &[PASS, overwrite, fence, READ]]), NeverRaces);
}

/// 9.7.13.3.
#[test]
fn a_relaxed_arrival_releases_only_after_a_fence() {
    let phase = Phase(Barrier::Cluster(0), 0);
    let (arrive, wait) = ((Arrive(phase), Relaxed(Cluster)), (Wait(phase), Acquire(Cluster)));
    let message = |writer: &[Line]| verdict(&[writer, &[arrive, wait, READ]]);
    assert_eq!(message(&[WRITE, (Arrive(phase), Release(Cluster)), wait]), NeverRaces);
    assert_eq!(message(&[WRITE, (Fence, AcqRel(Cluster)), arrive, wait]), NeverRaces);
    assert_eq!(message(&[WRITE, arrive, wait]), AlwaysRaces);
}

#[test]
fn a_poll_can_miss_its_value() {
    let writer = [(SET, Volatile), (Memory(Store(0), FLAG), Volatile)];
    assert_eq!(verdict(&[&writer, &[(POLL, Volatile)]]), MayHang);
}
