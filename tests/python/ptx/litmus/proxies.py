"""The async and tensormap proxies. Those of the tensor cores are with `wgmma` and `tcgen05`."""

from litmus.case import UNFENCED, pair

ROWS = {"block": 64, "out": range(1, 65)}
STORE = """
        @t0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, 0}], [tile];
        @t0 cp.async.bulk.commit_group;
        @t0 cp.async.bulk.wait_group 0;
"""
INIT = """
        @t0 mbarrier.init.shared.b64 [bars], 1;
        @t0 fence.proxy.async;
        bar.sync 0;
"""


def load(source: str) -> str:
    return f"""
        @t0 mbarrier.arrive.expect_tx.shared.b64 _, [bars], 256;
        @t0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [tile], [{source}], 256, [bars];
WAIT:   mbarrier.try_wait.parity.shared.b64 p, [bars], 0;
        @!p bra WAIT;
        ld.shared.u32 v, [tile_t];
        st.global.u32 [out_t], v;
"""


pair(
    "tma_store_unfenced",
    "9.7.9.25.2",
    UNFENCED,
    **ROWS,
    body="""
        st.shared.u32 [tile_t], v;
        <<|fence.proxy.async.shared::cta;>>
        bar.sync 0;
"""
    + STORE,
)

# Thread 0's fence is not between the other threads' writes and the copy.
pair(
    "fence_by_wrong_thread",
    "9.7.9.25.2, 8.9.5",
    UNFENCED,
    **ROWS,
    body="""
        st.shared.u32 [tile_t], v;
        <<@t0 |>>fence.proxy.async;
        bar.sync 0;
"""
    + STORE,
)

# Warp 1 writes both rows, and warp 0 copies them and never fences.
pair(
    "fence_after_the_barrier",
    "9.7.9.25.2, 8.9.5",
    UNFENCED,
    **ROWS,
    body="""
        sub.u32 u, v, 32;  sub.u32 a, tile_t, 128;
        @!w0 st.shared.u32 [a], u;
        @!w0 st.shared.u32 [tile_t], v;
        <<bar.sync 0;  @!w0 fence.proxy.async;|@!w0 fence.proxy.async;  bar.sync 0;>>
"""
    + STORE,
)

pair(
    "shared_fence_for_global_memory",
    "9.7.13.4",
    UNFENCED,
    **ROWS,
    body=INIT
    + """
        st.global.u32 [data_t], v;
        fence.proxy.async.<<shared::cta|global>>;
        bar.sync 0;
"""
    + load("data"),
)

pair(
    "tma_load_over_plain_writes",
    "9.7.9.25.2",
    UNFENCED,
    disputed=True,
    **ROWS,
    body=INIT
    + """
        st.shared.u32 [tile_t], 0;
        <<|fence.proxy.async;>>
        bar.sync 0;
"""
    + load("src"),
)

# A copy of the map in `data` is turned to the third row of `out`.
pair(
    "tensormap_not_acquired",
    "9.7.13.4, 8.6",
    UNFENCED,
    block=64,
    out=[0] * 64 + [*range(1, 65)],
    body="""
        st.shared.u32 [tile_t], v;
        fence.proxy.async;
        mad.wide.u32 x, lane, 4, map;
        @w0 ld.u32 u, [x];
        @w0 st.global.u32 [data_t], u;
        bar.sync 0;
        add.u64 x, out, 256;
        cvta.global.u64 map, data;
        @t0 tensormap.replace.tile.global_address.global.b1024.b64 [data], x;
        @t0 fence.proxy.tensormap::generic.release.gpu;
        <<|@t0 fence.proxy.tensormap::generic.acquire.gpu [map], 128;>>
"""
    + STORE,
)

pair(
    "fence_before_the_write",
    "9.7.9.25.2",
    UNFENCED,
    **ROWS,
    body="""
        fence.proxy.async;
        st.shared.u32 [tile_t], v;
        <<|fence.proxy.async;>>
        bar.sync 0;
"""
    + STORE,
)

pair(
    "global_fence_for_shared_memory",
    "9.7.13.4",
    UNFENCED,
    **ROWS,
    body="""
        st.shared.u32 [tile_t], v;
        fence.proxy.async.<<global|shared::cta>>;
        bar.sync 0;
"""
    + STORE,
)

# Block 1's first fence comes before it has acquired block 0's writes.
pair(
    "fence_between_blocks",
    "9.7.9.25.2, 8.6",
    UNFENCED,
    grid=2,
    **ROWS,
    body=INIT
    + """
        @!b0 bra POLL;
        st.global.u32 [data_t], v;
        bar.sync 0;
        @t0 st.release.gpu.global.u32 [flag], 1;
        ret;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        <<|fence.proxy.async.global;>>
"""
    + load("data"),
)

# `data` gets a copy of the map, and `map` then points to that.
COPY_MAP = """
        st.shared.u32 [tile_t], v;
        fence.proxy.async;
        mad.wide.u32 x, lane, 4, map;
        and.pred q, w0, b0;
        @q ld.u32 u, [x];
        @q st.global.u32 [data_t], u;
        bar.sync 0;
        cvta.global.u64 map, data;
"""
RELEASE_MAP = "@t0 fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE_MAP = "@t0 fence.proxy.tensormap::generic.acquire.gpu [map], 128;"

pair(
    "tensormap_not_released",
    "9.7.13.4",
    UNFENCED,
    **ROWS,
    body=COPY_MAP + f"<<|{RELEASE_MAP}>>" + ACQUIRE_MAP + STORE,
)

pair(
    "another_tensormap_acquired",
    "9.7.13.4",
    UNFENCED,
    **ROWS,
    body=COPY_MAP + RELEASE_MAP + ACQUIRE_MAP.replace("[map]", "[map+<<128|0>>]") + STORE,
)

pair(
    "tensormap_changed_after_its_fences",
    "9.7.13.4, 9.7.9.28",
    UNFENCED,
    block=64,
    out=[0] * 64 + [*range(1, 65)],
    body=COPY_MAP
    + RELEASE_MAP
    + ACQUIRE_MAP
    + f"""
        add.u64 x, out, 256;
        @t0 tensormap.replace.tile.global_address.global.b1024.b64 [data], x;
        <<|{RELEASE_MAP}  {ACQUIRE_MAP}>>
"""
    + STORE,
)

# Block 0 writes the map and acquires it, but block 1 uses it.
pair(
    "tensormap_acquired_in_another_block",
    "9.7.13.4, 8.9.5",
    UNFENCED,
    grid=2,
    **ROWS,
    body=COPY_MAP
    + f"""
        @!b0 bra POLL;
        {RELEASE_MAP}
        {ACQUIRE_MAP}
        @t0 st.release.gpu.global.u32 [flag], 1;
        ret;
POLL:   ld.acquire.gpu.global.u32 v, [flag];
        setp.eq.u32 p, v, 0;
        @p bra POLL;
        <<|{ACQUIRE_MAP}>>
"""
    + STORE,
)
