//! Faults of ordering that only hand-written PTX can have, each beside its corrected twin.

use crate::kernel::Ptx;

const INITIALIZE: &str = "setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.init.shared.b64 [SHARED], 1;";
const CLUSTER_SYNC: &str = "barrier.cluster.arrive; barrier.cluster.wait;";
const RELAXED_SYNC: &str = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;";
const WAIT: &str = "again: mbarrier.try_wait.parity.shared.b64 %p0, [SHARED], 0; @!%p0 bra again;";
const READ: &str =
    "and.b32 %r1, THREAD, 16; add.u32 %r1, %r1, SHARED; ld.shared.u32 %r0, [%r1+64]; STORE_R0";

/// Block 0 expects `bytes`, and each block copies its share of 32 into block 0.
fn counted(blocks: u32, bytes: u32) -> Ptx {
    let only_leader = "setp.ne.u32 %p3, %cluster_ctarank, 0; @%p3 bra peer;";
    let expect = format!(
        "{only_leader} setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [SHARED], {bytes}; peer:"
    );
    let piece = |offset: u32| {
        format!(
            "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r2+{offset}], [INPUT], 16, [%r1];"
        )
    };
    let copy = format!(
        "mov.u32 %r3, 0; mapa.shared::cluster.u32 %r1, SHARED, %r3; mad.lo.u32 %r2, %cluster_ctarank, 16, %r1;
         setp.eq.u32 %p0, THREAD, 0; {} {}",
        piece(64),
        if blocks == 1 { piece(80) } else { String::new() }
    );
    let (wait, read) =
        (format!("{only_leader} {WAIT} peer:"), format!("{only_leader} {READ} peer:"));
    let start = format!("{INITIALIZE} fence.proxy.async; {CLUSTER_SYNC}");
    let kernel = Ptx::new(&[&start, &expect, &copy, &wait, &read, CLUSTER_SYNC]);
    Ptx { input: vec![5; 4], ..kernel }.blocks(blocks, blocks)
}

#[test]
fn expected_bytes_must_be_those_that_the_copies_deliver() {
    for (blocks, seed) in
        [1, 2].into_iter().flat_map(|blocks| (0..8).map(move |seed| (blocks, seed)))
    {
        let with = |bytes| {
            let mut kernel = counted(blocks, bytes);
            kernel.options.seed = seed;
            kernel
        };
        assert_eq!(with(32).run().unwrap()[..32], [5; 32]);
        with(48).assert_finding("deadlock", 4, "16 bytes");
        let (kind, _, message) = with(16).finding();
        assert!(["race", "deadlock", "barrier-misuse"].contains(&kind.as_str()), "{message}");
    }
}

#[test]
fn a_peers_mbarrier_is_used_only_after_it_is_known_to_be_initialized() {
    let arrive = "xor.b32 %r2, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r1, SHARED, %r2;
        setp.eq.u32 %p0, THREAD, 0; @%p0 mbarrier.arrive.shared::cluster.b64 _, [%r1];";
    let fenced = format!("fence.mbarrier_init.release.cluster; {RELAXED_SYNC}");
    for seed in 0..8 {
        let with = |sync| {
            let mut kernel = Ptx::new(&[INITIALIZE, sync, arrive, WAIT, CLUSTER_SYNC]).blocks(2, 2);
            kernel.options.seed = seed;
            kernel
        };
        with("bar.sync 0;").assert_finding("barrier-misuse", 3, "initialised");
        with(RELAXED_SYNC).assert_finding("missing-fence", 3, "may not be visible");
        with(&fenced).run().unwrap();
        with(CLUSTER_SYNC).run().unwrap();
    }
}

#[test]
fn paired_tensor_memory_is_freed_only_after_the_peer_has_allocated() {
    let allocate = "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [SHARED], 32;";
    let free =
        "ld.shared.u32 %r1, [SHARED]; tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r1, 32;";
    for seed in 0..8 {
        let with = |sync| {
            let mut kernel = Ptx::new(&[allocate, sync, free]).blocks(2, 2);
            kernel.options.seed = seed;
            kernel
        };
        with("bar.sync 0;").assert_finding("race", 3, "before the peer");
        with(CLUSTER_SYNC).run().unwrap();
    }
}

#[test]
fn strictly_the_first_wgmma_needs_a_fence() {
    let fill =
        "mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1], 0; fence.proxy.async; bar.sync 0;";
    let multiply = "shr.u32 %r1, SHARED, 4; cvt.u64.u32 %d0, %r1; setp.ne.u32 %p0, THREAD, THREAD;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r2, %r3, %r4}, %d0, %d0, %p0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; STORE_R0";
    let with = |fence| Ptx { target: "h100", ..Ptx::new(&[fill, fence, multiply]).threads(128) };
    assert_eq!(with("").run().unwrap(), [0; 128]);
    with("").strict().assert_finding("missing-fence", 3, "wgmma.fence");
    assert_eq!(with("wgmma.fence.sync.aligned;").strict().run().unwrap(), [0; 128]);
}
