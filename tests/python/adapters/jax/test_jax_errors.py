"""Faulty GPU kernels raise JAX's own errors, with no GPU, and their corrected twins run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from small_kernels import plain_kernel

import tilesim

pytestmark = pytest.mark.every_jax


def swizzled_copy(x, columns):
    tile = jax.ShapeDtypeStruct((64, columns), x.dtype)

    def body(ctx, source, out, scratch):
        smem, barrier = scratch
        window = (mgpu.ds(0, 64), mgpu.ds(0, columns))
        ctx.async_copy(
            src_ref=source, dst_ref=smem, gmem_slice=window, swizzle=128, barrier=barrier
        )
        barrier.wait()
        ctx.async_copy(src_ref=smem, dst_ref=out, swizzle=128)
        ctx.await_async_copy(0)

    scratch = (tile, mgpu.Barrier(arrival_count=1))
    return plain_kernel(body, x, tile, scratch)(x)


SQUARE = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)


def test_swizzled_copy_wider_than_its_swizzle():
    message = "Async copies with swizzle=.*128.* require the last dimension .* but got 64 elements"
    with pytest.raises(ValueError, match=message), tilesim.emulate("h100"):
        swizzled_copy(SQUARE, columns=64)


def test_swizzled_copy_as_wide_as_its_swizzle():
    with tilesim.emulate("h100"):
        result = swizzled_copy(SQUARE, columns=32)
    np.testing.assert_array_equal(result, SQUARE[:64, :32])


def splat_store(size):
    def body(ctx, out, scratch):
        mgpu.FragmentedArray.splat(mgpu.c(2.5, ir.F32Type.get()), (size,)).store_untiled(out)

    out = jax.ShapeDtypeStruct((size,), jnp.float32)
    return plain_kernel(body, (), out)()


def test_splat_store_of_100_elements():
    message = "Arrays with the splat layout can only be stored when they have a single element"
    with pytest.raises(NotImplementedError, match=message), tilesim.emulate("h100"):
        splat_store(100)


def test_splat_store_of_128_elements():
    with tilesim.emulate("h100"):
        result = splat_store(128)
    np.testing.assert_array_equal(result, np.full(128, 2.5))


def mma_from_tmem(a, b, transpose):
    def body(a_gmem, b_gmem, out, a_tmem, b_smem, acc, landed, done):
        plgpu.copy_gmem_to_smem(b_gmem, b_smem, landed)
        rows = plgpu.load(a_gmem, layout=plgpu.Layout.TCGEN05, optimized=False)
        plgpu.async_store_tmem(a_tmem, rows)
        plgpu.commit_tmem()
        plgpu.barrier_wait(landed)
        lhs = a_tmem.transpose((1, 0)) if transpose else a_tmem
        plgpu.tcgen05_mma(acc, lhs, b_smem, done, accumulate=False)
        plgpu.barrier_wait(done)
        out[...] = plgpu.async_load_tmem(acc, layout=plgpu.Layout.TCGEN05)
        plgpu.wait_load_tmem()

    swizzle = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    scratch = [
        plgpu.TMEM(a.shape, a.dtype, packed=True),
        plgpu.SMEM(b.shape, b.dtype, transforms=swizzle),
        plgpu.TMEM((128, 128), jnp.float32),
        plgpu.Barrier(),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    out_type = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    return plgpu.kernel(body, out_type=out_type, scratch_types=scratch)(a, b)


# Small integers, whose products sum exactly.
A, B = np.random.default_rng(0).integers(-8, 8, (2, 128, 128)).astype(np.float16)


def test_transposed_tmem_operand():
    # Some versions of JAX meet the operand first in a check of all its transforms.
    message = "Unsupported transforms for .*TransposeTransform|TMEM transpose not allowed"
    with pytest.raises((NotImplementedError, ValueError), match=message), tilesim.emulate("b200"):
        mma_from_tmem(A, B, transpose=True)


def test_tmem_operand_transposed_beforehand():
    with tilesim.emulate("b200"):
        result = mma_from_tmem(A.T, B, transpose=False)
    np.testing.assert_array_equal(result, A.T.astype(np.float32) @ B.astype(np.float32))
