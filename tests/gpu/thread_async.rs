//! The ordering, bounds and definedness of `cp.async` and `st.async`.

use crate::kernel::Ptx;

const PLACE: &str = "mad.lo.u32 %r1, THREAD, 4, SHARED; mad.wide.u32 %d0, THREAD, 4, INPUT;";
const BARRIER: &str = "add.u32 %r2, SHARED, 504; setp.eq.u32 %p0, THREAD, 0;";
const WAIT: &str = "wait: mbarrier.try_wait.parity.shared.b64 %p1, [%r2], 0; @!%p1 bra wait;";

fn kernel(lines: &[&str]) -> Ptx {
    let lines: Vec<_> = lines.iter().map(|line| format!("{PLACE} {BARRIER} {line}")).collect();
    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
    Ptx { input: (100..164).collect(), ..Ptx::new(&lines) }
}

#[test]
fn a_wait_ends_all_but_the_newest_groups() {
    let with = |wait: &str, offset: u32| {
        kernel(&[
            "cp.async.ca.shared.global [%r1], [%d0], 4; cp.async.commit_group;",
            "cp.async.ca.shared.global [%r1+128], [%d0+128], 4; cp.async.commit_group;",
            &format!("{wait} ld.shared.u32 %r0, [%r1+{offset}]; STORE_R0"),
        ])
    };
    assert_eq!(with("cp.async.wait_group 1;", 0).run().unwrap(), Vec::from_iter(100..132));
    assert_eq!(with("cp.async.wait_all;", 128).run().unwrap(), Vec::from_iter(132..164));
    with("cp.async.wait_group 1;", 128).assert_finding("race", 3, "asynchronous copy's write");
    with("cp.async.wait_group 2;", 0).assert_finding("race", 3, "asynchronous copy's write");
    with("bar.sync 0;", 0).assert_finding("race", 3, "asynchronous copy's write");
}

#[test]
fn an_mbarrier_covers_only_the_copies_that_are_tied_to_it() {
    let with = |count: u32, signal: &str| {
        kernel(&[
            &format!("@%p0 mbarrier.init.shared.b64 [%r2], {count}; bar.sync 0;"),
            &format!("cp.async.ca.shared.global [%r1], [%d0], 4; {signal}"),
            &format!("{WAIT} xor.b32 %r1, %r1, 128; ld.shared.u32 %r0, [%r1]; STORE_R0"),
        ])
        .threads(64)
    };
    let (tie, arrive) = (
        "cp.async.mbarrier.arrive.shared.b64 [%r2];",
        "bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%r2];",
    );
    let swapped: Vec<_> = (132..164).chain(100..132).collect();
    assert_eq!(with(1, &format!("{tie} {arrive}")).run().unwrap(), swapped);
    assert_eq!(
        with(64, "cp.async.mbarrier.arrive.noinc.shared.b64 [%r2];").run().unwrap(),
        swapped
    );
    with(1, arrive).assert_finding("race", 3, "asynchronous copy's write");
    with(1, tie).assert_finding("deadlock", 3, "");
}

#[test]
fn a_copy_is_in_the_generic_proxy() {
    let with = |fence| {
        kernel(&[
            "cp.async.ca.shared.global [%r1], [%d0], 4; cp.async.wait_all;",
            fence,
            "bar.sync 0; @%p0 cp.async.bulk.global.shared::cta.bulk_group [OUTPUT], [SHARED], 128;",
        ])
    };
    with("").assert_finding("missing-fence", 3, "proxy fence");
    assert_eq!(with("fence.proxy.async;").run().unwrap(), Vec::from_iter(100..132));
}

#[test]
fn a_copy_is_held_to_its_buffers_but_not_for_bytes_that_it_does_not_read() {
    let with = |operands| kernel(&[&format!("cp.async.ca.shared.global {operands};")]);
    with("[%r1], [%d0+132], 4").assert_finding("out-of-bounds", 1, "input 0");
    with("[%r1+388], [%d0], 4").assert_finding("out-of-bounds", 1, "shared memory");
    with("[%r1], [%d0+2], 4").assert_finding("illegal-instruction", 1, "multiple of 4");
    with("[%r1], [%d0], 4, 5").assert_finding("illegal-instruction", 1, "cannot read 5");
    assert!(with("[%r1], [%d0+4096], 4, 0").run().is_ok());
}

/// Each block sends `value` to its peer, which stores it after `wait`.
fn exchange(value: &str, wait: &str) -> Ptx {
    let meet = "barrier.cluster.arrive; barrier.cluster.wait;";
    kernel(&[
        &format!("@%p0 mbarrier.init.shared.b64 [%r2], 1; {meet}"),
        &format!(
            "{value} xor.b32 %r3, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r4, %r1, %r3;
            mapa.shared::cluster.u32 %r5, %r2, %r3;
            st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r4], %r0, [%r5];
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r2], 128; {meet}"
        ),
        &format!("{wait} ld.shared.u32 %r0, [%r1]; add.u32 %r0, %r0, 1; STORE_R0"),
    ])
    .blocks(2, 2)
}

#[test]
fn a_store_is_in_flight_until_its_mbarrier_is_awaited() {
    let rank = "mov.u32 %r0, %cluster_ctarank;";
    assert_eq!(exchange(rank, WAIT).run().unwrap(), [[2; 32], [1; 32]].concat());
    exchange(rank, "").assert_finding("race", 3, "an asynchronous store");
}

#[test]
fn a_store_carries_undefined_values_along() {
    let (kind, _, message) = exchange("ld.shared.u32 %r0, [%r1+128];", WAIT).finding();
    assert_eq!(kind, "uninitialized", "{message}");
}
