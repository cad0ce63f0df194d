"""A pipelined Blackwell matmul with a race. docs/guides/debugging.md finds it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

STEPS, STAGES = 4, 2
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def matmul(
    a_gmem: Any, b_gmem: Any, out: Any, a: Any, b: Any, acc: Any, full: Any, used: Any, done: Any
) -> None:
    def fetch(step: int) -> None:
        slot, k = step % STAGES, pl.ds(64 * step, 64)
        plgpu.copy_gmem_to_smem(a_gmem.at[:, k], a.at[slot], full.at[slot])
        plgpu.copy_gmem_to_smem(b_gmem.at[k, :], b.at[slot], full.at[slot])

    for step in range(STAGES):
        fetch(step)
    for step in range(STEPS):
        slot = step % STAGES
        plgpu.barrier_wait(full.at[slot])
        plgpu.tcgen05_mma(acc, a.at[slot], b.at[slot], used.at[slot], accumulate=step > 0)
        if step + STAGES < STEPS:
            fetch(step + STAGES)
    plgpu.tcgen05_commit_arrive(done)
    plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(acc)
    plgpu.wait_load_tmem()


kernel = plgpu.kernel(
    matmul,
    out_type=jax.ShapeDtypeStruct((128, 64), jnp.float32),
    scratch_types=[
        plgpu.SMEM((STAGES, 128, 64), jnp.float16, transforms=SWIZZLED),
        plgpu.SMEM((STAGES, 64, 64), jnp.float16, transforms=SWIZZLED),
        plgpu.TMEM((128, 64), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        plgpu.Barrier(num_barriers=STAGES, orders_tensor_core=True),
        plgpu.Barrier(orders_tensor_core=True),
    ],
)
A = (np.add.outer(np.arange(128) // 8, np.arange(64 * STEPS) // 4) % 9 - 4).astype(np.float16)
B = (np.subtract.outer(np.arange(64 * STEPS), np.arange(64)) // 8 % 5 - 2).astype(np.float16)

if __name__ == "__main__":
    print("right" if np.array_equal(kernel(A, B), np.matmul(A, B, dtype=np.float32)) else "wrong")
