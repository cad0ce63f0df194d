"""What an mbarrier's arrivals and waits order, and the end of its life."""

from litmus.case import INVALID, RACE, UNFENCED, pair

INIT = """
        @t0 mbarrier.init.shared.b64 [bars], 1;
        bar.sync 0;
"""


def message(arrive: str, wait: str = "", after: str = "") -> str:
    """Thread 0 writes 42 and arrives. Thread 32 waits, and reads."""
    return (
        INIT
        + f"""
        @t0 st.shared.u32 [tile], 42;
        {arrive}
        setp.ne.u32 p, tid, 32;
        @p ret;
WAIT:   mbarrier.try_wait.parity{wait}.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        {after}
        ld.shared.u32 v, [tile];
        st.global.u32 [out], v;
"""
    )


pair(
    "relaxed_arrival",
    "9.7.13.15.13",
    UNFENCED,
    block=64,
    out=[42],
    body=message(
        "@t0 mbarrier.arrive.<<relaxed|release>>.cta.shared.b64 _, [bars];",
    ),
)

pair(
    "relaxed_wait",
    "9.7.13.15.16",
    UNFENCED,
    block=64,
    out=[42],
    body=message(
        "@t0 mbarrier.arrive.shared.b64 _, [bars];",
        wait=".<<relaxed|acquire>>.cta",
    ),
)

pair(
    "fence_before_relaxed_arrival",
    "8.8, 9.7.13.4",
    UNFENCED,
    block=64,
    out=[42],
    body=message(
        "<<|fence.release.cta;>>  @t0 mbarrier.arrive.relaxed.cta.shared.b64 _, [bars];",
    ),
)

pair(
    "fence_after_relaxed_wait",
    "8.8, 9.7.13.4",
    UNFENCED,
    block=64,
    out=[42],
    body=message(
        "@t0 mbarrier.arrive.shared.b64 _, [bars];",
        wait=".relaxed.cta",
        after="<<|fence.acquire.cta;>>",
    ),
)

# Warp 1 may still be looking at the barrier.
pair(
    "inval_under_a_wait",
    "9.7.13.15.10",
    INVALID | RACE,
    block=64,
    out=range(1, 65),
    body=INIT
    + """
        @t0 mbarrier.arrive.shared.b64 _, [bars];
WAIT:   mbarrier.try_wait.parity.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        <<bar.warp.sync 0xffffffff|bar.sync 0>>;
        @t0 mbarrier.inval.shared.b64 [bars];
        st.global.u32 [out_t], v;
""",
)

pair(
    "memory_reused_without_inval",
    "9.7.13.15.3",
    INVALID | RACE,
    out=[42],
    body=INIT
    + """
        <<|mbarrier.inval.shared.b64 [bars];>>
        st.shared.u32 [bars+4], 42;
        ld.shared.u32 v, [bars+4];
        st.global.u32 [out], v;
""",
)
