"""Bulk copies without a tensor map: byte masks, `.ignore_oob`, `.relaxed` and `multimem`."""

import numpy as np
import pytest
from copy_kernels import COUNTED, FINISH, dump, fill, finding, noise, run, wait

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")

STORE = "cp.async.bulk.global.shared::cta.bulk_group"
LOAD = f"cp.async.bulk.shared::cta.global.{COUNTED}"


def masked(mask, count=16, opcode=STORE):
    return f"mov.b16 h0, {mask};  {opcode}.cp_mask [dst], [tile], {count}, h0;"


@pytest.mark.parametrize("opcode", [STORE, f"multimem.{STORE}"])
@pytest.mark.parametrize("mask", [0, 0x00F0, 0x8001, 0x5A5A, 0xFFFF])
def test_a_mask_picks_the_bytes_of_every_chunk(mask, opcode):
    src, dst = noise(48), np.zeros(48, np.uint8)
    run(fill(48) + masked(mask, 48, opcode) + FINISH, src, dst)
    np.testing.assert_array_equal(dst, src * (mask >> np.arange(48) % 16 & 1))


def test_the_mask_follows_the_cache_policy():
    src, dst = noise(16), np.zeros(16, np.uint8)
    copy = (
        f"mov.b64 x, 0;  mov.b16 h0, 3;  {STORE}.L2::cache_hint.cp_mask [dst], [tile], 16, x, h0;"
    )
    run(fill(16) + copy + FINISH, src, dst)
    assert dst.tolist() == [*src[:2], *[0] * 14]


def test_only_the_picked_bytes_must_be_written_and_in_bounds():
    src, dst = noise(16), np.zeros(4, np.uint8)
    run(fill(4) + masked(0x000F) + FINISH, src, dst)
    np.testing.assert_array_equal(dst, src[:4])
    assert finding(fill(16) + masked(0x001F) + FINISH, src, dst).kind == "out-of-bounds"
    assert finding(fill(4) + masked(0x001F) + FINISH, src, noise(16)).kind == "uninitialized"


def test_blocks_may_share_a_chunk_but_not_a_byte():
    def body(other):
        words = "neg.s32 i, i;  st.shared.v4.b32 [tile], {i, i, i, i};  fence.proxy.async;"
        copy = f"selp.b16 h0, 0x01ff, {other}, first;  {STORE}.cp_mask [dst], [tile], 16, h0;"
        return words + copy + FINISH

    assert run(body(0xFE00), dst=noise(16), grid=2).launches[0].verdict.deterministic
    assert finding(body(0xFF00), dst=noise(16), grid=2).kind == "race"


def test_a_masked_store_reads_its_source_until_it_is_awaited():
    store, overwrite = fill(16) + masked(0x00F0), "st.shared.b32 [tile+4], 0;"
    assert finding(store + overwrite + FINISH, noise(16), noise(16)).kind == "race"
    assert not run(store + FINISH + overwrite, noise(16), noise(16)).findings


def ignoring(left, right):
    return f"{LOAD}.ignore_oob [tile], [src], 32, {left}, {right}, [bar];"


def test_ignored_bytes_may_lie_outside_the_array():
    src, dst = noise(24), np.zeros(32, np.uint8)
    run(ignoring(4, 8) + wait(32) + dump(24, start=4), src, dst, target="h100")
    assert dst.tolist() == [*[0] * 4, *src[4:], *[0] * 8]
    assert finding(ignoring(4, 7) + wait(32), src).kind == "out-of-bounds"
    assert "up to 15 bytes" in finding(ignoring(0, 16) + wait(32), src).message


@pytest.mark.parametrize("span", [(24, 0), (28, 4)])
def test_ignored_bytes_have_no_value(span):
    body = fill(32) + ignoring(4, 8) + wait(32) + dump(*span)
    assert finding(body, noise(32), noise(32)).kind == "uninitialized"


def test_a_load_that_ignores_bytes_must_be_awaited():
    assert finding(ignoring(0, 8) + dump(4) + wait(32), noise(32), noise(32)).kind == "race"


def own_words(opcode):
    """Each block stores 16 bytes of its own to the same place."""
    words = "add.u32 i, i, 1;  st.shared.v4.b32 [tile], {i, i, i, i};  fence.proxy.async;"
    return f"{words} {opcode} [dst], [tile], 16;  {FINISH}"


@pytest.mark.parametrize("name", ["", ".weak", ".relaxed.cta.b128"])
def test_weak_or_narrow_stores_of_two_blocks_race(name):
    assert finding(own_words(STORE + name), dst=np.zeros(4, np.uint32), grid=2).kind == "race"


def test_relaxed_stores_do_not_race_but_either_may_win():
    dst = np.zeros(4, np.uint32)
    (launch,) = run(own_words(f"{STORE}.relaxed.gpu.b128"), dst=dst, grid=2).launches
    assert dst.tolist() in ([1] * 4, [2] * 4) and not launch.verdict.deterministic


def test_a_relaxed_load_may_meet_a_relaxed_store():
    def body(name):
        load = f"{LOAD}{name} [tile], [dst], 16, [bar];  {wait(16)} ret;"
        return f"@first bra STORES;  {load} STORES: {own_words(f'{STORE}.relaxed.gpu.b128')}"

    (launch,) = run(body(".relaxed.gpu.b128"), dst=noise(16), grid=2).launches
    assert not launch.verdict.deterministic
    assert finding(body(""), dst=noise(16), grid=2).kind == "race"


def test_a_relaxed_load_needs_the_proxy_fence_too():
    def body(fence):
        store = (
            "{ .reg .b128 q;  mov.b64 x, 5;  mov.b128 q, {x, x};  st.relaxed.gpu.b128 [src], q; }"
        )
        load = f"{LOAD}.relaxed.gpu.b128 [tile], [src], 16, [bar];"
        return store + fence + load + wait(16) + dump(16)

    dst = np.zeros(2, np.uint64)
    (launch,) = run(body("fence.proxy.async;"), noise(16), dst).launches
    assert dst.tolist() == [5, 5] and launch.verdict.deterministic
    assert finding(body(""), noise(16), dst).kind == "missing-fence"


@pytest.mark.parametrize("prefix", ["", "multimem."])
def test_a_reduction_has_its_scope(prefix):
    opcode, dst = f"{prefix}cp.reduce.async.bulk.global.shared::cta.bulk_group", np.ones(4, "u4")
    run(own_words(f"{opcode}.add.u32"), dst=dst, grid=2)
    run(own_words(f"{opcode}.relaxed.gpu.add.u32"), dst=dst, grid=2)
    assert dst.tolist() == [7] * 4
    assert finding(own_words(f"{opcode}.relaxed.cta.add.u32"), dst=dst, grid=2).kind == "race"


def test_a_multicast_may_name_the_width_of_its_mask():
    src, dst = noise(16), np.zeros(16, np.uint8)
    opcode = f"cp.async.bulk.shared::cluster.global.{COUNTED}.multicast::cluster::16b"
    copy = f"cp.async.bulk.prefetch.L2.global [src], 16;  {opcode} [tile], [src], 16, [bar], 1;"
    run(copy + wait(16) + dump(16), src, dst)
    np.testing.assert_array_equal(dst, src)
