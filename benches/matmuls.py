"""Times JAX's shipped matmuls under tilesim, each beside a float32 jnp.matmul of the same size.

Times are the best of several warm calls. Memory is how far the process's peak grows, from a state
in which JAX has already traced, lowered and compiled the same kernel for an executor that does
nothing, and has run the float32 matmul. Each workload has its own process.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper
from jax.experimental.pallas.ops.tpu import matmul as tpu

import tilesim


@dataclasses.dataclass(frozen=True)
class Workload:
    target: str
    dtype: Any
    tolerance: float
    matmul: Callable[[jax.Array, jax.Array], jax.Array]


def _blackwell(collective: bool) -> Workload:
    config = blackwell.TuningConfig(128, 128, 64, 4, collective)
    matmul = functools.partial(blackwell.matmul_kernel, config=config)
    return Workload("b200", jnp.float16, 1e-3, matmul)


WORKLOADS = {
    "tpu_matmul": Workload(
        "tpu-v5e",
        jnp.bfloat16,
        8e-3,
        functools.partial(tpu.matmul, block_shape=(256, 256), block_k=256),
    ),
    "hopper_matmul": Workload(
        "h100",
        jnp.float16,
        1e-3,
        functools.partial(hopper.matmul, c=None, config=hopper.TuningConfig(128, 128, 64, 4)),
    ),
    "blackwell_matmul": _blackwell(collective=False),
    "blackwell_matmul_collective": _blackwell(collective=True),
}


def _seconds(function: Callable[..., jax.Array], *args: jax.Array) -> float:
    start = time.perf_counter()
    function(*args).block_until_ready()
    return time.perf_counter() - start


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def _measure(name: str, size: int, repeats: int) -> str:
    workload = WORKLOADS[name]
    values = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    narrow = [jnp.asarray(x.astype(workload.dtype)) for x in values]
    wide = [x.astype(jnp.float32) for x in narrow]
    plain = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    kernel = jax.jit(workload.matmul)

    expected = np.asarray(plain(*wide))
    with (
        mock.patch.object(tilesim.Run, "_prepare", return_value=lambda *_: None),
        tilesim.emulate(workload.target),
    ):
        kernel(*narrow)
    jax_alone = _peak_megabytes()

    with tilesim.emulate(workload.target):
        result = kernel(*narrow).block_until_ready()
        emulated = min(_seconds(kernel, *narrow) for _ in range(repeats))
    memory = _peak_megabytes() - jax_alone
    with tilesim.emulate(workload.target, checks="off"):
        kernel(*narrow)
        unchecked = min(_seconds(kernel, *narrow) for _ in range(repeats))
    yardstick = min(_seconds(plain, *wide) for _ in range(5 * repeats))

    error = np.abs(np.asarray(result, np.float32) - expected).max() / np.abs(expected).max()
    if not error <= workload.tolerance:
        raise AssertionError(f"{name} is wrong: its error is {error:.1e}")
    return (
        f"| `{name}` | {emulated * 1e3:.0f} ms | {yardstick * 1e3:.1f} ms "
        f"| {emulated / yardstick:.1f} | {emulated / unchecked:.1f} "
        f"| {memory:.0f} MB | {error:.1e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join(WORKLOADS)}")
    parser.add_argument("--size", type=int, default=1024, help="M, N and K (default: 1024)")
    parser.add_argument("--repeats", type=int, default=5, help="warm calls (default: 5)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print("| Workload | tilesim | f32 matmul | Ratio | Checks on ÷ off | Memory | Error |")
    print("| --- | --- | --- | --- | --- | --- | --- |", flush=True)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in options.names or WORKLOADS:
            print(pool.submit(_measure, name, options.size, options.repeats).result(), flush=True)


if __name__ == "__main__":
    main()
