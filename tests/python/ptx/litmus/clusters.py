"""Cluster barriers, remote mbarriers and distributed shared memory."""

from litmus.case import UNFENCED, pair

TWO = {"grid": 2, "cluster": 2}
GONE = {"race", "out-of-bounds", "illegal-instruction", "barrier-misuse"}
MEET = "barrier.cluster.arrive;  barrier.cluster.wait;"
# `a` is the peer's `tile`, and `b` its `bars`.
PEER = """
        xor.b32 i, bid, 1;
        mov.u32 a, tile;  mapa.shared::cluster.u32 a, a, i;
        mov.u32 b, bars;  mapa.shared::cluster.u32 b, b, i;
"""

pair(
    "relaxed_arrive",
    "9.7.13.3",
    UNFENCED,
    **TWO,
    out=[11, 10],
    body=PEER
    + f"""
        add.u32 v, bid, 10;
        st.shared.u32 [tile], v;
        barrier.cluster.arrive.<<relaxed|release>>;
        barrier.cluster.wait;
        ld.shared::cluster.u32 v, [a];
        st.global.u32 [out_b], v;
        {MEET}
""",
)

pair(
    "remote_arrive_at_block_scope",
    "9.7.13.15.13, 8.9.4",
    UNFENCED,
    disputed=True,
    **TWO,
    out=[42],
    body=PEER
    + f"""
        mbarrier.init.shared.b64 [bars], 1;
        {MEET}
        @!b0 bra WAIT;
        st.shared::cluster.u32 [a], 42;
        mbarrier.arrive.release.<<cta|cluster>>.shared::cluster.b64 _, [b];
        bra DONE;
WAIT:   mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        ld.shared.u32 v, [tile];
        st.global.u32 [out], v;
DONE:   {MEET}
""",
)

pair(
    "read_from_exited_block",
    "2.2.2",
    GONE,
    **TWO,
    out=[11, 10],
    body=PEER
    + f"""
        add.u32 v, bid, 10;
        st.shared.u32 [tile], v;
        {MEET}
        ld.shared::cluster.u32 v, [a];
        st.global.u32 [out_b], v;
        <<|{MEET}>>
""",
)

pair(
    "arrival_at_exited_block",
    "2.2.2",
    GONE,
    **TWO,
    out=[0, 1],
    body=PEER
    + f"""
        mbarrier.init.shared.b64 [bars], 1;
        {MEET}
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b];
        st.global.u32 [out_b], bid;
        <<|{MEET}>>
""",
)

pair(
    "multicast_into_exited_block",
    "2.2.2",
    GONE,
    **TWO,
    out=[4, 4],
    body=f"""
        mbarrier.init.shared.b64 [bars], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;
        fence.proxy.async;
        {MEET}
        <<@!b0 ret;|>>
        @b0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
                [tile], [src], 16, [bars], 3;
WAIT:   mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        ld.shared.u32 v, [tile+12];
        st.global.u32 [out_b], v;
        {MEET}
""",
)

pair(
    "mbarrier_init_not_released",
    "9.7.13.3, 9.7.13.4",
    UNFENCED | {"barrier-misuse"},
    **TWO,
    out=[1, 1],
    body=PEER
    + f"""
        mbarrier.init.shared.b64 [bars], 1;
        <<|fence.mbarrier_init.release.cluster;>>
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b];
WAIT:   mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        st.global.u32 [out_b], v;
        {MEET}
""",
)

pair(
    "block_fence_before_relaxed_arrive",
    "9.7.13.3, 8.9.4",
    UNFENCED,
    **TWO,
    out=[11, 10],
    body=PEER
    + f"""
        add.u32 v, bid, 10;
        st.shared.u32 [tile], v;
        fence.acq_rel.<<cta|cluster>>;
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;
        ld.shared::cluster.u32 v, [a];
        st.global.u32 [out_b], v;
        {MEET}
""",
)

# The fence releases only what lies in the block's own shared memory.
pair(
    "restricted_fence_for_global_memory",
    "9.7.13.4",
    UNFENCED,
    **TWO,
    out=[42],
    body="""
        @b0 st.global.u32 [data], 42;
        fence.release<<.sync_restrict::shared::cta|>>.cluster;
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;
        @b0 ret;
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
""",
)

pair(
    "remote_arrival_awaited_at_block_scope",
    "9.7.13.15.16, 8.9.4",
    UNFENCED,
    disputed=True,
    **TWO,
    out=[42],
    body=PEER
    + f"""
        mbarrier.init.shared.b64 [bars], 1;
        {MEET}
        @!b0 bra WAIT;
        st.global.u32 [data], 42;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b];
        bra DONE;
WAIT:   mbarrier.try_wait.parity.acquire.<<cta|cluster>>.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
DONE:   {MEET}
""",
)
