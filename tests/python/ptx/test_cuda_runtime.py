"""Recursion, the heap and cooperative groups, as NVIDIA's compiler writes them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from nvrtc import compiled, line_of

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")


def run(entry, *args, grid=1, **options):
    ptx = compiled("runtime.cu")
    return tilesim.run_ptx(ptx, "h100", entry=entry, grid=grid, args=args, **options)


def descend(n, above):
    own = [n, 2 * n, 3 * n]
    if n < 2:
        return above[n], 1
    left, right = descend(n - 1, own), descend(n - 2, own)
    return left[0] - 2 * right[0] + own[n % 3], left[1] + right[1]


def halves(n):
    return 0 if n < 2 else 1 + 3 * (halves(3 * n + 1) ^ n if n % 2 else halves(n // 2)) % 1001


def unwinds(n):
    return n + 2 * (unwinds(n - 1) if n else 7)


def test_lanes_recurse_to_different_depths():
    done = run("recurses", out := np.zeros((9, 4), np.int32), block=9)
    assert out.tolist() == [[*descend(n, [5, 6]), halves(n), unwinds(n)] for n in range(9)]
    assert done.launches[0].verdict.deterministic


def test_endless_recursion_overflows_the_stack():
    with pytest.raises(tilesim.KernelError, match="stack overflows") as raised:
        run("overflows", np.ones(1, np.int32), block=1)
    found = raised.value.finding
    assert found.kind == "resource-limit"
    assert (found.file, found.line) == line_of("runtime.cu", "descends")


def test_the_heap_outlives_a_launch():
    module = tilesim.load_ptx(compiled("runtime.cu"), "h100")
    heads, out = np.zeros(8, np.uint64), np.zeros(8, np.int32)
    module.launch("builds_lists", grid=1, block=8, args=[heads])
    module.launch("sums_lists", grid=1, block=8, args=[heads, out])
    np.testing.assert_array_equal(out, np.cumsum(np.arange(8) ** 2)[np.arange(8) ^ 1])
    with pytest.raises(tilesim.KernelError, match="used after it was freed"):
        module.launch("sums_lists", grid=1, block=8, args=[heads, out])


def passed_round(size):
    ahead = (np.arange(size) + 40) % size
    return ahead + ahead[ahead]


@pytest.mark.parametrize("seed", range(2))
def test_a_grid_synchronises(seed):
    cells, out = np.zeros((2, 192), np.int32)
    launch = {"grid": 3, "block": 64, "cooperative": True, "seed": seed}
    run("passes_round", cells, out, 1, **launch)
    np.testing.assert_array_equal(out, passed_round(192))
    with pytest.raises(tilesim.KernelError) as raised:
        run("passes_round", cells, out, 0, **launch)
    assert raised.value.kind == "race"


def test_a_grid_cannot_synchronise_in_an_ordinary_launch():
    with pytest.raises(tilesim.KernelError, match="trap"):
        run("passes_round", *np.zeros((2, 64), np.int32), 1, grid=2, block=32)


def test_a_grid_synchronises_from_a_launch_file(tmp_path):
    arrays = [{"buffer": name, "dtype": "int32", "shape": [64]} for name in ("cells", "out")]
    call = {"entry": "passes_round", "grid": [2], "block": [32], "cooperative": True}
    (tmp_path / "k.json").write_text(json.dumps(call | {"params": [*arrays, {"s32": 1}]}))
    (tmp_path / "k.ptx").write_text(compiled("runtime.cu"))
    np.savez(tmp_path / "k.npz", cells=np.zeros(64, np.int32), out=np.zeros(64, np.int32))
    command = [sys.executable, "-c", "import tilesim._native as n; exit(n.main())", "run", "k.json"]
    subprocess.run([*command, "--target=h100", "--output=out.npz"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["out"], passed_round(64))


def test_tiles_of_two_warps():
    run("sums_tiles", out := np.zeros((2, 64), np.int32), block=128)
    assert out.tolist() == [[sum(range(at, at + 64)) + at + 33] * 64 for at in (0, 64)]


def test_threads_leave_a_barrier():
    run("leaves_early", out := np.zeros(32, np.int32), block=64)
    np.testing.assert_array_equal(out, 6 * np.arange(32)[::-1] + 96)


def test_atomics_of_128_bits():
    run("counts_widely", total := np.zeros(2, np.uint64), grid=2, block=8)
    assert int(total[0]) | int(total[1]) << 64 == 2 * sum(lane << 62 | 1 for lane in range(8))
