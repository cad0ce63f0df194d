"""Findings in Triton's and Gluon's kernels speak their authors' language."""

import numpy as np
import pytest
from small_kernels import line_of

import tilesim

triton = pytest.importorskip("triton")
import triton.experimental.gluon.language as gl  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton_kernels import Tensor  # noqa: E402


@triton.jit
def in_triton(out, at):
    tl.store(out + at, 1.0)


@gluon.jit
def in_gluon(out, at):
    gl.store(out + at, 1.0)


@gluon.jit
def unwritten_tile(out):
    tile = gl.allocate_shared_memory(gl.float32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(out + gl.arange(0, 128, layout), tile.load(layout) + 1)


@triton.jit
def fetch(x, at):
    return tl.load(x + at)  # fetch


@triton.jit
def total(x, start):
    return tl.sum(fetch(x, start + tl.arange(0, 128)))  # total


@triton.jit
def two_totals(x, out, first, second):
    one = total(x, first)  # first
    other = total(x, second)  # second
    tl.store(out, one + other)


def floats(count):
    return Tensor(np.zeros(count, np.float32))


def error_of(kernel, *args):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        kernel[(1,)](*args)
    return raised.value


@pytest.mark.parametrize(
    ("kernel", "producer", "remedy"),
    [(in_triton, "triton", "`tl.store`"), (in_gluon, "gluon", "`gl.store`")],
)
def test_a_launch_tells_gluon_from_triton(kernel, producer, remedy):
    error = error_of(kernel, floats(4), 5)
    assert error.launch.producer == producer
    assert remedy in error.finding.help


@pytest.mark.parametrize(("starts", "call"), [((300, 2), "first"), ((2, 300), "second")])
def test_a_finding_names_the_call_that_led_to_it(starts, call):
    finding = error_of(two_totals, floats(256), floats(1), *starts).finding
    lines = [finding.line, *(caller.line for caller in finding.callers)]
    assert lines == [line_of(marker, __file__) for marker in ("fetch", "total", call)]


def test_shared_memory_is_not_called_by_the_compilers_symbol():
    error = error_of(unwritten_tile, floats(128))
    assert "an unwritten part of the kernel's shared memory" in error.finding.message
    assert "global_smem" not in str(error)
    assert "`gl.where`" in error.finding.help
    assert "global_smem" in error.memory


@pytest.mark.parametrize("has_lines", [True, False])
@pytest.mark.parametrize("kernel", [in_triton, two_totals])
def test_ptx_that_names_no_producer_is_known_for_tritons(kernel, has_lines, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", str(int(not has_lines)))
    numbers = [np.int32(300)] * (len(kernel.arg_names) // 2)
    arrays = [np.zeros(4, np.float32) for _ in numbers]
    with tilesim.emulate("h100"):
        fresh = triton.jit(kernel.fn)
        ptx = fresh.warmup(*map(Tensor, arrays), *map(int, numbers), grid=(1,)).asm["ptx"]
    assert (".loc" in ptx) == has_lines
    args = [*arrays, *numbers, None, None]
    with pytest.raises(tilesim.KernelError, match=r"`tl\.load`"):
        shape = {"grid": 1, "block": 128, "shared_bytes": 64}
        tilesim.run_ptx(ptx, "h100", entry=kernel.__name__, args=args, **shape)
