"""The lanes of one warp, and named barriers."""

from litmus.case import UNFENCED, pair

MISMATCH = {"barrier-misuse", "deadlock", "illegal-instruction"}
SWAPPED = [(lane ^ 1) + 1 for lane in range(32)]

pair(
    "lanes_exchange_in_shared",
    "9.7.13.2, 8.5",
    UNFENCED,
    block=32,
    out=SWAPPED,
    body="""
        st.shared.u32 [tile_t], v;
        <<|bar.warp.sync 0xffffffff;>>
        xor.b32 a, tile_t, 4;
        ld.shared.u32 v, [a];
        st.global.u32 [out_t], v;
""",
)

pair(
    "lane_overwrites_global_just_read",
    "9.7.13.2, 8.7.1",
    UNFENCED,
    block=32,
    out=SWAPPED,
    body="""
        xor.b32 i, lane, 1;
        mad.wide.u32 x, i, 4, src;
        ld.global.u32 v, [x];
        <<|bar.warp.sync 0xffffffff;>>
        st.global.u32 [src_t], 0;
        st.global.u32 [out_t], v;
""",
)

# The last barrier keeps the other warps from exiting, which would release the first.
pair(
    "named_barrier_counts_differ",
    "9.7.13.1",
    MISMATCH,
    block=96,
    out=range(1, 33),
    body="""
        setp.eq.u32 q, warp, 1;
        @w0 st.shared.u32 [tile_t+128], v;
        @w0 bar.arrive 1, <<96|64>>;
        @!q bra DONE;
        bar.sync 1, 64;
        ld.shared.u32 v, [tile_t];
        st.global.u32 [out_t+-128], v;
DONE:   bar.sync 0;
""",
)

WARP_SYNC = "bar.warp.sync 0xffffffff;"


def row_between_blocks(before_release: str, after_acquire: str) -> str:
    """All lanes of block 0 write and all of block 1 read. Only lane 0 of each touches the flag."""
    return f"""
        @!b0 bra READER;
        st.global.u32 [data_t], v;
        {before_release}
        @t0 st.release.gpu.global.u32 [flag], 1;
        ret;
READER: @!t0 bra READ;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
READ:   {after_acquire}
        ld.global.u32 v, [data_t];
        st.global.u32 [out_t], v;
"""


pair(
    "lane_releases_for_its_warp",
    "8.5, 8.8",
    UNFENCED,
    grid=2,
    block=32,
    out=range(1, 33),
    body=row_between_blocks(f"<<|{WARP_SYNC}>>", WARP_SYNC),
)

pair(
    "lane_acquires_for_its_warp",
    "8.5, 8.8",
    UNFENCED,
    grid=2,
    block=32,
    out=range(1, 33),
    body=row_between_blocks(WARP_SYNC, f"<<|{WARP_SYNC}>>"),
)

pair(
    "lane_arrives_for_its_warp",
    "9.7.13.15.16",
    UNFENCED,
    disputed=True,
    block=64,
    out=range(1, 33),
    body=f"""
        @t0 mbarrier.init.shared.b64 [bars], 1;
        bar.sync 0;
        @!w0 bra WAIT;
        st.shared.u32 [tile_t+128], v;
        <<|{WARP_SYNC}>>
        @t0 mbarrier.arrive.shared.b64 _, [bars];
        ret;
WAIT:   mbarrier.try_wait.parity.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        ld.shared.u32 v, [tile_t];
        st.global.u32 [out_t+-128], v;
""",
)

# Each half of the warp meets on its own, and then reads what the other half wrote.
pair(
    "halves_meet_apart",
    "9.7.13.2",
    UNFENCED,
    block=32,
    out=[(lane ^ 16) + 1 for lane in range(32)],
    body="""
        st.shared.u32 [tile_t], v;
        setp.lt.u32 q, lane, 16;
        selp.b32 u, <<0xffff, 0xffff0000|0xffffffff, 0xffffffff>>, q;
        bar.warp.sync u;
        xor.b32 a, tile_t, 64;
        ld.shared.u32 v, [a];
        st.global.u32 [out_t], v;
""",
)

# Every lane clears the word, and a slow one may do so after lane 0 has set it.
pair(
    "lane_overwrites_what_all_wrote",
    "8.7.1",
    UNFENCED,
    block=32,
    out=[5] * 32,
    body="""
        st.shared.u32 [word], 0;
        <<|bar.warp.sync 0xffffffff;>>
        @t0 st.shared.u32 [word], 5;
        bar.warp.sync 0xffffffff;
        ld.shared.u32 v, [word];
        st.global.u32 [out_t], v;
""",
)
