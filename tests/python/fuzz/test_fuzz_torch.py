"""`tilesim.fuzz` on Triton kernels under PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import tilesim
from tilesim._fuzz.sameness import fingerprint
from tilesim._fuzz.trial import Job

SCRIPT = """
import sys

import torch
import triton
import triton.language as tl

import tilesim

WEIGHT = torch.tensor([2.0])


@triton.jit
def times(x, weight):
    return x * tl.load(weight)


@triton.heuristics({"LAST": lambda args: args["n"] - 1})
@triton.jit
def scale(x, weight, out, n, BLOCK: tl.constexpr, LAST: tl.constexpr):
    at = BLOCK * tl.program_id(0) + tl.arange(0, BLOCK)
    tl.store(out + at, times(tl.load(x + at, at < n), weight), at < n)


def build(config):
    assert "jax" not in sys.modules

    def kernel(x):
        out, block = torch.empty_like(x), config["block"]
        scale[(max(len(x) // block, 1),)](x, WEIGHT.cuda(), out, len(x), block)
        return out

    return kernel, (torch.randn(config["n"], device="cuda"),)


space = {"n": [32, 33, 64], "block": [32, 48]}
tilesim.fuzz(build, space, lambda x: x * WEIGHT.cuda(), "h100", workers=1)
"""


def test_a_script_is_fuzzed_shrunk_and_replayed_without_jax(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(**variables):
        command, environment = [sys.executable, "script.py"], os.environ | variables
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        return done.stderr

    report = run()
    assert "6 cases: 2 passed, 3 refused, 1 wrong" in report
    assert "arange's range must be a power of #" in report
    assert "smallest: n=33, block=32" in report
    [case] = (tmp_path / "tilesim-fuzz").glob("case-*.json")
    [detail] = [line for line in report.splitlines() if "the first is [32]: nan" in line]
    assert detail in run(TILESIM_REPLAY=str(case))


@triton.jit
def reverse(x, N: tl.constexpr):
    at = tl.arange(0, N)
    values = tl.load(x + at)
    tl.debug_barrier()
    tl.store(x + N - 1 - at, values)


def end_of(build, reference, compare=None):
    return Job(build, reference, "h100", None, compare, {}).run({}, 0)


def as_bytes(x):
    return x.view(torch.uint8)


DTYPES = "bool uint8 int16 uint32 int64 float16 bfloat16 float32 float64 complex32 complex64"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", DTYPES.split())
def test_a_kernel_that_works_in_place_on_any_type(name):
    def kernel(x):
        reverse[(1,)](as_bytes(x), 64)
        return {"x": x}

    def build(_):
        bits = torch.randint(2 if name == "bool" else 100, [64], device="cuda")
        return kernel, (bits.byte().view(getattr(torch, name)),)

    assert end_of(build, lambda x: {"x": as_bytes(x).flip(0).view(x.dtype)}).outcome == "passed"
    assert end_of(build, lambda x: {"x": x}).outcome == "wrong"


def test_compare_gets_tensors_on_the_gpu():
    def kernel(x):
        reverse[(1,)](x, 64)
        return x

    build = lambda _: (kernel, (torch.rand(64, device="cuda", requires_grad=True),))
    is_right = lambda actual, right: actual.is_cuda and right.is_cuda and actual.equal(right)
    assert end_of(build, lambda x: x.flip(0), is_right).outcome == "passed"
    assert end_of(build, lambda x: x, torch.testing.assert_close).outcome == "wrong"


def test_a_fingerprint_follows_a_tensors_values_and_not_its_address():
    same, other = torch.ones(4), torch.zeros(4)
    assert fingerprint(same) == fingerprint(same.clone()) != fingerprint(other)


def test_a_finding_is_shrunk_inside_a_block(tmp_path):
    def build(config):
        def kernel(x):
            reverse[(1,)](x, 64)
            return x

        return kernel, (torch.zeros(config["n"], device="cuda") + offset,)

    with tilesim.emulate("h100"):
        offset = torch.ones(1, device="cuda")
        report = tilesim.fuzz(
            build, {"n": [64, 63]}, torch.clone, "h100", workers=1, check=False, directory=tmp_path
        )
    [failure] = report.failures
    assert report.counts["passed"] == 1 and failure.smallest.config == {"n": 63}
    assert failure.smallest.cause.startswith("out-of-bounds at test_fuzz_torch.py")
