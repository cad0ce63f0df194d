"""Runs the Blackwell matmul that ships with JAX, unmodified, and compares it with jnp.matmul."""

import sys
import time

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell

import tilesim

SIZE = 1024
TOLERANCE = 1e-3  # Rounding the result to float16 alone can cost half of this.


def main() -> int:
    a, b = jax.random.normal(jax.random.key(0), (2, SIZE, SIZE), jnp.float16)
    config = blackwell.TuningConfig(
        tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4, collective=False
    )
    matmul = jax.jit(lambda a, b: blackwell.matmul_kernel(a, b, config))

    start = time.perf_counter()
    with tilesim.emulate("b200") as run:
        result = matmul(a, b)
    seconds = time.perf_counter() - start

    expected = jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
    error = float(jnp.abs(result - expected).max() / jnp.abs(expected).max())
    agrees = error <= TOLERANCE
    print(f"JAX's Blackwell matmul, {SIZE} x {SIZE} x {SIZE} in float16, on an emulated B200")
    print(f"  {seconds:.1f} s with JAX's tracing and lowering, {len(run.findings)} findings")
    print(f"  largest difference from jnp.matmul: {error:.1e} of the largest element")
    print(f"  {'agrees' if agrees else 'DISAGREES'} (tolerance {TOLERANCE:.0e})")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
