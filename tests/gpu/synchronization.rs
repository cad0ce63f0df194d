use crate::kernel::Ptx;

/// Gives the mbarrier at the start of `SHARED` its count, in every block of the cluster.
fn initialize(arrivals: u32) -> String {
    format!(
        "setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.init.shared.b64 [SHARED], {arrivals};
         barrier.cluster.arrive; barrier.cluster.wait;"
    )
}

const WAIT: &str = "again: mbarrier.try_wait.parity.shared.b64 %p0, [SHARED], 0; @!%p0 bra again;";

#[test]
fn a_named_barrier_orders_warps_under_every_seed() {
    let write = "mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1], THREAD; bar.sync 1, 128;";
    let read = "xor.b32 %r1, THREAD, 127; mad.lo.u32 %r1, %r1, 4, SHARED; ld.shared.u32 %r0, [%r1]; STORE_R0";
    for seed in 0..8 {
        let mut kernel = Ptx::new(&[write, read]).threads(128);
        kernel.options.seed = seed;
        assert_eq!(kernel.run().unwrap(), Vec::from_iter((0..128).rev()));
    }
}

#[test]
fn a_barrier_counts_predicates_and_forgets_warps_that_have_exited() {
    let text = "setp.ge.u32 %p0, THREAD, 64; @%p0 exit; setp.lt.u32 %p1, THREAD, 40; bar.red.popc.u32 %r0, 0, %p1; STORE_R0";
    assert_eq!(Ptx::new(&[text]).threads(96).run().unwrap(), [vec![40; 64], vec![0; 32]].concat());
}

#[test]
fn blocks_of_a_cluster_copy_into_each_other() {
    let send = "mad.lo.u32 %r0, %cluster_ctarank, 100, THREAD; mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1+128], %r0;
        fence.proxy.async; bar.sync 0; xor.b32 %r2, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r3, SHARED, %r2;
        setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [SHARED], 128;
        @%p0 cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r3+256], [SHARED+128], 128, [%r3];";
    let read = "mad.lo.u32 %r1, THREAD, 4, SHARED; ld.shared.u32 %r0, [%r1+256]; STORE_R0 barrier.cluster.arrive; barrier.cluster.wait;";
    let output = Ptx::new(&[&initialize(1), send, WAIT, read]).blocks(2, 2).run().unwrap();
    assert_eq!(output, Vec::from_iter((100..132).chain(0..32)));
}

#[test]
fn polling_an_mbarrier_for_ever_is_a_deadlock() {
    let arrive = "mbarrier.arrive.shared.b64 _, [SHARED];";
    Ptx::new(&[&initialize(33), arrive, WAIT]).assert_finding(
        "deadlock",
        3,
        "lacks 1 of 33 arrivals",
    );
    Ptx::new(&[&initialize(32), arrive, WAIT]).run().unwrap();
}

#[test]
fn missing_bytes_are_counted_in_the_report() {
    let expect =
        "setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [SHARED], 48;";
    Ptx::new(&[&initialize(1), expect, WAIT]).assert_finding(
        "deadlock",
        3,
        "0 of 1 arrivals and 48 bytes",
    );
}

#[test]
fn spinning_on_a_flag_is_a_deadlock_even_around_a_barrier() {
    let spin = "again: ld.acquire.gpu.global.u32 %r0, [OUTPUT]; setp.eq.u32 %p0, %r0, 0; bar.red.or.pred %p1, 0, %p0; @%p1 bra again;";
    Ptx::new(&["", spin]).threads(64).blocks(3, 1).assert_finding("deadlock", 2, "waits for ever");
}

#[test]
fn a_named_barrier_that_lacks_a_warp_is_a_deadlock() {
    Ptx::new(&["bar.sync 3, 96;"]).threads(64).assert_finding(
        "deadlock",
        1,
        "barrier 3, which has 64 of 96 threads",
    );
}

#[test]
fn a_collective_that_lanes_never_join_is_illegal() {
    let text = "setp.eq.u32 %p0, THREAD, 0; @%p0 bra other; bar.sync 1; bra done; other: bar.sync 2; done:";
    Ptx::new(&[text]).assert_finding("illegal-instruction", 1, "must execute this instruction too");
}

#[test]
fn an_mbarrier_must_be_initialized() {
    Ptx::new(&["mbarrier.arrive.shared.b64 _, [SHARED];"]).assert_finding(
        "barrier-misuse",
        1,
        "nothing has initialised",
    );
}
