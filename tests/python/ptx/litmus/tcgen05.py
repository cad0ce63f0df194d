"""Blackwell's tensor memory. Every byte of A and B is 1 and K is 32, so an MMA adds 32."""

from litmus.case import UNFENCED, pair

GROUP = {"target": "b200", "block": 128}
FREED = UNFENCED | {"out-of-bounds", "illegal-instruction"}
MEET = """
        tcgen05.fence::before_thread_sync;
        bar.sync 0;
        tcgen05.fence::after_thread_sync;
"""
# `a` is 32 columns of tensor memory, and `b` the warp's lanes of them.
ALLOCATE = (
    """
        @w0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [word], 32;
        @w0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;
        @t0 mbarrier.init.shared.b64 [bars], 1;
        @t0 mbarrier.init.shared.b64 [bars+8], 1;
"""
    + MEET
    + """
        ld.shared.u32 a, [word];
        mad.lo.u32 b, warp, 0x200000, a;
"""
)
# `x` describes A at `tile`, `y` B at `tile+4096`, and `i` a product of 128 by 16 by 32.
OPERANDS = (
    ALLOCATE
    + """
        mov.u32 w, tile;
        bfe.u32 u, w, 4, 14;  cvt.u64.u32 x, u;  or.b64 x, x, 0x401000080000;  add.u64 y, x, 256;
        mov.u32 i, 0x08040020;
        mad.lo.u32 w, tid, 16, w;
        mov.u32 u, 0x01010101;
        st.shared.v4.u32 [w], {u, u, u, u};
        st.shared.v4.u32 [w+2048], {u, u, u, u};
        st.shared.v4.u32 [w+4096], {u, u, u, u};
"""
)
FENCED = OPERANDS + "fence.proxy.async;" + MEET
MMA = """
        @t0 tcgen05.mma.cta_group::1.kind::i8 [a], x, y, i, 0;
        @t0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
"""
WAIT = "WAIT: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [bars], 0;  @!p bra WAIT;"
AFTER = "tcgen05.fence::after_thread_sync;"
SHOW = """
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {d0}, [b];
        tcgen05.wait::ld.sync.aligned;
        st.global.u32 [out_t], d0;
"""
DEALLOC = "@w0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 a, 32;"
FINISH = SHOW + MEET + DEALLOC
FILL = """
        tcgen05.st.sync.aligned.32x32b.x1.b32 [b], {v};
        tcgen05.wait::st.sync.aligned;
"""

pair(
    "proxy_fence_missing",
    "9.7.16.6.5",
    UNFENCED,
    **GROUP,
    out=[32] * 128,
    body=OPERANDS + "<<|fence.proxy.async;>>" + MEET + MMA + WAIT + AFTER + FINISH,
)

pair(
    "commit_not_awaited",
    "9.7.16.6.4.2",
    UNFENCED,
    **GROUP,
    out=[32] * 128,
    body=FENCED + MMA + f"<<|{WAIT}>>" + MEET + FINISH,
)

pair(
    "after_thread_sync_missing",
    "9.7.16.6.4.2",
    UNFENCED,
    disputed=True,
    **GROUP,
    out=[32] * 128,
    body=FENCED + MMA + WAIT + f"\n<<|{AFTER}>>" + FINISH,
)

# Thread 32 accumulates onto thread 0's MMA, which is still in flight.
pair(
    "before_thread_sync_missing",
    "9.7.16.6.3, 9.7.16.6.4.3",
    UNFENCED,
    disputed=True,
    **GROUP,
    out=[64] * 128,
    body=FENCED
    + f"""
        setp.eq.u32 q, tid, 32;
        @t0 tcgen05.mma.cta_group::1.kind::i8 [a], x, y, i, 0;
        <<|tcgen05.fence::before_thread_sync;>>
        bar.sync 0;
        {AFTER}
        @q tcgen05.mma.cta_group::1.kind::i8 [a], x, y, i, 1;
        @t0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
        @q tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars+8];
        {WAIT}
NEXT:   mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [bars+8], 0;
        @!p bra NEXT;
"""
    + AFTER
    + FINISH,
)

pair(
    "wait_st_missing",
    "9.7.16.6.4.2",
    UNFENCED,
    **GROUP,
    out=range(1, 129),
    body=ALLOCATE
    + """
        tcgen05.st.sync.aligned.32x32b.x1.b32 [b], {v};
        <<|tcgen05.wait::st.sync.aligned;>>
"""
    + FINISH,
)

pair(
    "wait_ld_missing",
    "9.7.16.6.4.5",
    UNFENCED,
    **GROUP,
    out=range(1, 129),
    body=ALLOCATE
    + FILL
    + """
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {d0}, [b];
        <<|tcgen05.wait::ld.sync.aligned;>>
        tcgen05.st.sync.aligned.32x32b.x1.b32 [b], {lane};
        tcgen05.wait::ld.sync.aligned;
        tcgen05.wait::st.sync.aligned;
        st.global.u32 [out_t], d0;
"""
    + MEET
    + DEALLOC,
)

pair(
    "dealloc_under_mma",
    "9.7.16.6.1, 9.7.16.7.1",
    FREED,
    disputed=True,
    **GROUP,
    out=[],
    body=FENCED + MMA + f"<<|{WAIT}>>" + MEET + DEALLOC + WAIT.replace("WAIT", "DRAIN"),
)

pair(
    "leak",
    "9.7.16.7.1",
    {"resource-limit", "illegal-instruction"},
    **GROUP,
    out=range(1, 129),
    body=ALLOCATE + FILL + SHOW + MEET + f"<<|{DEALLOC}>>",
)

# Warps 0 and 2 load the lanes of warps 1 and 3.
pair(
    "lanes_of_another_warp",
    "9.7.16.8.1",
    {"illegal-instruction", "out-of-bounds"},
    **GROUP,
    out=range(1, 129),
    body=ALLOCATE + FILL + MEET + "<<or.b32 b, b, 0x200000;|>>" + FINISH,
)

# A commit tracks only the operations of the thread that executes it.
pair(
    "commit_by_another_lane",
    "9.7.16.6.2.1",
    UNFENCED,
    **GROUP,
    out=[32] * 128,
    body=FENCED
    + """
        setp.eq.u32 q, tid, <<1|0>>;
        @t0 tcgen05.mma.cta_group::1.kind::i8 [a], x, y, i, 0;
        @q tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
"""
    + WAIT
    + AFTER
    + FINISH,
)

pair(
    "operand_written_under_mma",
    "9.7.16.6.1, 9.7.16.6.2.1.1",
    UNFENCED,
    **GROUP,
    out=[32] * 128,
    body=FENCED
    + MMA
    + f"""
        <<|{WAIT.replace("WAIT", "EARLY")}>>
        bar.sync 0;
        st.shared.u32 [w], 0;
"""
    + WAIT
    + AFTER
    + FINISH,
)

pair(
    "mma_over_a_store_in_flight",
    "9.7.16.6.4.4",
    UNFENCED,
    **GROUP,
    out=[32] * 128,
    body=FENCED
    + """
        tcgen05.st.sync.aligned.32x32b.x1.b32 [b], {v};
        tcgen05.wait::<<ld|st>>.sync.aligned;
"""
    + MEET
    + MMA
    + WAIT
    + AFTER
    + FINISH,
)
