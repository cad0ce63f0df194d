//! Each reason that no random program has, with the line that it names.

use tilesim::{Checks, Report};

use crate::kernel::Ptx;

const FIRST: &str = "setp.eq.u32 %p0, THREAD, 0;";
const FILL: &str =
    "mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1], 0; fence.proxy.async; bar.sync 0;";

#[track_caller]
fn assert_reason(kernel: Ptx, line: u32, part: &str) {
    let mut report = Report::default();
    kernel.run_into(&mut report).unwrap();
    let verdict = report.verdict.unwrap();
    let mut reasons = verdict.reasons.iter();
    assert!(reasons.any(|it| it.site.line == line && it.message.contains(part)), "{verdict}");
    assert!(!verdict.deterministic);
}

#[test]
fn what_depends_on_time_or_place_is_named() {
    let reads =
        ["clock", "globaltimer_hi", "smid", "warpid"].map(|it| format!("mov.u32 %r0, %{it};"));
    for read in reads.iter().map(String::as_str).chain(["activemask.b32 %r0;"]) {
        assert_reason(Ptx::new(&[&format!("{read} STORE_R0")]), 1, "reads a clock");
    }
}

#[test]
fn a_finding_is_a_reason_even_if_the_run_goes_on() {
    let mut kernel = Ptx::new(&["st.global.u32 [OUTPUT], THREAD;"]).threads(64);
    kernel.options.checks = Checks::Warn;
    assert_reason(kernel, 1, "`race` finding");
}

#[test]
fn work_that_is_handed_out_is_named() {
    let ask = "mbarrier.init.shared.b64 [SHARED], 1; mbarrier.arrive.expect_tx.shared.b64 _, [SHARED], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [SHARED+16], [SHARED];
        wait: mbarrier.try_wait.parity.shared.b64 %p0, [SHARED], 0; @!%p0 bra wait;";
    assert_reason(Ptx::new(&[ask]).threads(1), 1, "try_cancel");
}

#[test]
fn records_that_were_dropped_or_never_made_are_named() {
    let count =
        "red.release.gpu.global.add.u32 [OUTPUT], 1; setp.ne.u32 %p0, %ctaid.x, 0; @%p0 exit;";
    let wait = |blocks| {
        let text = format!(
            "again: ld.acquire.gpu.global.u32 %r0, [OUTPUT]; setp.ne.u32 %p0, %r0, {blocks}; @%p0 bra again;"
        );
        Ptx::new(&[count, &text, "st.global.u32 [OUTPUT], 0;"]).threads(1).blocks(blocks, 1)
    };
    assert_reason(wait(12), 3, "dropped");
    let mut report = Report::default();
    wait(4).run_into(&mut report).unwrap();
    assert_eq!(report.verdict.unwrap().reasons, []);
    assert_reason(Ptx::new(&["st.global.u32 [INPUT], 1;"]).threads(1), 1, "goes to an input");
}

#[test]
fn reductions_by_copies_are_named() {
    let reduce =
        "@%p0 cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [OUTPUT], [SHARED], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    assert_reason(Ptx::new(&[FILL, &format!("{FIRST} {reduce}")]).blocks(2, 1), 2, "reductions");
}

#[test]
fn pools_that_warps_draw_on_in_any_order_are_named() {
    let allocate = "shr.u32 %r2, THREAD, 5; mad.lo.u32 %r2, %r2, 4, SHARED;
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r2], 32;
        ld.shared.u32 %r1, [%r2]; tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;";
    assert_reason(Ptx::new(&[allocate]).threads(64), 1, "tensor memory operations");
    let set = ["dec.sync.aligned.u32 24", "inc.sync.aligned.u32 40", "dec.sync.aligned.u32 24"];
    let set = set.map(|it| format!("setmaxnreg.{it};"));
    assert_reason(Ptx::new(&set.each_ref().map(String::as_str)).threads(128), 3, "registers");
}

#[test]
fn two_lanes_that_drive_the_tensor_core_are_named() {
    let start = format!(
        "{FIRST} @%p0 mbarrier.init.shared.b64 [SHARED+4096], 2;
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [SHARED+4104], 32; bar.sync 0;"
    );
    let copy = "ld.shared.u32 %r1, [SHARED+4104]; setp.lt.u32 %p0, THREAD, 2;
        shr.u32 %r2, SHARED, 4; cvt.u64.u32 %d0, %r2; or.b64 %d0, %d0, 0x401000080000;
        @%p0 tcgen05.cp.cta_group::1.128x256b [%r1], %d0;
        @%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [SHARED+4096];
        wait: mbarrier.try_wait.parity.shared.b64 %p1, [SHARED+4096], 0; @!%p1 bra wait;
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;";
    assert_reason(Ptx { shared_words: 1032, ..Ptx::new(&[&start, copy]) }, 2, "different lanes");
}
