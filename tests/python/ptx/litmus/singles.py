"""Correct kernels that have no faulty twin. The results of some depend on the schedule."""

import numpy as np

from litmus.case import single

single(
    "integer_sum",
    "8.10.3",
    deterministic=True,
    grid=4,
    block=64,
    out=[4 * 2080],
    body="""
        atom.global.add.u32 u, [out], v;
""",
)

# 2^24 + 1 rounds to 2^24, so the sum depends on how many ones come first.
single(
    "float_sum",
    "8.10.3",
    deterministic=False,
    grid=5,
    out=lambda out: out.view(np.float32)[0] - 2**24 in (0, 2, 4),
    body="""
        selp.b32 v, 0x4B800000, 0x3F800000, b0;
        red.global.add.f32 [out], v;
""",
)

single(
    "ticket_as_index",
    "8.10.3",
    deterministic=False,
    grid=2,
    block=64,
    out=lambda out: sorted(out[:128]) == [*range(1, 129)],
    body="""
        atom.global.add.u32 i, [flag], 1;
        mad.wide.u32 x, i, 4, out;
        mad.lo.u32 v, bid, 64, v;
        st.global.u32 [x], v;
""",
)

# The flag and the value share a word, so nothing needs to be released.
single(
    "chained_scan_in_one_word",
    "8.7, 8.10.3",
    deterministic=True,
    grid=4,
    out=[1, 3, 6, 10],
    body="""
        mov.u32 u, 0;
        @b0 bra DONE;
POLL:   ld.relaxed.gpu.global.u32 u, [out_b+-4];
        setp.eq.u32 p, u, 0;
        @p bra POLL;
DONE:   add.u32 v, v, bid;  add.u32 v, v, u;
        st.relaxed.gpu.global.u32 [out_b], v;
""",
)

# At most one block sees the other's flag unset, so at most one writes.
single(
    "dekker",
    "8.10.6",
    deterministic=False,
    grid=2,
    out=lambda out: out[0] <= 2,
    body="""
        st.relaxed.gpu.global.u32 [flag_b], 1;
        fence.sc.gpu;
        xor.b32 i, bid, 1;
        mad.wide.u32 x, i, 4, flag;
        ld.relaxed.gpu.global.u32 u, [x];
        setp.eq.u32 p, u, 0;
        add.u32 v, v, bid;
        @p st.global.u32 [out], v;
""",
)
