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
from jax.experimental.pallas.ops.gpu import attention_mgpu, ragged_dot_mgpu
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper
from jax.experimental.pallas.ops.gpu import hopper_mixed_type_matmul_mgpu as mixed

import tilesim

pytestmark = pytest.mark.every_jax

RECORDED = pathlib.Path(__file__).parents[1] / "data" / "h100_outputs.npz"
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


def shipped_mixed_matmul(dtype):
    config = mixed.TuningConfig(64, 64, 128, 2)
    kernel = functools.partial(mixed.mixed_matmul_kernel, out_dtype=dtype, config=config)
    return kernel, (sample(7, (128, 512), np.int8), sample(8, (512, 256), dtype))


def shipped_ragged_dot(sizes):
    def kernel(lhs, rhs, group_sizes):
        blocks = dict(block_m=64, block_n=64, block_k=64, max_concurrent_steps=2, grid_block_n=1)
        return ragged_dot_mgpu.ragged_dot(lhs, rhs, group_sizes=group_sizes, **blocks)

    lhs, rhs = sample(9, (sum(sizes), 256), F16), sample(10, (len(sizes), 256, 256), F16)
    return kernel, (lhs, rhs, np.array(sizes, np.int32))


def shipped_attention(dtype, causal, head_dim, backward=False):
    blocks = dict(block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64)
    config = attention_mgpu.TuningConfig(64, 64, 2, causal=causal, **(blocks if backward else {}))
    inputs = [(sample(11 + i, (1, 256, 2, head_dim), F32) / 4).astype(dtype) for i in range(4)]

    def kernel(q, k, v, cotangent):
        attend = lambda *qkv: attention_mgpu.attention(*qkv, config)
        return jnp.stack(jax.vjp(attend, q, k, v)[1](cotangent)) if backward else attend(q, k, v)

    return kernel, inputs


def rowwise(function, out_dtype=F32, approx_math=False, spread=1):
    """Applies `function` to 64 x 128 tiles in the tensor core's register layout."""

    def body(x, out, staging):
        rows = pl.ds(jax.lax.axis_index("tile") * 64, 64)
        tile = plgpu.load(x.at[rows], layout=plgpu.Layout.WGMMA, optimized=False)
        # The recording stored directly, which JAX 0.12 refuses for the narrow types.
        staging[...] = function(tile).astype(out_dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.at[rows])
        plgpu.wait_smem_to_gmem(0)

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((128, 128), out_dtype),
        grid=(2,),
        grid_names=("tile",),
        scratch_types=[swizzled((64, 128), out_dtype, 128)],
        compiler_params=plgpu.CompilerParams(approx_math=approx_math),
    )
    return kernel, (sample(3, (128, 128), F32, spread),)


def along_rows(reduced):
    return jax.lax.broadcast_in_dim(reduced, (64, 128), (0,))


def softmax(x):
    weights = jnp.exp(x - along_rows(x.max(axis=1)))
    return weights / along_rows(weights.sum(axis=1))


def rms_norm(x):
    return x * along_rows(jax.lax.rsqrt((x * x).sum(axis=1) / 128 + 1e-6))


case = functools.partial
CASES = {
    "wgmma_bf16": case(wgmma_chain, BF16, F32, 128),
    "wgmma_f16_swizzle64": case(wgmma_chain, F16, F32, 64),
    "wgmma_f16_acc_f16": case(wgmma_chain, F16, F16, 128),
    "wgmma_tf32": case(wgmma_chain, F32, F32, 128, k=128),
    "wgmma_e4m3": case(wgmma_chain, jnp.float8_e4m3fn, F32, 128),
    "wgmma_int8": case(wgmma_chain, np.int8, np.int32, 128),
    "wgmma_bf16_registers": case(wgmma_chain, BF16, F32, 128, lhs_in_registers=True),
    "softmax": case(rowwise, softmax),
    "softmax_approx": case(rowwise, softmax, approx_math=True),
    "rms_norm": case(rowwise, rms_norm),
    "row_sum": case(rowwise, lambda x: along_rows(x.sum(axis=1)), spread=8),
    "tanh": case(rowwise, jnp.tanh),
    "multiply_add": case(rowwise, lambda x: x * x + x),
    "to_e4m3": case(rowwise, lambda x: x, jnp.float8_e4m3fn, spread=10),
    "to_bf16": case(rowwise, lambda x: x, BF16, spread=10),
    "ragged_edge_f16": case(ragged_edge, F16, 128),
    "matmul_f16": case(shipped_matmul, F16),
    "matmul_bf16_cluster_m": case(shipped_matmul, BF16, hopper.MatmulDimension.M),
    "mixed_matmul_bf16": case(shipped_mixed_matmul, BF16),
    "ragged_dot": case(shipped_ragged_dot, (70, 0, 133, 53)),
    "attention_f16": case(shipped_attention, F16, False, 64),
    "attention_f16_causal": case(shipped_attention, F16, True, 128),
    "attention_f16_backward": case(shipped_attention, F16, False, 64, backward=True),
}


@pytest.mark.filterwarnings("ignore:.*relies on an earlier `wgmma`")
@pytest.mark.parametrize("name", CASES)
def test_has_the_chips_bits(name):
    if jax.__version__ == "0.11.1" and name.startswith(("softmax", "rms", "row_sum", "attention")):
        pytest.skip("this version adds up a row in another order than the recorded one")
    with tilesim.emulate("h100"):
        kernel, inputs = CASES[name]()
        result = np.asarray(jax.jit(kernel)(*inputs))
    with np.load(RECORDED) as recorded:
        bits = result.view(f"u{result.dtype.itemsize}")
        np.testing.assert_array_equal(bits, recorded[name], strict=True)
