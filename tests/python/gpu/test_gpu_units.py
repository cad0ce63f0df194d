"""TMA and `tcgen05` through Pallas, on small integers so that NumPy's answer is exact."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import like, plain_kernel

import tilesim


def integers(seed, shape, dtype):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def swizzled(shape, dtype, swizzle):
    tiling = plgpu.TilingTransform((8, swizzle // np.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzle_permutes_16_byte_chunks_by_the_128_byte_line(swizzle):
    x = np.arange(32 * swizzle // 4, dtype=np.int32).reshape(32, -1)

    def body(ctx, x_ref, out_ref, scratch):
        stage, landed = scratch
        ctx.async_copy(src_ref=x_ref, dst_ref=stage, swizzle=swizzle, barrier=landed)
        landed.wait()
        ctx.async_copy(src_ref=stage, dst_ref=out_ref)
        ctx.await_async_copy(0)

    with tilesim.emulate("h100"):
        raw = np.asarray(plain_kernel(body, x, x, (like(x), mgpu.Barrier(1)))(x))
    chunk = np.arange(x.size // 4)
    expected = x.reshape(-1, 4)[chunk ^ (chunk // 8 % (swizzle // 16))]
    np.testing.assert_array_equal(raw.reshape(-1, 4), expected)


def test_copies_are_clipped_on_both_sides():
    x = integers(0, (40, 96), np.float32)

    def body(x_ref, padded_ref, clipped_ref, stage, landed):
        window = (pl.ds(lax.axis_index("row") * 32, 32), pl.ds(lax.axis_index("column") * 64, 64))
        plgpu.copy_gmem_to_smem(x_ref.at[window], stage, landed, oob_mode=plgpu.OOBFillMode.ZEROS)
        plgpu.barrier_wait(landed)
        plgpu.copy_smem_to_gmem(stage, padded_ref.at[window])
        plgpu.copy_smem_to_gmem(stage, clipped_ref.at[window])
        plgpu.wait_smem_to_gmem(0)

    with tilesim.emulate("h100"):
        padded, clipped = plgpu.kernel(
            body,
            out_type=(jax.ShapeDtypeStruct((64, 128), x.dtype), like(x)),
            grid=(2, 2),
            grid_names=("row", "column"),
            scratch_types=[plgpu.SMEM((32, 64), x.dtype), plgpu.Barrier()],
        )(x)
    np.testing.assert_array_equal(padded, np.pad(x, ((0, 24), (0, 32))))
    np.testing.assert_array_equal(clipped, x)


def tcgen05_product(a, b, acc_dtype, *, swizzle, blocks, lhs_in_tmem, transpose_a, transpose_b):
    """Each of `blocks` blocks has its share of A's rows and of B's columns."""
    (m, k), n = a.shape, b.shape[1]
    a, b = np.stack(np.split(a, blocks)), np.stack(np.split(b, blocks, axis=1))
    a, b = (x.swapaxes(1, 2) if flip else x for x, flip in ((a, transpose_a), (b, transpose_b)))
    paired = blocks == 2

    def body(a_ref, b_ref, out_ref, a_smem, b_smem, stage, acc, a_tmem, landed, done, ready):
        block = lax.axis_index("pair")
        plgpu.copy_gmem_to_smem(a_ref.at[block], a_smem, landed)
        plgpu.copy_gmem_to_smem(b_ref.at[block], b_smem, landed)
        plgpu.barrier_wait(landed)
        lhs = a_smem.transpose((1, 0)) if transpose_a else a_smem
        if lhs_in_tmem:
            plgpu.async_store_tmem(a_tmem, plgpu.load(a_smem, layout=plgpu.Layout.TCGEN05))
            plgpu.commit_tmem()
            lhs = a_tmem
        plgpu.barrier_arrive(ready)
        plgpu.barrier_wait(ready)

        @pl.when(block == 0)
        def _():
            rhs = b_smem.transpose((1, 0)) if transpose_b else b_smem
            axis = "pair" if paired else None
            plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis=axis)

        plgpu.barrier_wait(done)
        stage[...] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(stage, out_ref.at[block])
        plgpu.wait_smem_to_gmem(0)

    ready = plgpu.Barrier(orders_tensor_core=True)
    if paired:
        ready = plgpu.ClusterBarrier(collective_axes=("pair",), orders_tensor_core=True)
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((blocks, m // blocks, n), acc_dtype),
        cluster=(blocks,),
        cluster_names=("pair",),
        scratch_types=[
            swizzled(a.shape[1:], a.dtype, swizzle),
            swizzled(b.shape[1:], b.dtype, swizzle),
            swizzled((m // blocks, n), acc_dtype, 128),
            plgpu.TMEM((m // blocks, n), acc_dtype, packed=False, collective=paired),
            plgpu.TMEM((128, k), a.dtype, packed=True, collective=paired),
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(orders_tensor_core=True),
            ready,
        ],
    )(a, b).reshape(m, n)


@pytest.mark.parametrize(
    ("m", "dtype", "acc_dtype", "options"),
    [
        (128, jnp.float16, jnp.float32, {}),
        (128, jnp.float16, jnp.float16, {}),
        (128, jnp.bfloat16, jnp.float32, {"swizzle": 64, "transpose_a": True}),
        (128, jnp.bfloat16, jnp.float32, {"swizzle": 32, "transpose_b": True}),
        (128, jnp.float16, jnp.float32, {"lhs_in_tmem": True}),
        (128, ml_dtypes.float8_e4m3fn, jnp.float32, {"transpose_b": True}),
        (128, jnp.int8, jnp.int32, {"swizzle": 64}),
        (64, jnp.float16, jnp.float32, {}),
        (256, jnp.float16, jnp.float32, {"blocks": 2}),
        (256, jnp.float16, jnp.float32, {"blocks": 2, "lhs_in_tmem": True}),
        (128, jnp.float16, jnp.float32, {"blocks": 2, "transpose_b": True}),
    ],
)
def test_tcgen05_mma(m, dtype, acc_dtype, options):
    a, b = integers(1, (m, 128), dtype), integers(2, (128, 128), dtype)
    flags = dict.fromkeys(("lhs_in_tmem", "transpose_a", "transpose_b"), False)
    with tilesim.emulate("b200"):
        product = tcgen05_product(
            a, b, acc_dtype, **{"swizzle": 128, "blocks": 1, **flags, **options}
        )
    np.testing.assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32))
