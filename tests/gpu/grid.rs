use std::num::{NonZeroU32, NonZeroU64};

use crate::kernel::Ptx;

#[test]
fn a_block_sees_its_own_writes_to_global_memory() {
    let text =
        "mov.u32 %r0, %ctaid.x; STORE_R0 ld.global.u32 %r0, [%d3]; add.u32 %r0, %r0, 1; STORE_R0";
    assert_eq!(
        Ptx::new(&[text]).threads(1).blocks(5000, 1).run().unwrap(),
        Vec::from_iter(1..=5000)
    );
}

#[test]
fn blocks_can_wait_for_later_ones() {
    let text = "add.u32 %r1, %ctaid.x, 1; setp.eq.u32 %p0, %r1, %nctaid.x; @%p0 bra last; mad.wide.u32 %d0, %r1, 4, OUTPUT;
        spin: ld.acquire.gpu.global.u32 %r0, [%d0]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;
        last: add.u32 %r0, %r0, 1; mad.wide.u32 %d1, %ctaid.x, 4, OUTPUT; st.release.gpu.global.u32 [%d1], %r0;";
    let mut kernel = Ptx::new(&[text]).threads(1).blocks(6, 1);
    assert_eq!(kernel.run().unwrap(), [6, 5, 4, 3, 2, 1]);
    kernel.options.resident_clusters = NonZeroU32::new(5);
    kernel.assert_finding("deadlock", 1, "which stays at 0");
}

#[test]
fn atomics_give_one_result_at_any_thread_count() {
    let text = "atom.global.add.u32 %r0, [INPUT], 1; STORE_R0";
    let run_on = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Ptx::new(&[text]).threads(64).blocks(40, 1).run().unwrap())
    };
    let mut tickets = run_on(4);
    assert_eq!(tickets, run_on(1));
    tickets.sort_unstable();
    assert_eq!(tickets, Vec::from_iter(0..64 * 40));
}

#[test]
fn the_first_failing_block_is_reported() {
    let text = "setp.ge.u32 %p0, %ctaid.x, 7; @%p0 trap;";
    let Err(tilesim::Error::Finding(finding)) = Ptx::new(&[text]).blocks(500, 1).run() else {
        panic!("no finding")
    };
    assert_eq!(finding.at.actor, tilesim::Actor::Warp { block: [7, 0, 0], warp: 0 });
}

/// Each block records, for itself and every block that it cancels, who did the work.
fn steal_work(before: &str) -> Ptx {
    let text = "mov.u32 %r1, %ctaid.x; mbarrier.init.shared.b64 [SHARED], 1; .reg .b128 response;
        work: mad.wide.u32 %d0, %r1, 4, OUTPUT; add.u32 %r0, %ctaid.x, 1; st.global.u32 [%d0], %r0;
        mbarrier.arrive.expect_tx.shared.b64 %d1, [SHARED], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [SHARED+16], [SHARED];
        wait: mbarrier.try_wait.shared.b64 %p0, [SHARED], %d1; @!%p0 bra wait;
        ld.shared.b128 response, [SHARED+16]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, response;
        @%p1 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, response; @%p1 bra work;";
    let mut kernel = Ptx::new(&[before, text]).threads(1).blocks(8, 1);
    kernel.options.resident_clusters = NonZeroU32::new(3);
    kernel
}

#[test]
fn cancelled_blocks_are_dealt_out_by_the_seed() {
    let mut kernel = steal_work("");
    assert_eq!(kernel.run().unwrap(), [1, 2, 3, 1, 2, 3, 1, 2]);
    kernel.options.seed = 1;
    assert_eq!(kernel.run().unwrap(), [1, 2, 3, 3, 1, 2, 3, 1]);
}

#[test]
fn one_block_can_cancel_all_while_the_others_wait_for_it() {
    let wait = "setp.eq.u32 %p0, %ctaid.x, 0; @%p0 bra go;
        spin: ld.acquire.gpu.global.u32 %r0, [OUTPUT+28]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin; go:";
    let mut kernel = steal_work(wait);
    kernel.lines[1] = kernel.lines[1].replace("st.global", "st.release.gpu.global");
    assert_eq!(kernel.run().unwrap(), [1, 2, 3, 1, 1, 1, 1, 1]);
}

/// The first block writes a word, which the last reads once a flag has gone through all the blocks.
/// `publish` sets a block's flag at `%d1`.
fn chain(publish: &str) -> Ptx {
    let write = "setp.eq.u32 %p0, %ctaid.x, 0; @%p0 st.global.u32 [OUTPUT], 7;";
    let wait = "setp.eq.u32 %p0, %ctaid.x, 0; @%p0 bra first; mad.wide.u32 %d0, %ctaid.x, 4, INPUT;
        spin: ld.acquire.gpu.global.u32 %r0, [%d0]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin; first:";
    let publish = format!("add.u32 %r1, %ctaid.x, 1; mad.wide.u32 %d1, %r1, 4, INPUT; {publish}");
    let read = "add.u32 %r1, %ctaid.x, 1; setp.ne.u32 %p0, %r1, %nctaid.x; @%p0 exit;
        ld.global.u32 %r0, [OUTPUT]; STORE_R0";
    let mut kernel = Ptx::new(&[write, wait, &publish, read]).threads(1).blocks(300, 1);
    kernel.input = vec![0; 301];
    kernel
}

#[test]
fn order_passes_through_other_blocks() {
    for publish in
        ["st.release.gpu.global.u32 [%d1], 1;", "membar.gl; red.global.add.u32 [%d1], 1;"]
    {
        let mut kernel = chain(publish);
        assert_eq!(kernel.run().unwrap()[299], 7);
        kernel.lines.swap(0, 2);
        kernel.assert_finding("race", 4, "another block");
    }
}

#[test]
fn the_last_block_to_arrive_may_read_what_all_wrote() {
    let sum = |last: u32| {
        let text = format!(
            "atom.acq_rel.gpu.global.add.u32 %r1, [INPUT], 1; setp.ne.u32 %p0, %r1, {last}; @%p0 exit;
            next: mad.wide.u32 %d0, %r2, 4, OUTPUT; ld.global.u32 %r3, [%d0]; add.u32 %r0, %r0, %r3;
            add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, %nctaid.x; @%p1 bra next; STORE_R0"
        );
        Ptx::new(&["mov.u32 %r0, 1; STORE_R0", &text]).threads(1).blocks(100, 1)
    };
    assert_eq!(sum(99).run().unwrap().into_iter().max(), Some(100));
    sum(98).assert_finding("race", 1, "another block");
}

#[test]
fn a_loop_that_keeps_sending_the_same_signal_is_a_deadlock() {
    let text = "spin: st.release.gpu.global.u32 [OUTPUT], 1; bra spin;";
    Ptx::new(&[text]).threads(1).blocks(2, 1).assert_finding("deadlock", 1, "nothing changes");
}

#[test]
fn a_wait_that_counts_its_tries_still_gets_its_signal() {
    let text = "setp.eq.u32 %p0, %ctaid.x, 1; @%p0 st.release.gpu.global.u32 [INPUT], 5; @%p0 exit;
        spin: add.u32 %r1, %r1, 1; ld.acquire.gpu.global.u32 %r0, [INPUT];
        setp.eq.u32 %p1, %r0, 0; setp.ne.u32 %p2, %r1, 0; and.pred %p1, %p1, %p2; @%p1 bra spin; STORE_R0";
    assert_eq!(Ptx::new(&[text]).threads(1).blocks(2, 1).run().unwrap(), [5, 0]);
}

fn with_step_limit(text: &str, blocks: u32, limit: u64) -> Ptx {
    let mut kernel = Ptx::new(&[text]).blocks(blocks, 1);
    kernel.options.step_limit = NonZeroU64::new(limit);
    kernel
}

#[test]
fn one_block_of_an_endless_grid_reaches_the_step_limit_long_before_the_others() {
    let place = "mad.lo.u32 %r1, %ctaid.x, 32, THREAD; mad.wide.u32 %d0, %r1, 8, OUTPUT;";
    // A try takes 36 steps or more, and any block but the first traps on a third of the limit.
    for (store, tries) in
        [("st.global.u32 [%d0], %r0", 9000), ("red.global.add.u32 [%d0], 1", 1700)]
    {
        let text = format!(
            "{place} setp.ne.u32 %p0, %ctaid.x, 0; selp.u32 %r2, {tries}, -1, %p0;
            again: add.u32 %r0, %r0, 1; {store}; setp.ne.u32 %p1, %r0, %r2; @%p1 bra again; trap;"
        );
        let mut kernel = with_step_limit(&text, 16, 1_000_000);
        kernel.output_words_per_thread = 2;
        kernel.assert_finding("resource-limit", 1, "step limit");
    }
}

#[test]
fn a_block_that_waits_for_others_gets_no_head_start() {
    let backoff = "mad.lo.u32 %r1, %r1, %r1, 1;".repeat(100);
    let wait = format!(
        "setp.ne.u32 %p0, %ctaid.x, 0; @%p0 bra work;
        spin: {backoff} add.u32 %r2, %r2, 1; st.global.v2.u32 [OUTPUT], {{%r1, %r2}};
        ld.acquire.gpu.global.u32 %r0, [INPUT]; setp.ne.u32 %p1, %r0, 40; @%p1 bra spin; exit;
        work: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 50000; @%p1 bra work;
        red.release.gpu.global.add.u32 [INPUT], 1;"
    );
    with_step_limit(&wait, 41, 4_000_000).threads(1).run().unwrap();
}

#[test]
fn each_separate_access_counts_towards_the_step_limit() {
    let stores = |stride: u32| {
        let text = format!(
            "mad.wide.u32 %d0, THREAD, {stride}, OUTPUT; again: add.u32 %r0, %r0, 1;
            st.global.u32 [%d0], %r0; setp.lt.u32 %p0, %r0, 1000; @%p0 bra again;"
        );
        Ptx { output_words_per_thread: 2, ..with_step_limit(&text, 1, 20_000) }
    };
    stores(4).run().unwrap();
    stores(8).assert_finding("resource-limit", 1, "step limit");
}
