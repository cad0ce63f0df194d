"""Message passing between blocks and warps."""

from litmus.case import RACE, UNFENCED, pair

# In bytes, from so many words.
DISTANCES = [4 * n for n in (1, 2, 16, 32, 60, 61, 62, 64, 122, 183, 256, 1024, 3904, 4096)]


def message(send: str, poll: str, after: str = "", reader: int = 1) -> str:
    """Block 0 writes 42 and sends. The reader polls until `v` is not 0, and reads."""
    return f"""
        @b0 st.global.u32 [data], 42;
        @b0 {send};
        setp.ne.u32 p, bid, {reader};
        @p ret;
POLL:   {poll};
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        {after}
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
"""


pair(
    "relaxed_store",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.<<relaxed|release>>.gpu.global.u32 [flag], 1",
        "ld.acquire.gpu.global.u32 v, [flag]",
    ),
)

pair(
    "volatile_flag",
    "8.4.2, 8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "membar.gl;  @b0 st.volatile.global.u32 [flag], 1",
        "ld.volatile.global.u32 v, [flag]",
        after="<<|membar.gl;>>",
    ),
)

pair(
    "block_fence_between_blocks",
    "8.7, 8.9.4",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "fence.sc.<<cta|gpu>>;  @b0 st.relaxed.gpu.global.u32 [flag], 1",
        "ld.relaxed.gpu.global.u32 v, [flag]",
        after="fence.sc.gpu;",
    ),
)

pair(
    "cluster_scope_between_clusters",
    "8.5, 8.7",
    UNFENCED,
    grid=4,
    cluster=2,
    out=[42],
    body=message(
        "st.release.<<cluster|gpu>>.global.u32 [flag], 1",
        "ld.acquire.gpu.global.u32 v, [flag]",
        reader=2,
    ),
)

pair(
    "relaxed_load_between_warps",
    "8.8",
    UNFENCED,
    block=64,
    out=[42],
    body="""
        @t0 st.shared.u32 [word], 0;
        bar.sync 0;
        @t0 st.shared.u32 [tile], 42;
        @t0 st.release.cta.shared.u32 [word], 1;
        setp.ne.u32 p, tid, 32;
        @p ret;
POLL:   ld.<<relaxed|acquire>>.cta.shared.u32 v, [word];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        ld.shared.u32 v, [tile];
        st.global.u32 [out], v;
""",
)

# Block 1 turns the flag from 1 to 2. The second flag keeps block 2 from ever reading the 1.
pair(
    "store_ends_release_sequence",
    "8.9.2",
    UNFENCED,
    grid=3,
    out=[42],
    body="""
        @b0 st.global.u32 [data], 42;
        @b0 st.release.gpu.global.u32 [flag], 1;
        @b0 ret;
        setp.eq.u32 p, bid, 2;
        @p bra READER;
RELAY:  ld.relaxed.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra RELAY;
        <<st.relaxed.gpu.global.b32|atom.relaxed.gpu.global.exch.b32 v,>> [flag], 2;
        st.relaxed.gpu.global.u32 [flag+4], 1;
        ret;
READER: ld.relaxed.gpu.global.u32 v, [flag+4];
        setp.eq.u32 p, v, 0;
        @p bra READER;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.ne.u32 p, v, 2;
        @p bra POLL;
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
""",
)

# The second flag only makes the reduction come late. Nothing is released through it.
pair(
    "red_is_no_acquire",
    "8.11.1",
    UNFENCED,
    grid=2,
    out=[42],
    body="""
        @b0 st.global.u32 [data], 42;
        @b0 st.release.gpu.global.u32 [flag], 1;
        @b0 st.relaxed.gpu.global.u32 [flag+4], 1;
        @b0 ret;
LATER:  ld.relaxed.gpu.global.u32 v, [flag+4];
        setp.eq.u32 p, v, 0;
        @p bra LATER;
POLL:   <<red.relaxed.gpu.global.or.b32|atom.relaxed.gpu.global.or.b32 v,>> [flag], 0;
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        fence.acq_rel.gpu;
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
""",
)

# Only a fence after the barrier releases what the other threads wrote.
pair(
    "cumulativity",
    "8.8, 8.9.5",
    UNFENCED,
    grid=2,
    block=64,
    out=range(1, 65),
    body="""
        @!b0 bra READER;
        st.global.u32 [data_t], v;
        @t0 fence.acq_rel.gpu;
        bar.sync 0;
        <<|@t0 fence.acq_rel.gpu;>>
        @t0 st.relaxed.gpu.global.u32 [flag], 1;
        ret;
READER: @!t0 bra MEET;
POLL:   ld.relaxed.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        fence.acq_rel.gpu;
MEET:   bar.sync 0;
        ld.global.u32 v, [data_t];
        st.global.u32 [out_t], v;
""",
)

pair(
    "spin_lock",
    "8.8",
    UNFENCED,
    grid=4,
    out=[4],
    body="""
LOCK:   atom.acquire.gpu.global.cas.b32 v, [flag], 0, 1;
        setp.ne.u32 p, v, 0;
        @p bra LOCK;
        ld.global.u32 v, [out];
        add.u32 v, v, 1;
        st.global.u32 [out], v;
        atom<<|.release.gpu>>.global.exch.b32 v, [flag], 0;
""",
)

pair(
    "last_block_done",
    "9.7.13.4, 8.9.4",
    UNFENCED,
    grid=4,
    out=[46],
    body="""
        add.u32 v, bid, 10;
        st.global.u32 [data_b], v;
        membar.<<cta|gl>>;
        atom.global.inc.u32 v, [flag], 3;
        setp.ne.u32 p, v, 3;
        @p ret;
        membar.gl;
        ld.global.v4.u32 {d0, d1, d2, d3}, [data];
        add.u32 v, d0, d1;  add.u32 v, v, d2;  add.u32 v, v, d3;
        st.global.u32 [out], v;
""",
)

# A block's flag is 1 once its own sum is in `data`, and 2 once its prefix is in `out`.
pair(
    "look_back",
    "8.8",
    UNFENCED,
    grid=4,
    out=[1, 3, 6, 10],
    body="""
        add.u32 v, bid, 1;
        st.global.u32 [data_b], v;
        st.release.gpu.global.u32 [flag_b], 1;
        @b0 bra DONE;
        mov.u32 i, bid;
BACK:   sub.u32 i, i, 1;
        mad.wide.u32 x, i, 4, flag;
POLL:   ld.<<relaxed|acquire>>.gpu.global.u32 u, [x];
        setp.eq.u32 p, u, 0;
        @p bra POLL;
        setp.eq.u32 q, u, 1;
        selp.b64 x, data, out, q;
        mad.wide.u32 x, i, 4, x;
        ld.global.u32 w, [x];
        add.u32 v, v, w;
        setp.ne.and.u32 q, i, 0, q;
        @q bra BACK;
DONE:   st.global.u32 [out_b], v;
        st.release.gpu.global.u32 [flag_b], 2;
""",
)

pair(
    "plain_store_beside_atomic",
    "8.7.1",
    RACE,
    grid=2,
    out=[7],
    body="""
        @b0 st<<|.relaxed.gpu>>.global.u32 [out], 7;
        @!b0 red.relaxed.gpu.global.max.u32 [out], 5;
""",
)

pair(
    "block_atomics_between_blocks",
    "8.10.3",
    UNFENCED,
    grid=4,
    block=32,
    out=[128],
    body="""
        red.relaxed.<<cta|gpu>>.global.add.u32 [out], 1;
""",
)

pair(
    "unrelated_flag_of_the_writer",
    "8.8, 8.9.4",
    UNFENCED,
    grid=2,
    each=DISTANCES,
    out=[42],
    body=message(
        "st.release.gpu.global.u32 [flag], 1;  @b0 st.relaxed.gpu.global.u32 [flag+$N], 1",
        "ld.acquire.gpu.global.u32 v, [flag+<<$N|0>>]",
    ),
)

# Every atomic is a release or an acquire, but the second flag is set by a warp that knows nothing.
pair(
    "unrelated_flag_of_a_bystander",
    "8.9.4",
    UNFENCED,
    block=96,
    each=DISTANCES,
    out=[42],
    body="""
        @t0 st.global.u32 [data], 42;
        @t0 red.release.gpu.global.add.u32 [flag], 1;
        setp.ne.or.u32 p, lane, 0, w0;
        @p ret;
        setp.eq.u32 p, warp, 2;
        @p bra POLL;
DAWDLE: atom.acq_rel.gpu.global.add.u32 v, [flag+32764], 1;
        setp.lt.u32 p, v, 50;
        @p bra DAWDLE;
        red.release.gpu.global.add.u32 [flag+$N], 1;
        ret;
POLL:   atom.acquire.gpu.global.or.b32 v, [flag+<<$N|0>>], 0;
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        ld.global.u32 v, [data];
        st.global.u32 [out], v;
""",
)

pair(
    "cluster_acquire_between_clusters",
    "8.5, 8.9.4",
    UNFENCED,
    grid=4,
    cluster=2,
    out=[42],
    body=message(
        "st.release.sys.global.u32 [flag], 1",
        "ld.acquire.<<cluster|gpu>>.global.u32 v, [flag]",
        reader=3,
    ),
)

pair(
    "block_scope_within_a_cluster",
    "8.5, 8.7",
    UNFENCED,
    grid=2,
    cluster=2,
    out=[42],
    body=message(
        "st.release.<<cta|cluster>>.global.u32 [flag], 1",
        "ld.acquire.cluster.global.u32 v, [flag]",
    ),
)

# The flag's accesses are morally strong, and only the fences are not.
pair(
    "cluster_fence_between_clusters",
    "8.9.4",
    UNFENCED,
    grid=4,
    cluster=2,
    out=[42],
    body=message(
        "fence.acq_rel.gpu;  @b0 st.relaxed.gpu.global.u32 [flag], 1",
        "ld.relaxed.gpu.global.u32 v, [flag]",
        after="fence.acq_rel.<<cluster|gpu>>;",
        reader=2,
    ),
)

pair(
    "acquire_fence_releases_nothing",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "fence.<<acquire|release>>.gpu;  @b0 st.relaxed.gpu.global.u32 [flag], 1",
        "ld.acquire.gpu.global.u32 v, [flag]",
    ),
)

pair(
    "release_fence_acquires_nothing",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.release.gpu.global.u32 [flag], 1",
        "ld.relaxed.gpu.global.u32 v, [flag]",
        after="fence.<<release|acquire>>.gpu;",
    ),
)

# The fence in the loop follows every load but the one that sees the flag.
pair(
    "fence_before_the_load",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.release.gpu.global.u32 [flag], 1",
        "fence.acquire.gpu;  ld.relaxed.gpu.global.u32 v, [flag]",
        after="<<|fence.acquire.gpu;>>",
    ),
)

pair(
    "write_after_the_fence",
    "8.8",
    UNFENCED,
    grid=2,
    out=[43],
    body=message(
        """fence.release.gpu;
        @b0 st.global.u32 [data], 43;
        <<|@b0 fence.release.gpu;>>
        @b0 st.relaxed.gpu.global.u32 [flag], 1""",
        "ld.acquire.gpu.global.u32 v, [flag]",
    ),
)

pair(
    "release_then_relaxed_store",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.release.gpu.global.u32 [flag+<<4|0>>], 0;  @b0 st.relaxed.gpu.global.u32 [flag], 1",
        "ld.acquire.gpu.global.u32 v, [flag]",
    ),
)

pair(
    "relaxed_then_acquire_load",
    "8.8",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.release.gpu.global.u32 [flag], 1",
        "ld.relaxed.gpu.global.u32 v, [flag]",
        after="ld.acquire.gpu.global.u32 u, [flag+<<4|0>>];",
    ),
)

# Operations are morally strong only if they overlap completely.
pair(
    "flag_of_two_sizes",
    "8.7, 8.7.2",
    UNFENCED,
    grid=2,
    out=[42],
    body=message(
        "st.release.gpu.global.<<u64|u32>> [flag], 1",
        "ld.acquire.gpu.global.u32 v, [flag]",
    ),
)

pair(
    "neighbouring_bytes",
    "8.2.1, 8.7.2",
    RACE,
    grid=2,
    out=[0x0201],
    body="""
        @b0 st.global.u8 [out+1], 2;
        @!b0 st.global.<<u16|u8>> [out], 1;
""",
)

# Block 1's atomic carries the releases of blocks 0 and 2 on, but not its own write.
pair(
    "one_relaxed_count",
    "8.8, 8.9.2",
    UNFENCED,
    grid=4,
    out=[33],
    body="""
        setp.eq.u32 p, bid, 3;
        @p bra POLL;
        add.u32 v, bid, 10;
        st.global.u32 [data_b], v;
        setp.eq.u32 q, bid, 1;
        @!q red.release.gpu.global.add.u32 [flag], 1;
        @q red.<<relaxed|release>>.gpu.global.add.u32 [flag], 1;
        ret;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.ne.u32 p, v, 3;
        @p bra POLL;
        ld.global.v4.u32 {d0, d1, d2, d3}, [data];
        add.u32 v, d0, d1;  add.u32 v, v, d2;
        st.global.u32 [out], v;
""",
)

# The message goes through block 1, first within a cluster and then out of it.
pair(
    "relay_between_scopes",
    "8.9.5",
    UNFENCED,
    grid=4,
    cluster=2,
    out=[42],
    body=message(
        """st.release.cluster.global.u32 [flag+4], 1;
        setp.eq.u32 q, bid, 1;
        @!q bra SENT;
RELAY:  ld.<<relaxed|acquire>>.cluster.global.u32 v, [flag+4];
        setp.eq.u32 p, v, 0;
        @p bra RELAY;
SENT:   @q st.release.gpu.global.u32 [flag], 1""",
        "ld.acquire.gpu.global.u32 v, [flag]",
        reader=2,
    ),
)

pair(
    "overwrite_after_a_read",
    "8.8, 8.10.6",
    UNFENCED,
    grid=2,
    out=[1],
    body="""
        @!b0 bra POLL;
        ld.global.u32 v, [src];
        st.<<relaxed|release>>.gpu.global.u32 [flag], 1;
        st.global.u32 [out], v;
        ret;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        st.global.u32 [src], 7;
""",
)
