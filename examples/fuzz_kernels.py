"""Fuzzes two kernels that are right for nearly all configs, and finds where each breaks.

python examples/fuzz_kernels.py [gpu | tpu]
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import tilesim

Built = tuple[Callable[..., Any], tuple[np.ndarray, ...]]


def pipelined_sum(config: dict[str, int]) -> Built:
    """Adds up `steps` rows, which a producer loads into a ring of `stages` buffers."""
    steps, stages, width = config["steps"], config["stages"], config["width"]

    def body(x_ref: Any, out_ref: Any, ring: Any, full: Any, free: Any) -> None:
        @pl.when(jax.lax.axis_index("role") == 0)
        def _producer() -> None:
            @pl.loop(0, steps)
            def _(step: Any) -> None:
                slot = jax.lax.rem(step, stages)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                plgpu.copy_gmem_to_smem(x_ref.at[step], ring.at[slot], full.at[slot])

            # The bug: a slot that was never filled is never freed.
            pl.loop(0, stages)(lambda slot: plgpu.barrier_wait(free.at[slot]))

        @pl.when(jax.lax.axis_index("role") == 1)
        def _consumer() -> None:
            def add(step: Any, total: Any) -> Any:
                slot = jax.lax.rem(step, stages)
                plgpu.barrier_wait(full.at[slot])
                total += ring[slot]
                plgpu.commit_smem()
                plgpu.barrier_arrive(free.at[slot])
                return total

            out_ref[...] = jax.lax.fori_loop(0, steps, add, jnp.zeros(width, jnp.float32))

    barriers = plgpu.Barrier(num_barriers=stages)
    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((width,), jnp.float32),
        scratch_types=[plgpu.SMEM((stages, width), jnp.float32), barriers, barriers],
        num_threads=2,
        thread_name="role",
    )
    return kernel, (np.random.default_rng(0).random((steps, width), np.float32),)


def column_mean(config: dict[str, int]) -> Built:
    """The mean of each column, over blocks of rows."""
    rows, block, columns = config["rows"], config["block"], config["columns"]
    steps = pl.cdiv(rows, block)

    def body(x_ref: Any, out_ref: Any) -> None:
        row = pl.program_id(0) * block + jax.lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
        part = jnp.where(row < rows, x_ref[...], 0).sum(axis=0, keepdims=True)
        # The bug: a ragged last block counts as a whole one.
        out_ref[...] = jnp.where(pl.program_id(0) == 0, 0, out_ref[...]) + part / (steps * block)

    kernel = pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((1, columns), jnp.float32),
        grid=(steps,),
        in_specs=[pl.BlockSpec((block, columns), lambda step: (step, 0))],
        out_specs=pl.BlockSpec((1, columns), lambda _: (0, 0)),
    )
    return kernel, (np.random.default_rng(0).random((rows, columns), np.float32),)


def fuzz_gpu() -> tilesim.FuzzReport:
    """Of 1,200 configs, 30 have fewer steps than stages."""
    space = {"steps": range(1, 101), "stages": range(1, 7), "width": [128, 256]}
    return tilesim.fuzz(pipelined_sum, space, lambda x: x.sum(0), "h100", cases=40, check=False)


def fuzz_tpu() -> tilesim.FuzzReport:
    """Of 1,224 configs, 42 have a ragged last block."""
    space = {
        "rows": [*range(32, 2081, 32), 200, 1000, 2100],
        "block": [8, 16, 32],
        "columns": range(128, 769, 128),
    }
    mean = lambda x: x.mean(0, keepdims=True)
    return tilesim.fuzz(column_mean, space, mean, "tpu-v5e", cases=40, check=False)


if __name__ == "__main__":
    for name, search in {"gpu": fuzz_gpu, "tpu": fuzz_tpu}.items():
        if sys.argv[1:] in ([], [name]):
            print(search(), end="\n\n")
