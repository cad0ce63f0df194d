"""Hopper's `wgmma`. Every byte of A and B is 1 and K is 32, so every element of D is 32."""

from litmus.case import UNFENCED, pair

IN_FLIGHT = UNFENCED | {"illegal-instruction"}
GROUP = {"block": 128, "out": [32] * 128}
# `x` describes A at `tile`, and `y` B at `tile+2048`. A thread has 16 bytes of each, from `a`.
OPERANDS = """
        mov.u32 a, tile;
        bfe.u32 b, a, 4, 14;  cvt.u64.u32 x, b;  or.b64 x, x, 0x1000080000;  add.u64 y, x, 128;
        mad.lo.u32 a, tid, 16, a;
        mov.u32 u, 0x01010101;
        mov.u32 d0, 0;  mov.u32 d1, 0;  mov.u32 d2, 0;  mov.u32 d3, 0;
        st.shared.v4.u32 [a], {u, u, u, u};
        st.shared.v4.u32 [a+2048], {u, u, u, u};
"""
FENCED = OPERANDS + "fence.proxy.async;  bar.sync 0;"
MMA = """
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {d0, d1, d2, d3}, x, y, 1;
        wgmma.commit_group.sync.aligned;
"""
FINISH = """
        wgmma.wait_group.sync.aligned 0;
        st.global.u32 [out_t], d0;
"""

pair(
    "proxy_fence_missing",
    "9.7.15.4",
    UNFENCED,
    **GROUP,
    body=OPERANDS
    + """
        <<|fence.proxy.async;>>
        bar.sync 0;
"""
    + MMA
    + FINISH,
)

# An A of twos comes from global memory by `cp.async`, which is not in the async proxy.
pair(
    "proxy_fence_missing_after_cp_async",
    "9.7.15.7.1, 8.6",
    UNFENCED,
    disputed=True,
    block=128,
    out=[64] * 128,
    body=FENCED
    + """
        mov.u32 u, 0x02020202;
        mad.wide.u32 data_t, tid, 16, data;
        st.global.v4.u32 [data_t], {u, u, u, u};
        cp.async.cg.shared.global [a], [data_t], 16;
        cp.async.wait_all;
        <<|fence.proxy.async;>>
        bar.sync 0;
"""
    + MMA
    + FINISH,
)

pair(
    "wait_missing",
    "9.7.15.7.3",
    IN_FLIGHT,
    **GROUP,
    body=FENCED
    + MMA
    + """
        <<|wgmma.wait_group.sync.aligned 0;>>
        st.global.u32 [out_t], d0;
""",
)

pair(
    "accumulator_written_in_flight",
    "9.7.15.7.3",
    IN_FLIGHT,
    disputed=True,
    **GROUP,
    body=FENCED
    + MMA
    + """
        mov.u32 <<d1|w>>, 7;
"""
    + FINISH
    + "st.global.u32 [data_t], d1;",
)

pair(
    "operand_written_in_flight",
    "9.7.15.4, 8.9.1.1",
    UNFENCED,
    **GROUP,
    body=FENCED
    + MMA
    + """
        <<|wgmma.wait_group.sync.aligned 0;>>
        bar.sync 0;
        st.shared.u32 [a+2048], 0;
"""
    + FINISH,
)

# With K = 64, every row picks the first two of each four bytes of B. Column 0 ends at `tile+2447`.
SPARSE = MMA.replace("mma_async", "mma_async.sp").replace("k32", "k64")
SPARSE = "mov.u32 w, 0x44444444;" + SPARSE.replace("x, y,", "x, y, w, 0,")

pair(
    "sparse_second_half_of_b_written_in_flight",
    "9.7.15.6.3, 8.9.1.1",
    UNFENCED,
    **GROUP,
    body=FENCED
    + SPARSE
    + """
        <<|wgmma.wait_group.sync.aligned 0;>>
        bar.sync 0;
        @t0 st.shared.u32 [tile+2432], 0;
"""
    + FINISH,
)

pair(
    "sparse_wait_missing",
    "9.7.15.6.3",
    IN_FLIGHT,
    **GROUP,
    body=FENCED
    + SPARSE
    + """
        <<|wgmma.wait_group.sync.aligned 0;>>
        st.global.u32 [out_t], d0;
""",
)

pair(
    "sparse_second_half_of_b_unwritten",
    "9.7.15.6.3",
    {"uninitialized"},
    **GROUP,
    body=FENCED + "add.u64 y, y, <<112|96>>;" + SPARSE + FINISH,
)
