//! The schedules of the exploring seeds differ where it matters, and invent no fault.

use std::collections::BTreeSet;

use tilesim_emulator::EXPLORING_SEEDS;

use crate::kernel::Ptx;

/// Adds 1 / (`%r1` + 1), whose sum rounds differently in another order, from one lane of each warp.
const TERM: &str = "add.u32 %r1, %r1, 1; cvt.rn.f32.u32 %r1, %r1; rcp.rn.f32 %r1, %r1;
    and.b32 %r2, THREAD, 31; setp.eq.u32 %p0, %r2, 0;";

/// The first word of the output, under seed 0 and the first exploring seeds.
fn results(mut kernel: Ptx, seeds: usize) -> BTreeSet<u32> {
    let result = |seed| {
        kernel.options.seed = seed;
        let output = kernel.run().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(kernel.run().unwrap(), output, "seed {seed} does not replay");
        output[0]
    };
    [0].into_iter().chain(EXPLORING_SEEDS.take(seeds)).map(result).collect()
}

/// Each block but the first of a chain waits for its neighbour's word, and stores one more in its own.
fn chain(blocks: u32, is_backwards: bool, retry: &str) -> Ptx {
    let (first, step) = if is_backwards { (blocks - 1, 4) } else { (0, -4) };
    let line = format!(
        "setp.ne.u32 %p0, THREAD, 0; @%p0 bra end; mov.u32 %r1, %ctaid.x; mov.u32 %r0, 0; mov.u32 %r2, 0;
        mad.wide.u32 %d0, %r1, 4, OUTPUT; setp.eq.u32 %p0, %r1, {first}; @%p0 bra go;
        again: {retry} ld.acquire.gpu.global.u32 %r0, [%d0+{step}]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;
        go: add.u32 %r0, %r0, 1; st.release.gpu.global.u32 [%d0], %r0; end:"
    );
    Ptx::new(&[&line]).blocks(blocks, 1)
}

#[test]
fn a_float_sum_over_blocks_changes() {
    let line = format!("mov.u32 %r1, %ctaid.x; {TERM} @%p0 red.global.add.f32 [OUTPUT], %r1;");
    assert!(results(Ptx::new(&[&line]).blocks(64, 1), 2).len() > 1);
}

#[test]
fn a_float_sum_over_warps_changes() {
    let line = format!("shr.u32 %r1, THREAD, 5; {TERM} @%p0 red.global.add.f32 [OUTPUT], %r1;");
    assert!(results(Ptx::new(&[&line]).threads(512), 3).len() > 1);
}

#[test]
fn another_warp_comes_between_a_load_and_a_store() {
    let line = "and.b32 %r2, THREAD, 31; setp.eq.u32 %p0, %r2, 0;
        @%p0 atom.relaxed.gpu.global.add.u32 %r0, [OUTPUT], 0; add.u32 %r0, %r0, 1;
        @%p0 atom.relaxed.gpu.global.exch.b32 %r0, [OUTPUT], %r0;";
    assert_eq!(results(Ptx::new(&[line]).threads(64), 4), BTreeSet::from([1, 2]));
}

#[test]
fn a_copy_lands_early_and_late() {
    let line = "setp.ne.u32 %p0, THREAD, 0; @%p0 bra end;
        mbarrier.init.shared.b64 [SHARED], 1; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 _, [SHARED], 16;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [SHARED+16], [INPUT], 16, [SHARED];
        mbarrier.test_wait.parity.shared.b64 %p1, [SHARED], 0; selp.u32 %r0, 1, 0, %p1;
        again: mbarrier.try_wait.parity.shared.b64 %p1, [SHARED], 0; @!%p1 bra again;
        ld.shared.u32 %r1, [SHARED+16]; add.u32 %r0, %r0, %r1; st.global.u32 [OUTPUT], %r0; end:";
    let kernel = Ptx { input: vec![10; 4], ..Ptx::new(&[line]) };
    assert_eq!(results(kernel, 2), BTreeSet::from([10, 11]));
}

#[test]
fn blocks_that_wait_for_each_other_get_the_places_that_they_need() {
    let counting = "add.u32 %r2, %r2, 1; st.global.u32 [%d0+256], %r2;";
    for retry in ["", counting] {
        assert_eq!(results(chain(4, false, retry), 4), BTreeSet::from([1]));
        assert_eq!(results(chain(4, true, retry), 4), BTreeSet::from([4]));
    }
}

#[test]
fn a_chain_that_is_longer_than_the_chip_still_ends() {
    // One block fills a multiprocessor's shared memory.
    let kernel = Ptx { shared_words: 16 << 10, ..chain(400, false, "") };
    assert_eq!(results(kernel, 2), BTreeSet::from([1]));
}

#[test]
fn a_given_number_of_resident_clusters_is_kept() {
    let mut kernel = chain(4, false, "");
    kernel.options.resident_clusters = 2.try_into().ok();
    assert!(kernel.run().is_ok());
    kernel.options.seed = EXPLORING_SEEDS.start;
    kernel.assert_finding("deadlock", 1, "");
}

#[test]
fn a_deadlock_is_found_under_every_seed() {
    let line = "again: ld.acquire.gpu.global.u32 %r0, [OUTPUT]; bar.sync 0; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;";
    let mut kernel = Ptx::new(&[line]).threads(64).blocks(5, 1);
    for seed in EXPLORING_SEEDS.take(16) {
        kernel.options.seed = seed;
        assert_eq!(kernel.finding().0, "deadlock", "seed {seed}");
    }
}
