"""`tilesim.fuzz`, and the differential mode of `tilesim fuzz`."""

import concurrent.futures
import json
import os
import pathlib
import runpy
import shlex
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from small_kernels import TILE, tpu_double

import tilesim

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "fuzz_kernels.py"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def doubling(config):
    """`n` says how it goes wrong."""
    match config["n"]:
        case -1:
            os.kill(os.getpid(), signal.SIGKILL)
        case -2:
            time.sleep(1000)
        case -3:
            raise ValueError("no tile of 3 rows")
        case -4:
            raise tilesim.Unsupported("tilesim does not support this")
    return lambda x: tpu_double(x) + 100 * (config["n"] > 37), (TILE,)


def fuzz(space, reference=lambda x: 2 * x, build=doubling, **options):
    return tilesim.fuzz(build, space, reference, "tpu-v5e", **{"workers": 1, **options})


def test_the_examples_find_their_smallest_configs():
    example = runpy.run_path(str(EXAMPLE), run_name="examples")
    (failure,) = example["fuzz_gpu"]().failures
    assert failure.smallest.config == {"steps": 1, "stages": 2, "width": 128}
    assert failure.smallest.cause.startswith("deadlock at fuzz_kernels.py:")
    assert "pl.loop(0, stages)" in failure.smallest.detail
    (failure,) = example["fuzz_tpu"]().failures
    assert failure.smallest.config == {"rows": 200, "block": 16, "columns": 128}
    assert failure.smallest.outcome == "wrong"


def test_a_crash_or_an_endless_config_costs_only_its_case():
    report = fuzz({"n": [0, -1, -2, -3, -4, 5]}, timeout=3, check=False)
    ends = {case.config["n"]: case.outcome for case in report.cases}
    assert ends == dict.fromkeys([0, 5], "passed") | dict.fromkeys([-1, -2], "crashed") | {
        -3: "refused",
        -4: "unsupported",
    }
    causes = sorted(failure.smallest.cause for failure in report.failures)
    assert causes == ["it did not end within 3 s", "its process died: Killed"]


def test_one_seed_gives_one_report_on_any_executor():
    from distributed import Client, LocalCluster

    run = lambda **options: fuzz({"n": range(100)}, cases=6, seed=3, check=False, **options)
    local = run()
    assert [failure.smallest.config for failure in local.failures] == [{"n": 38}]
    assert len({case.seed for case in local.cases}) > 1
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        assert run(executor=client.get_executor(), workers=2) == local


def test_hypothesis_draws_and_shrinks_and_the_case_replays():
    space = {"n": strategies.integers(0, 10**6), "dtype": [np.float32, np.int8]}
    with pytest.raises(tilesim.FuzzError, match="smallest: n=38, dtype=<class") as caught:
        fuzz(space, cases=8)
    variable, *command = shlex.split(caught.value.report.failures[0].replay)
    assert command[0] == "pytest" and command[1].endswith("_and_the_case_replays")
    path = pathlib.Path(variable.removeprefix("TILESIM_REPLAY="))
    with pytest.raises(tilesim.FuzzError, match=r"the first is \[0, 0\]: 100, not 0"):
        fuzz(space, replay=path)
    assert fuzz(space, lambda x: 2 * x + 100, replay=path).cases[0].config["dtype"] is np.float32
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(ValueError, match="needs a newer tilesim"):
        fuzz(space, replay=path)


def test_an_interrupted_run_repeats_no_case(capsys):
    class Counting(concurrent.futures.ThreadPoolExecutor):
        left = 6

        def submit(self, *task):
            self.left -= 1
            if self.left < 0:
                raise KeyboardInterrupt
            return super().submit(*task)

    with Counting(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            fuzz({"n": range(9)}, executor=executor)
        assert "3 cases: 3 passed" in capsys.readouterr().err
        executor.left = 6
        assert fuzz({"n": range(9)}, executor=executor).counts["passed"] == 9
    assert not pathlib.Path("tilesim-fuzz").exists()


def test_a_case_saved_in_version_1_replays():
    stored = pathlib.Path(__file__).parents[2] / "stored" / "fuzz-case-1.json"
    with pytest.raises(tilesim.FuzzError, match="result 0 differs") as caught:
        fuzz({"n": range(100)}, replay=stored)
    assert caught.value.report.cases[0].config == {"n": 38}
    with pytest.raises(tilesim.FuzzError, match="no kernel ran"):
        fuzz({"n": range(100)}, build=lambda _: (lambda x: 2 * x, (TILE,)), replay=stored)


def test_each_result_has_the_tolerance_of_its_own_type():
    ends = {
        (("float32", 1.2), ("float8_e4m3fn", 1)): "result 0",
        (("float8_e4m3fn", 1), ("float32", 1.2)): "result 1",
        (("bfloat16", 1), ("float32", 1.01)): "result 1",
        (("float8_e4m3fn", 1.1), ("float32", 1)): "",
        (("float8_e4m3fn", 1.1), ("int32", 1)): "",
        (("float4_e2m1fn", 0),): "result 0",
    }

    def build(config):
        scaled = lambda y: [(y * factor).astype(dtype) for dtype, factor in config["results"]]
        return lambda x: scaled(tpu_double(x)), (jnp.ones_like(TILE),)

    reference = lambda x, config: [2 * x] * len(config["results"])
    report = fuzz({"results": list(ends)}, reference, build, check=False)
    assert {case.config["results"]: case.cause[:8] for case in report.cases} == ends


@pytest.mark.parametrize("space", [{}, {"n": []}, {"n": strategies.nothing()}])
def test_an_empty_space_is_an_error(space):
    with pytest.raises(ValueError, match="the space is empty"):
        fuzz(space)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"n": [-3]}}, "every config was refused"),
        ({"reference": lambda x: 1 // 0}, "the reference raised ZeroDivisionError"),
        ({"build": lambda _: (lambda x: 2 * x, (TILE,))}, "no kernel ran"),
    ],
)
def test_a_run_that_tests_nothing_is_no_pass(options, message):
    with pytest.raises(tilesim.FuzzError, match=message):
        fuzz(**{"space": {"n": [0]}, **options}, check=False)


# The checks follow JAX 0.11.2, and these rules have other words in later versions.
REWORDED = {
    "async_copy: swizzle-width for ValueError: Async copies with swizzle=<Swizzling": (0, 12, 1),
    "tmem_ref: tmem-reshaped-load for ValueError: TMEM reshape not allowed.": (0, 12, 1),
    "tcgen05_mma: mma-partial-tile for ValueError: Input shape (#, #) has tiled": (0, 12, 2),
    "block_spec: last-two-dimensions for ValueError: The Pallas TPU lowering": (0, 12, 2),
}


@pytest.mark.every_jax
@pytest.mark.skipif(jax.__version__ == "0.11.1", reason="the oracle needs JAX 0.11.2 or later")
def test_our_checks_agree_with_those_of_jax():
    command = pathlib.Path(sys.executable).with_name("tilesim")
    arguments = ["fuzz", "--differential", "--cases", "200", "--json"]
    report = json.loads(subprocess.run([command, *arguments], stdout=subprocess.PIPE).stdout)
    reworded = tuple(cause for cause, since in REWORDED.items() if jax.__version_info__ >= since)
    assert not [it["cause"] for it in report["failures"] if not it["cause"].startswith(reworded)]
    assert report["counts"]["passed"] > 100 and report["counts"]["refused"] > 20
