"""`torch.empty` is unwritten, until a kernel, an operator or anything else writes it."""

import ctypes
import inspect
import json
import resource
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilesim

N = 256


@triton.jit(do_not_specialize=["start", "stop"])
def increment(x, out, start, stop):
    at = start + 256 * tl.program_id(0) + tl.arange(0, 256)
    tl.store(out + at - start, tl.load(x + at, at < stop) + 1, at < stop)


@triton.jit(do_not_specialize=["start", "stop"])
def fill(x, start, stop):
    at = start + 256 * tl.program_id(0) + tl.arange(0, 256)
    tl.store(x + at, 1, at < stop)


@triton.jit
def total(x, out):
    tl.atomic_add(out + tl.arange(0, 32), tl.load(x + 32 * tl.program_id(0) + tl.arange(0, 32)))


@triton.jit
def exchange(x):
    tl.atomic_xchg(x + tl.arange(0, 256), 1)


@triton.jit
def first_ones(x, out, count):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.where(at < count, 2 * tl.load(x + at), 0))


@triton.jit
def double_tile(x, out, rows):
    is_wanted = tl.arange(0, 16)[:, None] < rows
    out.store([0, 0], tl.where(is_wanted, 2 * x.load([0, 0]), 0))


@triton.jit
def add_tile(out):
    out.atomic_add([0, 0], tl.full([16, 32], 1, tl.float32))


@triton.jit
def product(a, b, out, steps):
    at = 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)
    acc = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        acc = tl.dot(tl.load(a + 4096 * step + at), tl.load(b + at + 4096 * step), acc)
    tl.store(out + at, acc)


@pytest.fixture
def block():
    with tilesim.emulate("h100") as run:
        yield run
    assert all(one.severity == "error" for one in run.findings)


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape or [N], dtype=dtype, device="cuda")


def finding_of(launch):
    try:
        launch()
    except tilesim.KernelError as error:
        assert error.kind == "uninitialized"
        return error.finding
    return None


def is_unwritten(x, start=0, stop=N):
    """Whether any of these elements of its storage is."""
    out = torch.empty(stop - start, dtype=x.dtype, device="cuda")
    return bool(finding_of(lambda: increment[(triton.cdiv(stop - start, N),)](x, out, start, stop)))


def test_the_finding_names_the_argument_and_its_allocation(block):
    out, line = torch.empty(32, device="cuda"), inspect.currentframe().f_lineno
    out[:5] = 0
    finding = finding_of(lambda: total[(4,)](torch.ones(4, 32, device="cuda"), out))
    assert (finding.buffer, finding.index) == ("out", (5,))
    assert f"`out` was allocated at {__file__}:{line}" in str(finding)
    assert "element [5]" in str(finding) and "torch.zeros" in str(finding)


def test_each_way_to_allocate(block):
    ones = torch.ones(N, device="cuda")
    with torch.inference_mode():
        inferred = empty()
    for x in (
        torch.empty(N),
        torch.empty_like(ones),
        torch.empty_strided([16, 16], [1, 16], device="cuda"),
        torch.empty_permuted([16, 16], [1, 0], device="cuda"),
        ones.new_empty(N),
        ones.new_empty_strided([N], [1]),
        torch.nn.Parameter(empty()),
        empty(2, N)[1].view(16, 16).t_(),
        inferred,
    ):
        assert x.isnan().all() and is_unwritten(x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_kernel_defines_exactly_what_it_writes(block, dtype):
    x = empty(5000, dtype=dtype)
    fill[(20,)](x, 3, 4097)
    assert not is_unwritten(x, 3, 4097)
    assert is_unwritten(x, 2, 4) and is_unwritten(x, 4096, 4098)


def test_an_operator_defines_exactly_its_view(block):
    x = empty(16, 16)
    x[2:4].zero_()
    x[:, 5] = 1
    torch.add(torch.ones(2, 3), 1, out=x[8:12:2, 7:10])
    x.T[15, 14:].mul_(2)
    torch._foreach_zero_([x[6, :2], x[7, :0]])
    written = torch.zeros(16, 16, dtype=torch.bool)
    written[2:4] = written[:, 5] = written[8:12:2, 7:10] = written[14:, 15] = written[6, :2] = True
    assert [not is_unwritten(x, at, at + 1) for at in range(N)] == written.flatten().tolist()


def in_a_thread(x):
    thread = threading.Thread(target=x.zero_)
    thread.start()
    thread.join()


def unannounced(x):
    with torch._C._DisableTorchDispatch():
        x.zero_()


def reallocated(x):
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(4 * N).fill_(0)


WRITERS = {
    "index_put_": lambda x: x.index_put_((torch.arange(N),), torch.ones(N)),
    "data": lambda x: x.data.normal_(),
    "numpy": lambda x: x.numpy().view(np.uint16).fill(0x7FFD),
    "dlpack": lambda x: np.from_dlpack(x).fill(1),
    "ctypes": lambda x: ctypes.memset(x.data_ptr(), 0xFF, 4 * N),
    "storage": lambda x: x.untyped_storage().copy_(torch.ones(N).untyped_storage()),
    "resize_": lambda x: x.resize_(4 * N).fill_(1),
    "share_memory_": lambda x: x.share_memory_().numpy().fill(0),
    "thread": in_a_thread,
    "unannounced": unannounced,
    "reallocated": reallocated,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_no_way_to_write_gives_a_false_alarm(block, write):
    write(x := torch.empty(N))
    assert not is_unwritten(x)


def test_what_pytorch_fills_itself_is_defined(block):
    for x in (torch.tensor([0xFD, 0x7F], dtype=torch.uint8), torch.full([2], 0x7FFD).short()):
        assert not is_unwritten(x, 0, 2)
    torch._C._set_deterministic_algorithms(True)
    try:
        assert (empty(dtype=torch.uint8) == 255).all()
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_value_that_is_dropped_is_no_error(block):
    x, out = empty(), empty()
    x[:100] = 1
    assert not finding_of(lambda: first_ones[(1,)](x, out, 100))
    assert out.sum() == 200
    assert finding_of(lambda: first_ones[(1,)](x, out, 101))


def test_an_exchange_whose_result_is_dropped_is_a_write(block):
    exchange[(1,)](x := empty(dtype=torch.int32))
    assert not is_unwritten(x)


def test_tma_loads_and_reductions(block):
    x, out = empty(16, 32), empty(16, 32)
    tiles = [TensorDescriptor.from_tensor(one, [16, 32]) for one in (x, out)]
    assert finding_of(lambda: add_tile[(1,)](tiles[1]))
    x[:9] = 1
    assert finding_of(lambda: double_tile[(1,)](*tiles, 10)).index == (9, 0)
    assert not finding_of(lambda: double_tile[(1,)](*tiles, 9))
    assert not finding_of(lambda: add_tile[(1,)](tiles[1]))
    assert out.sum() == 32 * (2 * 9 + 16)


def test_asynchronous_copies_into_a_matmul(block):
    a, out = empty(4, 64, 64, dtype=torch.half), empty(64, 64)
    b = torch.ones_like(a)
    a.view(-1)[: 3 * 4096 + 63 * 64] = 1
    assert "cp.async" in product[(1,)](a, b, out, 3).asm["ptx"] and (out == 192).all()
    assert finding_of(lambda: product[(1,)](a, b, out, 4)).index == (63, 0)


def test_a_failed_launch_defines_nothing(block):
    x = empty()
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
        fill[(2,)](x, 0, N + 1)
    assert is_unwritten(x, 0, 1)


def test_a_launch_with_checks_off_defines_what_it_writes():
    with tilesim.emulate("h100", checks="off") as run:
        x = empty()
        fill[(1,)](x, 0, 100)
        assert not is_unwritten(x)
    assert run.launches[1].inspect().memory["x"].defined.tolist() == [True] * 100 + [False] * 156


def test_each_schedule_starts_from_the_same_marks():
    with tilesim.emulate("h100", checks="warn", schedules=3) as run:
        out = empty(32)
        for _ in range(2):
            total[(4,)](torch.ones(4, 32), out)
        assert [one.kind for one in run.findings] == ["uninitialized"]
        assert not run.launches[1].inspect().findings
        run._device.unannounced.clear()


def test_a_tensor_from_an_earlier_block_is_defined():
    with tilesim.emulate("h100"):
        x = empty()
    with tilesim.emulate("h100"):
        assert not is_unwritten(x)


def test_only_the_ends_of_a_huge_tensor_are_filled(block):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    x = empty(1 << 29)
    assert is_unwritten(x) and is_unwritten(x, len(x) - 1, len(x))
    assert not is_unwritten(x, 1 << 28, (1 << 28) + N)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20


def test_a_capture_replays_the_finding(tmp_path):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("h100"):
        x = empty(16, 16, dtype=torch.bfloat16)
        x[:3] = 1.5
        increment[(1,)](x, torch.empty_like(x), 0, N)
    x.zero_()
    inspection = caught.value.launch.inspect()
    assert [str(one) for one in inspection.findings] == [str(caught.value.finding)]
    shown = inspection.memory["x"]
    assert (shown.space, shown.dtype, shown.shape) == ("GMEM", "bfloat16", (16, 16))
    assert (shown.values[:3] == 1.5).all() and shown.defined.sum() == 48
    assert "was allocated at" in inspection._repr_html_()

    caught.value.launch.save(path := tmp_path / "saved.tilesim")
    with zipfile.ZipFile(path) as archive:
        assert archive.read("device0/unwritten0") == bytes(12) + b"\xff" * 52
    command = "import sys, tilesim._native as n; sys.exit(n.main())"
    done = subprocess.run(
        [sys.executable, "-c", command, "run", path, "--json"], capture_output=True, check=False
    )
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["kind"], finding["index"]) == (1, "uninitialized", [3, 0])
