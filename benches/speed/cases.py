"""What is timed: the workloads of the tests, and some of their kernels at ten times the size."""

import dataclasses
import functools
import pathlib
import runpy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_TESTS = pathlib.Path(__file__).resolve().parents[2] / "tests" / "python"
WORKLOADS: dict[str, Any] = runpy.run_path(str(_TESTS / "workloads.py"))["WORKLOADS"]

Shapes = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Grown:
    target: str
    kernel: Callable[..., jax.Array]
    dtype: Any
    small: Shapes
    large: Shapes
    work: float
    """That of the large case, in multiples of the small one's."""
    has_wide_grid: bool

    def inputs(self, shapes: Shapes) -> list[jax.Array]:
        # Repeating a short run keeps large temporaries out of the peak of memory.
        values = np.random.default_rng(0).standard_normal(100_003).astype(self.dtype)
        return [jax.device_put(np.resize(values, shape)) for shape in shapes]


def _matmul(name: str, m: int, n: int, k: int) -> Grown:
    workload = WORKLOADS[name]
    dtype = jax.numpy.bfloat16 if workload.target.startswith("tpu") else np.float16
    small, large = ((1024, 1024),) * 2, ((m, k), (k, n))
    return Grown(workload.target, workload.fn, dtype, small, large, m * n * k / 1024**3, m > 1024)


def _tpu_blocks(x: jax.Array) -> jax.Array:
    def double(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = 2 * x_ref[...]

    block = pl.BlockSpec((None, 1, 128), lambda i: (i, 0, 0))
    call = pl.pallas_call(double, jax.typeof(x), grid=(len(x),), in_specs=[block], out_specs=block)
    out: jax.Array = call(x)
    return out


def _gpu_blocks(x: jax.Array) -> jax.Array:
    def double(x_ref: Any, out_ref: Any) -> None:
        block = jax.lax.axis_index("block")
        out_ref[block] = 2 * x_ref[block]

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    out: jax.Array = plgpu.kernel(double, out_type=like, grid=(len(x),), grid_names=("block",))(x)
    return out


_blocks = functools.partial(
    Grown,
    dtype=np.float32,
    small=((10_000, 1, 128),),
    large=((100_000, 1, 128),),
    work=10,
    has_wide_grid=True,
)

GROWN = {
    "Hopper matmul, 4096 x 4096 x 640": _matmul("hopper_matmul", 4096, 4096, 640),
    "Blackwell matmul, 4096 x 4096 x 640": _matmul("blackwell_matmul", 4096, 4096, 640),
    # Its blocks have a depth of 256.
    "TPU matmul, 4096 x 4096 x 768": _matmul("tpu_matmul", 4096, 4096, 768),
    "Hopper matmul, K = 10240": _matmul("hopper_matmul", 1024, 1024, 10240),
    "Blackwell matmul, K = 10240": _matmul("blackwell_matmul", 1024, 1024, 10240),
    "TPU matmul, K = 10240": _matmul("tpu_matmul", 1024, 1024, 10240),
    "100,000 GPU blocks": _blocks("h100", _gpu_blocks),
    "100,000 TPU grid steps": _blocks("tpu-v5e", _tpu_blocks),
}
