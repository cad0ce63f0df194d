"""Whole kernels against the bits that they gave on a chip.

data/h100_outputs.npz was recorded on an NVIDIA H100 80GB HBM3 (driver 580.178.04) with JAX 0.11.2.
"""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper

import tilesim

pytestmark = pytest.mark.every_jax

RECORDED = pathlib.Path(__file__).parent / "data" / "h100_outputs.npz"
F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32


def sample(seed, shape, dtype, spread=0):
    """Normal values, each scaled by 2**k with |k| <= spread."""
    rng = np.random.RandomState(seed)
    if np.issubdtype(dtype, np.integer):
        return rng.randint(-128, 128, shape).astype(dtype)
    values = np.ldexp(rng.standard_normal(shape), rng.randint(-spread, spread + 1, shape))
    return values.astype(F32).astype(dtype)


def swizzled(shape, dtype, swizzle):
    tiling = (8, swizzle // np.dtype(dtype).itemsize)
    transforms = (plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def wgmma_chain(dtype, acc_dtype, swizzle, lhs_in_registers=False, m=128, n=64, k=256):
    """The raw accumulator after a chain of tensor-core instructions."""

    def body(a, b, out, a_smem, b_smem, landed, staging=None):
        plgpu.copy_gmem_to_smem(a, a_smem, landed)
        plgpu.copy_gmem_to_smem(b, b_smem, landed)
        plgpu.barrier_wait(landed)

        def multiply(acc):
            lhs = plgpu.layout_cast(a_smem[...], plgpu.Layout.WGMMA) if lhs_in_registers else a_smem
            plgpu.wgmma(acc, lhs, b_smem.T)
            return acc[...]

        product = pl.run_scoped(multiply, plgpu.ACC((m, n), acc_dtype))
        if staging is None:
            out[...] = product
        else:
            staging[...] = product
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, out)
            plgpu.wait_smem_to_gmem(0)

    scratch = [swizzled(shape, dtype, swizzle) for shape in [(m, k), (n, k)]]
    scratch.append(plgpu.Barrier(num_arrivals=2))
    # From 0.12 on, JAX refuses a plain store to GMEM unless each of its instructions fills whole
    # 32-byte sectors. In the accumulator's layout one instruction covers 8 elements of a row, which
    # in float16 is half a sector. The recording stored directly; this moves the same bits by TMA.
    if acc_dtype == F16:
        scratch.append(swizzled((m, n), acc_dtype, 128))
    out_type = jax.ShapeDtypeStruct((m, n), acc_dtype)
    kernel = plgpu.kernel(body, out_type=out_type, scratch_types=scratch)
    return kernel, (sample(1, (m, k), dtype, 2), sample(2, (n, k), dtype, 2))


def ragged_edge(dtype, swizzle):
    """A copy whose window hangs over the array's last row."""
    columns = swizzle // np.dtype(dtype).itemsize * 2

    def body(x, out, tile, landed):
        rows = pl.ds(jax.lax.axis_index("tile") * 64, 64)
        plgpu.copy_gmem_to_smem(x.at[rows], tile, landed)
        plgpu.barrier_wait(landed)
        plgpu.copy_smem_to_gmem(tile, out.at[rows])
        plgpu.wait_smem_to_gmem(0)

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((128, columns), dtype),
        grid=(2,),
        grid_names=("tile",),
        scratch_types=[swizzled((64, columns), dtype, swizzle), plgpu.Barrier()],
    )
    return kernel, (sample(4, (88, columns), dtype),)


def shipped_matmul(dtype, cluster=None, k=1024):
    config = hopper.TuningConfig(64, 64, 64, 4, cluster_dimension=cluster)
    inputs = sample(5, (256, k), dtype), sample(6, (k, 256), dtype)
    return lambda a, b: hopper.matmul(a, b, None, config), inputs


case = functools.partial
CASES = {
    "wgmma_bf16": case(wgmma_chain, BF16, F32, 128),
    "wgmma_f16_swizzle64": case(wgmma_chain, F16, F32, 64),
    "wgmma_f16_acc_f16": case(wgmma_chain, F16, F16, 128),
    "wgmma_tf32": case(wgmma_chain, F32, F32, 128, k=128),
    "wgmma_e4m3": case(wgmma_chain, jnp.float8_e4m3fn, F32, 128),
    "wgmma_int8": case(wgmma_chain, np.int8, np.int32, 128),
    "wgmma_bf16_registers": case(wgmma_chain, BF16, F32, 128, lhs_in_registers=True),
    "ragged_edge_f16": case(ragged_edge, F16, 128),
    "matmul_f16": case(shipped_matmul, F16),
    "matmul_bf16_cluster_m": case(shipped_matmul, BF16, hopper.MatmulDimension.M),
}


@pytest.mark.parametrize("name", CASES)
def test_has_the_chips_bits(name):
    with tilesim.emulate("h100"):
        kernel, inputs = CASES[name]()
        result = np.asarray(jax.jit(kernel)(*inputs))
    with np.load(RECORDED) as recorded:
        bits = result.view(f"u{result.dtype.itemsize}")
        np.testing.assert_array_equal(bits, recorded[name], strict=True)
