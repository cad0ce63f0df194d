"""Groups of asynchronous copies, and the counts, phases and lifetime of an mbarrier."""

from litmus.case import INVALID, RACE, UNFENCED, pair

ROW = {"block": 32, "out": range(1, 33)}
SHOW = """
        ld.shared.u32 v, [tile_t];
        st.global.u32 [out_t], v;
"""
WAIT = """
WAIT:   mbarrier.try_wait.parity.shared.b64 p, [bars], 0;
        @!p bra WAIT;
"""


def two_loads(expected: str) -> str:
    return (
        f"""
        @t0 mbarrier.init.shared.b64 [bars], 1;
        @t0 fence.proxy.async;
        bar.sync 0;
        @t0 mbarrier.arrive.expect_tx.shared.b64 _, [bars], {expected};
        @t0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [tile], [src], 64, [bars];
        @t0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [tile+64], [src+64], 64, [bars];
"""
        + WAIT
        + SHOW
    )


pair(
    "cp_async_group_count",
    "9.7.9.25.3.3",
    RACE,
    **ROW,
    body="""
        cp.async.ca.shared.global [tile_t], [src_t], 4;
        cp.async.commit_group;
        cp.async.ca.shared.global [tile_t+128], [src_t+128], 4;
        cp.async.commit_group;
        cp.async.wait_group <<2|1>>;
"""
    + SHOW
    + "cp.async.wait_all;",
)

# One half of the warp copies, and the other half waits.
pair(
    "cp_async_wait_by_other_lanes",
    "9.7.9.25.1.1",
    RACE,
    block=32,
    out=range(1, 17),
    body="""
        setp.lt.u32 q, lane, 16;
        @q cp.async.ca.shared.global [tile_t], [src_t], 4;
        cp.async.commit_group;
        @<<!q|q>> cp.async.wait_group 0;
        bar.sync 0;
        @q ld.shared.u32 v, [tile_t];
        @q st.global.u32 [out_t], v;
        cp.async.wait_all;
""",
)

pair(
    "bulk_wait_read_then_destination",
    "cp.async.bulk.wait_group",
    UNFENCED,
    **ROW,
    body="""
        st.shared.u32 [tile_t], v;
        fence.proxy.async;
        bar.sync 0;
        @t0 cp.async.bulk.global.shared::cta.bulk_group [data], [tile], 128;
        @t0 cp.async.bulk.commit_group;
        @t0 cp.async.bulk.wait_group<<.read|>> 0;
        bar.sync 0;
        ld.global.u32 v, [data_t];
        st.global.u32 [out_t], v;
""",
)

pair(
    "expect_tx_too_small",
    "9.7.13.15.5",
    {"race", "barrier-misuse", "deadlock"},
    **ROW,
    body=two_loads("<<64|128>>"),
)

pair(
    "expect_tx_too_large",
    "9.7.13.15.6",
    {"deadlock", "barrier-misuse"},
    **ROW,
    body=two_loads("<<144|128>>"),
)

# Warp 0 completes two phases. Only the twin first hears that warp 1 has seen the first.
pair(
    "phase_overtaken",
    "9.7.13.15.4",
    {"barrier-misuse", "deadlock"},
    block=64,
    out=[0] * 32 + [*range(33, 65)],
    body="""
        @t0 mbarrier.init.shared.b64 [bars], 32;
        bar.sync 0;
        @!w0 bra WAIT;
        mbarrier.arrive.shared.b64 _, [bars];
        <<bar.arrive|bar.sync>> 1, 64;
        mbarrier.arrive.shared.b64 _, [bars];
        ret;
"""
    + WAIT
    + """
        bar.sync 1, 64;
NEXT:   mbarrier.try_wait.parity.shared.b64 p, [bars], 1;
        @!p bra NEXT;
        st.global.u32 [out_t], v;
""",
)

pair(
    "mbarrier_not_initialised",
    "9.7.13.15.3",
    INVALID,
    **ROW,
    body="""
        @t0 mbarrier.init.shared.b64 [bars<<+8|>>], 32;
        bar.sync 0;
        st.shared.u32 [tile_t], v;
        mbarrier.arrive.shared.b64 _, [bars];
"""
    + WAIT
    + SHOW,
)

pair(
    "mbarrier_invalidated",
    "9.7.13.15.10",
    INVALID,
    **ROW,
    body="""
        @t0 mbarrier.init.shared.b64 [bars], 32;
        @t0 mbarrier.inval.shared.b64 [bars];
        <<|@t0 mbarrier.init.shared.b64 [bars], 32;>>
        bar.sync 0;
        st.shared.u32 [tile_t], v;
        mbarrier.arrive.shared.b64 _, [bars];
"""
    + WAIT
    + SHOW,
)

# Each lane waits for its own copy, and reads its neighbour's.
pair(
    "cp_async_of_another_lane",
    "9.7.9.25.1.1",
    UNFENCED,
    block=32,
    out=[(lane ^ 1) + 1 for lane in range(32)],
    body="""
        cp.async.ca.shared.global [tile_t], [src_t], 4;
        cp.async.wait_all;
        <<|bar.warp.sync 0xffffffff;>>
        xor.b32 tile_t, tile_t, 4;
"""
    + SHOW,
)

pair(
    "cp_async_committed_by_one_lane",
    "9.7.9.25.3.2",
    RACE,
    **ROW,
    body="""
        cp.async.ca.shared.global [tile_t], [src_t], 4;
        <<@t0 |>>cp.async.commit_group;
        cp.async.wait_group 0;
        bar.sync 0;
"""
    + SHOW
    + "cp.async.wait_all;",
)

pair(
    "bulk_group_of_another_lane",
    "9.7.9.25.1.1",
    RACE,
    **ROW,
    body="""
        st.shared.u32 [tile_t], v;
        fence.proxy.async;
        bar.sync 0;
        @t0 cp.async.bulk.global.shared::cta.bulk_group [out], [tile], 128;
        cp.async.bulk.commit_group;
        @<<!t0|t0>> cp.async.bulk.wait_group.read 0;
        bar.sync 0;
        st.shared.u32 [tile_t], 0;
        cp.async.bulk.wait_group 0;
""",
)

pair(
    "bulk_copy_awaited_as_cp_async",
    "9.7.9.25.1.1, 9.7.9.25.3.3",
    RACE,
    **ROW,
    body="""
        st.shared.u32 [tile_t], v;
        fence.proxy.async;
        bar.sync 0;
        @t0 cp.async.bulk.global.shared::cta.bulk_group [out], [tile], 128;
        cp.async.bulk.commit_group;
        <<cp.async.wait_all|cp.async.bulk.wait_group.read 0>>;
        bar.sync 0;
        st.shared.u32 [tile_t], 0;
        cp.async.bulk.wait_group 0;
""",
)
