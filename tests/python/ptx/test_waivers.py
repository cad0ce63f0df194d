"""Both sides of each waiver in docs/reference/waivers.md, which is made from the checker's."""

import pathlib
import re

import numpy as np
import pytest
from litmus.case import WORDS, Case

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")

MANUAL = (pathlib.Path(__file__).parents[3] / "docs/reference/waivers.md").read_text()
PRODUCERS = {"Pallas": "mosaic", "Triton": "triton", "Gluon": "gluon", "CUDA": "cuda"}
ROWS = {
    name: {producer for title, producer in PRODUCERS.items() if f"**{title}**" in evidence}
    for name, evidence in re.findall(r"^\| `([a-z0-9-]+)` \|.*\|(.*\*\*.*)\|$", MANUAL, re.M)
}

OPERANDS = """
    mov.u32 a, tile;
    bfe.u32 b, a, 4, 14;  cvt.u64.u32 x, b;  or.b64 x, x, 0x1000080000;  add.u64 y, x, 128;
    mad.lo.u32 a, tid, 16, a;
    mov.u32 d0, 0;  mov.u32 d1, 0;  mov.u32 d2, 0;  mov.u32 d3, 0;
    st.shared.v4.u32 [a], {v, v, v, v};  st.shared.v4.u32 [a+2048], {v, v, v, v};
    fence.proxy.async;  bar.sync 0;
"""
UNFENCED_MMA = """
    wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {d0, d1, d2, d3}, x, y, 1;
    wgmma.commit_group.sync.aligned;
"""
WGMMA = OPERANDS + "wgmma.fence.sync.aligned;" + UNFENCED_MMA
AWAIT = "wgmma.wait_group.sync.aligned 0;"
SHOW = "@t0 st.global.v2.u32 [data], {d0, d1};"
OVER_A = "bar.sync 0;  st.shared.u32 [a], 0;"
LATER_MMA = """
    wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {d0, d1, d2, d3}, y, y, 1;
    wgmma.commit_group.sync.aligned;
"""

INIT = "@t0 mbarrier.init.shared.b64 [bars], 1;  fence.proxy.async;  bar.sync 0;"
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [bars], 0;  @!p bra WAIT;"
FILL = "st.shared.u32 [tile_t], v;  fence.proxy.async.shared::cta;  bar.sync 0;"
READ = "ld.shared.u32 u, [tile_t];  st.global.u32 [out_t], u;"
START_STORE = """
    @t0 cp.async.bulk.global.shared::cta.bulk_group [data], [tile], 128;
    cp.async.bulk.commit_group;
"""
STORE = START_STORE + "cp.async.bulk.wait_group 0;"
LOAD = f"""
    @t0 mbarrier.arrive.expect_tx.shared.b64 _, [bars], 128;
    @t0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [data], 128, [bars];
    {WAIT}
"""

MEET = "barrier.cluster.arrive;  barrier.cluster.wait;"
PEERS_MBARRIER = f"{INIT} {MEET}  mov.u32 b, bars;  mapa.shared::cluster.u32 b, b, 1;"

HAND_OVER = "tcgen05.fence::before_thread_sync;  bar.sync 0;  tcgen05.fence::after_thread_sync;"
ALLOCATE = f"""
    @w0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [word], 32;
    {INIT}  ld.shared.u32 i, [word];
"""
FREE = HAND_OVER + "@w0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 i, 32;"
TMEM_STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [i], {v};  tcgen05.wait::st.sync.aligned;"
TMEM_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {u}, [i];"
TENSOR_MMA = f"""
    {ALLOCATE} {OPERANDS}  st.shared.v4.u32 [a+4096], {{v, v, v, v}};
    fence.proxy.async;  bar.sync 0;
    or.b64 x, x, 0x400000000000;  or.b64 y, y, 0x400000000000;  mov.u32 w, 0x08040020;
    @t0 tcgen05.mma.cta_group::1.kind::i8 [i], x, y, w, 0;
"""
COMMIT = f"""
    @t0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
    {WAIT}
"""

WARP, GROUP, PAIR = {"block": 32}, {"block": 128}, {"grid": 2, "cluster": 2}
B200 = {"target": "b200"}

KERNELS = {
    "older-wgmma": (GROUP, WGMMA + LATER_MMA + OVER_A + AWAIT + SHOW),
    "warpgroup-wgmma-wait": (GROUP, WGMMA + AWAIT + "st.shared.u32 [a+2048], 0;" + SHOW),
    "first-wgmma-fence": (GROUP, OPERANDS + UNFENCED_MMA + AWAIT + SHOW),
    "accumulator-read": (GROUP, WGMMA + SHOW + AWAIT),
    "accumulator-overwritten": (GROUP, WGMMA + "mov.u32 d1, 7;" + AWAIT + SHOW),
    "proxy-fence-after-read": (WARP, INIT + FILL + READ + "bar.sync 0;" + LOAD),
    "proxy-fence-after-global-read": (WARP, "ld.global.u32 v, [data_t];" + FILL + STORE),
    "shared-fence-for-global": (WARP, INIT + "st.global.u32 [data_t], v;" + FILL + LOAD),
    "proxy-fence-after-cp-async": (
        WARP,
        "cp.async.ca.shared.global [tile_t], [src_t], 4;  cp.async.wait_all;  bar.sync 0;" + STORE,
    ),
    "proxy-fence-before-overwrite": (WARP, INIT + "st.shared.u32 [tile_t], v; bar.sync 0;" + LOAD),
    "proxy-fence-after-allocation": (
        WARP | B200,
        (ALLOCATE + "bar.sync 0;").replace("[word]", "[tile]").replace("fence.proxy.async;", "")
        + LOAD
        + FREE,
    ),
    "warpgroup-tcgen05-fence": (
        GROUP | B200,
        f"""{TENSOR_MMA} {COMMIT}  mad.lo.u32 b, warp, 0x200000, i;
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{u}}, [b];  tcgen05.wait::ld.sync.aligned; {FREE}""",
    ),
    "tmem-handover": (
        {"block": 160} | B200,
        f"""{ALLOCATE} @!w0 bra STORED; {TMEM_STORE}
        STORED: bar.sync 0;  setp.ne.u32 q, warp, 4;  @q bra END;
        {TMEM_LOAD}  tcgen05.wait::ld.sync.aligned;
        END: {FREE}""",
    ),
    "tensor-core-in-order": (
        GROUP | B200,
        TENSOR_MMA + "@t0 tcgen05.cp.cta_group::1.128x256b [i], x;" + COMMIT + FREE,
    ),
    "dealloc-under-load": (WARP | B200, ALLOCATE + TMEM_STORE + TMEM_LOAD + FREE),
    "mbarrier-scope": (
        PAIR,
        f"""{PEERS_MBARRIER}  @b0 st.global.u32 [data], 7;
        @b0 mbarrier.arrive.shared::cluster.b64 _, [b];  @b0 bra END;
        {WAIT}  ld.global.u32 u, [data];  st.global.u32 [out], u;
        END: {MEET}""",
    ),
    "init-after-fence": (
        PAIR,
        f"""mbarrier.init.shared.b64 [bars+8], 1;  fence.mbarrier_init.release.cluster;
        mbarrier.init.shared.b64 [bars], 1;  barrier.cluster.arrive.relaxed;  barrier.cluster.wait;
        mov.u32 b, bars;  mapa.shared::cluster.u32 b, b, 1;
        @b0 mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b];  {MEET}""",
    ),
    "mbarrier-left-valid": (WARP, INIT + "@t0 st.shared.u32 [bars], 0;"),
    "inval-under-commit": (
        GROUP | B200,
        f"""@t0 mbarrier.init.shared.b64 [bars+8], 1;  {TENSOR_MMA}
        @t0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars+8];
        @t0 mbarrier.inval.shared.b64 [bars+8];  {COMMIT} {FREE}""",
    ),
    "response-to-exited-block": (
        PAIR | B200,
        f"""{INIT}  mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;  {MEET}  @!b0 ret;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes
            .multicast::cluster::all.b128 [tile], [bars];
        {WAIT}""",
    ),
    "exit-under-store": (WARP, FILL + START_STORE),
    "fence-after-signal": (
        {"grid": 2},
        """@!b0 bra POLL;  st.global.u32 [data], 7;
        red.relaxed.gpu.global.add.u32 [flag], 1;  fence.release.gpu;  ret;
        POLL: ld.acquire.gpu.global.u32 u, [flag];  setp.eq.u32 p, u, 0;  @p bra POLL;
        ld.global.u32 u, [data];  st.global.u32 [out], u;""",
    ),
    "replicated-store": (WARP, "st.shared.u32 [tile], v;"),
    "collective-orders-lanes": (
        WARP,
        """st.shared.u32 [tile_t], v;  shfl.sync.bfly.b32 w, v, 1, 31, -1;
        xor.b32 a, tile_t, 4;  ld.shared.u32 u, [a];  add.u32 u, u, w;
        st.global.u32 [out_t], u;""",
    ),
    "copied-undefined": (WARP, READ),
    "growing-tmem-allocation": (
        WARP | B200,
        f"""{ALLOCATE}  tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [word+4], 64;
        ld.shared.u32 u, [word+4];  tcgen05.dealloc.cta_group::1.sync.aligned.b32 u, 64; {FREE}""",
    ),
}
# These other waivers cover the same kernels for other producers.
WIDER = {
    "warpgroup-tcgen05-fence": "tmem-handover",
    "proxy-fence-after-allocation": "proxy-fence-before-overwrite",
}
# tests/python/tpu has both sides of this one.
OF_A_TPU = {"dma-to-unstarted-device"}


def run(name, **options):
    """Returns the findings, and the waivers that the launch has used."""
    fields, body = KERNELS[name]
    case = Case(name, "", None, body, [], **fields)
    src, data, flag, out = (np.zeros(WORDS, np.uint32) for _ in range(4))
    args = [src, data, flag, out, tilesim.TensorMap(out.reshape(-1, 32), box=(2, 32))]
    sizes = {"grid": case.grid, "block": case.block, "cluster": case.cluster}
    options |= {"entry": "litmus", "args": args, "checks": "warn"}
    ended = tilesim.run_ptx(case.ptx(faulty=False, n=None), case.target, **sizes, **options)
    return ended.findings, ended.launches[0].verdict.waivers


def test_every_waiver_has_a_kernel():
    assert set(ROWS) == set(KERNELS) | OF_A_TPU


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("producer", PRODUCERS.values())
def test_a_waiver_holds_for_its_producers_only(name, producer):
    findings, used = run(name, producer=producer)
    if producer in ROWS[name]:
        assert name in used
        assert not [it for it in findings if it.severity == "error"]
    else:
        assert name not in used
        assert findings or WIDER.get(name) in used


@pytest.mark.parametrize("name", KERNELS)
def test_strict_turns_a_waiver_off(name):
    producer = min(ROWS[name])
    (waived, _), (findings, used) = run(name, producer=producer), run(name, strict=True)
    assert not used
    assert {str(it) for it in findings} - {str(it) for it in waived}
    assert any(it.severity == "error" for it in findings) or name == "exit-under-store"
