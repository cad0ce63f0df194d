"""A Hopper kernel that adds two vectors, and hangs. docs/guides/debugging.md finds out why."""

from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu


def add(x_gmem: Any, y_gmem: Any, out: Any, x: Any, y: Any, loaded: Any) -> None:
    plgpu.copy_gmem_to_smem(x_gmem, x, loaded)
    plgpu.barrier_wait(loaded)
    plgpu.copy_gmem_to_smem(y_gmem, y, loaded)
    out[...] = x[...] + y[...]


X = np.arange(128, dtype=np.float32)
STAGE = plgpu.SMEM(X.shape, X.dtype)
kernel = plgpu.kernel(
    add, out_type=jax.typeof(X), scratch_types=[STAGE, STAGE, plgpu.Barrier(num_arrivals=2)]
)

if __name__ == "__main__":
    print(kernel(X, X)[:4])
