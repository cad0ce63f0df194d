"""Asynchronous operations, mbarriers and peers, used as the PTX manual forbids and as it allows."""

import numpy as np
import pytest
from litmus.case import ARCHITECTURES, MODULE

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")

WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [bars], 0;  @!p bra WAIT;"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
FILL_ROW = "st.shared.u32 [tile_t], v;  fence.proxy.async.shared::cta;  bar.sync 0;"


def findings(body, target="h100", out=None, grid=1, block=32, **options):
    """`body` has the registers and buffers of a litmus kernel."""
    text = MODULE.replace("ARCHITECTURE", ARCHITECTURES[target]).replace("BODY", body)
    out = np.zeros((2, 32), np.uint32) if out is None else out
    args = [*(np.zeros(64, np.uint32) for _ in range(3)), out, tilesim.TensorMap(out, (1, 32))]
    shape = {"grid": grid, "block": block}
    try:
        return tilesim.run_ptx(text, target, entry="litmus", args=args, **shape, **options).findings
    except tilesim.KernelError as error:
        return [error.finding]


def test_a_block_must_outlive_the_read_of_its_bulk_store():
    store = f"""{FILL_ROW}
        @t0 cp.async.bulk.global.shared::cta.bulk_group [out], [tile], 128;
        cp.async.bulk.commit_group;"""
    assert findings(store)
    assert not findings(store + "cp.async.bulk.wait_group.read 0;")


def test_all_lanes_may_issue_the_same_tma_store():
    out = np.zeros((1, 32), np.uint32)
    body = f"""{FILL_ROW}
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {{0, 0}}], [tile];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;"""
    assert not findings(body, out=out)
    np.testing.assert_array_equal(out[0], range(1, 33))


def test_a_deadlock_does_not_call_an_expect_tx_an_arrival():
    body = f"mbarrier.init.shared.b64 [bars], 1;  mbarrier.expect_tx.shared.b64 [bars], 16;  {WAIT}"
    (stuck,) = findings(body, block=1)
    assert stuck.kind == "deadlock" and "had an arrival" not in str(stuck)


@pytest.mark.parametrize("seed", range(16))
def test_an_expect_tx_must_be_ordered_before_the_last_arrival(seed):
    """Or the phase can end early (9.7.13.15.6)."""

    def found(between):
        body = f"""
            setp.eq.u32 q, tid, 32;
            @t0 mbarrier.init.shared.b64 [bars], 1;
            fence.proxy.async;  bar.sync 0;
            @q mbarrier.expect_tx.shared.b64 [bars], 16;
            @q {BULK_LOAD} [tile], [src], 16, [bars];
            {between}
            @!t0 exit;
            mbarrier.arrive.shared.b64 _, [bars];
            {WAIT}
            ld.shared.u32 v, [tile];  st.global.u32 [out], v;"""
        return findings(body, block=64, seed=seed)

    assert any(finding.severity == "error" for finding in found(""))
    assert not found("bar.sync 0;")


@pytest.mark.parametrize(
    ("overwrite", "is_reported"),
    [
        ("", False),
        ("st.shared.u64 [tile], 12345;", True),
        (
            f"mbarrier.expect_tx.shared.b64 [tile], 64;  {BULK_LOAD} [tile], [src], 64, [tile];",
            True,
        ),
        ("mbarrier.init.shared.b64 [tile], 1;", True),
    ],
    ids=["nothing", "store", "copy", "init"],
)
def test_a_live_mbarrier_must_not_be_overwritten(overwrite, is_reported):
    body = f"""
        mbarrier.init.shared.b64 [tile], 1;  fence.proxy.async;
        {overwrite}
        mbarrier.arrive.shared.b64 _, [tile];
        {WAIT.replace("bars", "tile")}"""
    assert bool(findings(body, block=1, strict=True)) == is_reported


def test_a_peer_may_not_have_started_before_a_cluster_barrier():
    meet = "barrier.cluster.arrive;  barrier.cluster.wait;"
    store = (
        "xor.b32 i, bid, 1;  mapa.shared::cluster.u32 a, tile_t, i;  st.shared::cluster.u32 [a], v;"
    )
    assert findings(store + meet, grid=2, cluster=2)
    assert not findings(meet + store + meet, grid=2, cluster=2)


@pytest.mark.parametrize("qualifier", [".nc", ""])
def test_a_read_only_load_must_not_read_what_the_launch_writes(qualifier):
    body = f"""
        st.global.u32 [data_t], v;  bar.sync 0;
        xor.b32 i, tid, 32;  mad.wide.u32 x, i, 4, data;
        ld.global{qualifier}.u32 v, [x];  st.global.u32 [out_t], v;"""
    assert bool(findings(body, block=64)) == bool(qualifier)


@pytest.mark.parametrize(
    ("second", "is_reported"),
    [
        ("tcgen05.mma.cta_group::1.kind::f16 [a], x, x, i, 1", False),
        ("tcgen05.mma.cta_group::1.kind::f16 [b], [a], x, i, 0", True),
        ("tcgen05.cp.cta_group::1.128x256b [a], x", True),
    ],
    ids=["same accumulator", "accumulator as operand", "copy"],
)
def test_only_some_tcgen05_operations_follow_an_mma_in_order(second, is_reported):
    """9.7.16.6.2 lists the pairs."""
    body = f"""
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [word], 64;
        bar.warp.sync -1;
        ld.shared.b32 a, [word];  add.u32 b, a, 32;
        {"".join(f"st.shared.u32 [tile_t+{128 * row}], 0;" for row in range(32))}
        @t0 mbarrier.init.shared.b64 [bars], 1;
        fence.proxy.async;  bar.sync 0;
        mov.u32 u, tile;  bfe.u32 u, u, 4, 14;  cvt.u64.u32 x, u;  or.b64 x, x, 0x401000080000;
        mov.u32 i, 0x8020010;
        @t0 tcgen05.mma.cta_group::1.kind::f16 [a], x, x, i, 0;
        @t0 {second};
        @t0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
        {WAIT}
        tcgen05.fence::after_thread_sync;
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 a, 64;"""
    assert bool(findings(body, "b200", strict=True)) == is_reported
