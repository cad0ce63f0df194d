"""CUDA C++, through NVRTC and `run_ptx`."""

import math
import re
import struct

import numpy as np
import pytest
from nvrtc import compiled, line_of

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
MATRIX = np.arange(40 * 72, dtype=np.float32).reshape(40, 72)
LANES = np.arange(32)


def scale(source=MATRIX, waits=1, extra_bytes=0, target="h100", **options):
    defines = f"-DWAITS={waits}", f"-DEXTRA_BYTES={extra_bytes}"
    ptx = compiled("tma_scale.cu", *defines, architecture={"h100": "90a", "b200": "100a"}[target])
    out = np.zeros_like(MATRIX)
    args = [tilesim.TensorMap(array, box=(16, 32)) for array in (source, out)]
    tilesim.run_ptx(ptx, target, entry="scale", grid=(3, 3), block=128, args=args, **options)
    return out


def run(entry, *args, grid=1, block=32, flags=(), **options):
    ptx = compiled("language.cu", *flags)
    return tilesim.run_ptx(ptx, "h100", entry=entry, grid=grid, block=block, args=args, **options)


def finding(launch, *args, **options):
    with pytest.raises(tilesim.KernelError) as raised:
        launch(*args, **options)
    return raised.value.finding


def place(party):
    return party.file, party.line


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_tma_and_an_mbarrier(target):
    np.testing.assert_array_equal(scale(target=target), 2 * MATRIX)


@pytest.mark.parametrize("seed", range(3))
def test_a_missing_wait_is_reported_in_the_source(seed):
    race = finding(scale, waits=0, seed=seed)
    lines = {line_of("tma_scale.cu", marker) for marker in ("load", "use")}
    assert (race.kind, race.buffer, {place(race), place(race.other)}) == ("race", "tile", lines)
    assert "plgpu" not in str(race) and "*= 2;" in str(race)


def test_a_wait_that_reads_the_clock_is_still_a_deadlock():
    stuck = finding(scale, extra_bytes=16, step_limit=10**6)
    assert (stuck.kind, place(stuck)) == ("deadlock", line_of("tma_scale.cu", "wait"))


def test_a_row_stride_of_1022_bytes_is_refused():
    refusal = finding(scale, np.zeros((40, 511), np.float16))
    assert "`arg0`, parameter 0" in refusal.message and "multiples of 16" in refusal.message
    assert refusal.message.endswith("is 1022")


@pytest.mark.parametrize("flags", [(), ("-G",)])
def test_calls_and_variables(flags):
    out, primes = np.zeros(32, np.float32), np.array([2, 3, 5, 7])
    run("calls", out, struct.pack("if", 3, 0.5), flags=flags)
    one = np.where(LANES < 2, 0.5, primes[(2 * LANES - 2) % 4] + (LANES - 2) // 4)
    np.testing.assert_array_equal(out, one + 10 * primes[LANES % 4] + 1.5)


def test_function_pointers():
    run("pointers", out := np.zeros(32, np.int32))
    np.testing.assert_array_equal(out, np.where(LANES % 2, LANES**2, 2 * LANES))


def test_a_global_variable_starts_with_its_value():
    run("tickets", out := np.zeros(96, np.int32), grid=3)
    assert sorted(out) == list(range(100, 196))


def test_carries():
    seed, expected = 0xF123456789ABCDEF, []
    run("wide", out := np.zeros((32, 2), np.uint64), seed)
    for step in range(32):
        value = expected[-1] if expected else seed
        expected.append((value * seed + (value >> 3) - step) % 2**128)
    assert [int(low) | int(high) << 64 for low, high in out] == expected


def test_the_math_library():
    x, out, precise = (
        np.linspace(-3, 3, 32, dtype=np.float32),
        np.zeros(32, np.float32),
        np.zeros(32),
    )
    run("functions", x, out, precise)
    v, erf = x.astype(np.float64), np.vectorize(math.erf)
    angles, multiples, squares = (np.float64(one) for one in (1000 * x, 7 * x, x * x))
    single = np.sin(angles) + erf(v) + abs(v) ** 1.5 + np.arctan2(v, 2) + np.fmod(multiples, 3)
    np.testing.assert_allclose(out, single, atol=3e-6)
    double = np.exp(v) + 1 / (2 + squares) + np.sqrt(3 + squares) + np.sin(v)
    np.testing.assert_allclose(precise, double, rtol=1e-14)


@pytest.mark.parametrize("value", [1e-310, 0.3, 1.0, 1.7, 1e300])
def test_the_logarithm_of_a_double(value):
    x = np.array([value])
    run("logarithm", x, block=1)
    np.testing.assert_array_max_ulp(x, np.log([value]), 1)


def test_printf_and_assert(capfd):
    failure = finding(run, "talks", 1, block=2)
    assert capfd.readouterr().out == f" 0 is even: 0.00 {2**40}\n 1 is odd: 0.25 {2**40}\n"
    assert (failure.kind, place(failure)) == ("assertion", line_of("language.cu", "asserts"))
    assert "`threadIdx.x < limit` fails in lane 1" in failure.message


def test_diverged_lanes_make_progress():
    run("locks", np.zeros(1, np.int32), total := np.zeros(1, np.int32), grid=2, block=64)
    assert total == 2 * sum(range(64))


def test_branches_may_synchronise_with_each_other():
    run("branches_meet", out := np.zeros(33, np.int32))
    np.testing.assert_array_equal(out[:32], np.where(LANES % 2, -LANES, 3 * LANES + 3))


def test_a_cluster_shares_its_memory():
    run("neighbours", out := np.zeros((4, 32), np.int32), grid=4)
    assert out[:, 5].tolist() == [11, 10, 13, 12]


def test_a_barrier_after_an_early_return():
    run("returns_early", out := np.zeros(40, np.int32), 40, block=96, shared_bytes=160)
    assert out.tolist() == list(range(39, -1, -1))
    stray = finding(run, "returns_early", out, 40, block=96, shared_bytes=156)
    assert (stray.kind, stray.buffer) == ("out-of-bounds", "rest")


def test_a_barrier_under_divergence():
    out, line = np.zeros(64, np.int32), line_of("language.cu", "divergent")
    lanes = finding(run, "skips_barrier", out, 16)
    assert (lanes.kind, place(lanes)) == ("illegal-instruction", line)
    with pytest.warns(tilesim.KernelWarning, match="warps of the block skip it"):
        run("skips_barrier", out, 32, block=64)
    assert run("skips_barrier", out, 64, block=64).findings == []


@pytest.mark.parametrize("mask", [0, 0xFFFF, 0x7FFFFFFF])
def test_lanes_that_exchange_data_must_synchronise(mask):
    race = finding(run, "exchanges", out := np.zeros(32, np.int32), mask)
    assert (race.kind, race.buffer) == ("race", "cells")
    assert {place(race), place(race.other)} == {
        line_of("language.cu", m) for m in ("gives", "takes")
    }
    sides = sorted(party.action.split() for party in (race, race.other))
    assert [side[0] for side in sides] == ["reads", "writes"]
    assert int(sides[0][-1]) ^ int(sides[1][-1]) == 1
    run("exchanges", out, -1)
    np.testing.assert_array_equal(out, LANES ^ 1)


def test_an_endless_loop_meets_the_step_limit():
    stop = finding(run, "endless", np.zeros(2, np.uint32), block=1, step_limit=100_000)
    assert (stop.kind, place(stop)) == ("resource-limit", line_of("language.cu", "loops"))
    assert "100000 instructions" in stop.message


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((LANES,), "takes 2 parameters, but the launch gives 1; parameter 1"),
        ((LANES, LANES), "parameter 1 .* 4 bytes, but the launch gives a pointer with 8"),
        ((LANES, 1.5), "parameter 1 .* gives a float"),
        ((LANES, 2**32), "4294967296 does not fit its 32 bits"),
    ],
)
def test_parameters_that_do_not_match(args, cause):
    with pytest.raises(ValueError, match=cause):
        run("skips_barrier", *args)


def test_a_missing_proxy_fence_before_a_store_is_reported():
    ptx = compiled("tma_scale.cu", "-DWAITS=1", "-DEXTRA_BYTES=0")
    unfenced = re.sub(r"fence\.proxy\.async[^;]*;", "", ptx)
    args = [tilesim.TensorMap(array, box=(16, 32)) for array in (MATRIX, np.zeros_like(MATRIX))]
    launch = {"entry": "scale", "grid": 1, "block": 128, "args": args}
    fault = finding(tilesim.run_ptx, unfenced, "h100", **launch)
    assert (fault.kind, fault.buffer) == ("missing-fence", "tile")
