"""Races that Triton's users have reported, and code of Triton's own that only looks like one."""

import ml_dtypes
import numpy as np
import pytest

import tilesim

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma  # noqa: E402
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton_kernels import Tensor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")


def launch(kernel, *args):
    with tilesim.emulate("h100"):
        kernel[(1,)](*(Tensor(it) if isinstance(it, np.ndarray) else it for it in args))


def finding(kernel, *args):
    with pytest.raises(tilesim.KernelError) as raised:
        launch(kernel, *args)
    return raised.value.finding


@triton.jit
def double(x):
    at = x + tl.arange(0, 64)
    tl.store(at, 2 * tl.load(at))


def test_spare_warps_may_load_what_is_updated_in_place():
    launch(double, x := np.ones(64, np.float32))
    np.testing.assert_array_equal(x, 2)


@triton.jit
def logarithms(x, out, SHARES: tl.constexpr):
    at = tl.arange(0, 32)
    y = libdevice.log1p(tl.load(x + at))
    tl.store(x + at, y)
    if SHARES:
        tl.store(out + tl.arange(0, 128), tl.sum(y))


def test_spare_warps_may_branch_inside_a_function_whose_value_they_drop():
    launch(logarithms, x := np.ones(32, np.float32), out := np.zeros(128, np.float32), False)
    np.testing.assert_allclose(x, np.log(2), rtol=1e-6)
    assert finding(logarithms, x, out, True).kind == "race"


@triton.jit
def above_least(x, out, SHARES: tl.constexpr):
    at = tl.arange(0, 32)
    values = tl.load(x + at)
    least = tl.min(values)
    tl.store(x + at, values - least)
    if SHARES:
        tl.store(out + tl.arange(0, 128), least)


def test_spare_warps_may_reduce_integers_that_they_drop():
    x, out = np.arange(5, 37, dtype=np.int32), np.zeros(128, np.int32)
    launch(above_least, x, out, False)
    np.testing.assert_array_equal(x, np.arange(32))
    assert finding(above_least, x, out, True).kind == "race"


@triton.jit
def inner(x, y, out):
    i = tl.arange(0, 128)
    tl.store(out, tl.sum(tl.load(x + i) * tl.load(y + i)))


@pytest.mark.parametrize("seed", range(8))
def test_all_lanes_may_store_a_partial_sum_of_products(seed):
    x, y = np.random.default_rng(seed).standard_normal((2, 128), np.float32)
    launch(inner, x, y, out := np.zeros(1, np.float32))
    np.testing.assert_allclose(out[0], x @ y, atol=1e-4)


@triton.jit
def imprecise_product(a, b, out):
    i, k = tl.arange(0, 64), tl.arange(0, 128)
    left, right = tl.load(a + 128 * i[:, None] + k), tl.load(b + 128 * i + k[:, None])
    tl.store(out + 64 * i[:, None] + i, tl.dot(left, right, max_num_imprecise_acc=64))


def test_an_fp8_dot_may_limit_its_imprecise_sums():
    ones = np.ones((64, 128), ml_dtypes.float8_e4m3fn)
    launch(imprecise_product, ones, ones, out := np.zeros((64, 64), np.float32))
    np.testing.assert_array_equal(out, 128)


@triton.jit
def via_scratch(x, scratch, out, BARRIER: tl.constexpr):
    at = 256 * tl.arange(0, 8)[:, None] + tl.arange(0, 256)
    tl.store(scratch + at, tl.load(x + at).to(tl.float32) + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + at).to(tl.float16))


def test_reading_a_tile_back_under_another_layout_needs_a_barrier():
    x, scratch, out = (np.ones((8, 256), dtype) for dtype in (np.float16, np.float32, np.float16))
    assert finding(via_scratch, x, scratch, out, False).kind == "race"
    launch(via_scratch, x, scratch, out, True)
    np.testing.assert_array_equal(out, 2)


@triton.jit
def take_ticket(counter, out, BARRIER: tl.constexpr):
    ticket = tl.load(counter)
    if BARRIER:
        tl.debug_barrier()
    tl.store(counter, ticket + 1)
    tl.store(out + tl.arange(0, 512), ticket)


def test_overwriting_a_scalar_that_every_warp_uses_needs_a_barrier():
    counter, out = np.full(1, 5, np.float32), np.zeros(512, np.float32)
    assert finding(take_ticket, counter, out, False).kind == "race"
    launch(take_ticket, counter, out, True)
    assert counter[0] == 6 and (out == 5).all()


@triton.jit
def chain(cells, steps, STAGES: tl.constexpr):
    lanes = tl.arange(0, 128)
    for step in tl.range(0, steps, num_stages=STAGES):
        tl.store(cells + 128 * (step + 1) + lanes, tl.load(cells + 128 * step + lanes) + 1)


def test_a_load_that_is_pipelined_above_the_store_that_feeds_it_does_not_pass():
    launch(chain, cells := np.zeros((9, 128), np.float32), 8, 1)
    np.testing.assert_array_equal(cells[8], 8)
    assert finding(chain, np.zeros_like(cells), 8, 3).kind == "race"


@gluon.jit
def reads_too_soon(source, out):
    tile = gl.allocate_shared_memory(gl.float32, [128], source.layout)
    landed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(landed, count=1)
    mbarrier.expect(landed, 512)
    tma.async_load(source, [0], landed, tile)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(out + gl.arange(0, 128, layout), tile.load(layout))
    mbarrier.wait(landed, 0)


def test_a_race_in_gluon_is_told_in_no_other_language():
    layout = gl.NVMMASharedLayout.get_default_for([128], gl.float32)
    source = TensorDescriptor.from_tensor(Tensor(np.ones(128, np.float32)), [128], layout)
    race = finding(reads_too_soon, source, np.zeros(128, np.float32))
    assert race.kind == "race"
    assert not [word for word in ("plgpu", "__sync", "cuda::", "global_smem") if word in str(race)]


@triton.jit
def scalar_in_place(cell, under_a_branch: tl.constexpr):
    value = tl.load(cell)
    if under_a_branch:
        if value > 42:
            tl.store(cell, 42)
    else:
        tl.store(cell, value + 1)


@pytest.mark.parametrize(
    ("warps", "under_a_branch", "result"), [(1, False, 51), (4, False, 51), (1, True, 42)]
)
def test_a_scalar_that_only_its_writer_uses_is_updated_in_place(warps, under_a_branch, result):
    cell = np.array([50], np.int32)
    with tilesim.emulate("h100"):
        scalar_in_place[(1,)](Tensor(cell), under_a_branch, num_warps=warps)
    assert cell.tolist() == [result]


@triton.jit
def scalar_on_one_line(cell): tl.store(cell, tl.load(cell) + 1)  # fmt: skip


def test_the_load_of_a_parameter_is_not_taken_for_the_racing_load_on_its_line():
    cell = np.array([50], np.int32)
    with tilesim.emulate("h100"):
        scalar_on_one_line[(1,)](Tensor(cell))
    assert cell.tolist() == [51]


def test_a_racing_scalar_that_sends_warps_different_ways_is_a_race():
    with pytest.raises(tilesim.KernelError, match="race"), tilesim.emulate("h100"):
        scalar_in_place[(1,)](Tensor(np.array([50], np.int32)), True, num_warps=4)
