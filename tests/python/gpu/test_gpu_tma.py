"""TMA's reductions and im2col loads through Mosaic GPU."""

import jax
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu
from small_kernels import like, plain_kernel

import tilesim


@pytest.mark.parametrize(
    ("op", "reference"), [("add", np.add), ("smin", np.minimum), ("xor", np.bitwise_xor)]
)
def test_a_store_reduces_into_global_memory(op, reference):
    x = np.random.default_rng(0).integers(-99, 99, (2, 8, 32), np.int32)

    def body(ctx, x_ref, out_ref, scratch):
        stage, landed = scratch
        for index, reduction_op in enumerate([None, op]):
            ctx.async_copy(src_ref=x_ref, dst_ref=stage, gmem_slice=index, barrier=landed)
            landed.wait()
            ctx.async_copy(src_ref=stage, dst_ref=out_ref, reduction_op=reduction_op)
            ctx.await_async_copy(0)

    with tilesim.emulate("h100"):
        out = np.asarray(plain_kernel(body, x, x[0], (like(x[0]), mgpu.Barrier(1)))(x))
    np.testing.assert_array_equal(out, reference(x[0], x[1]))


@pytest.mark.skipif(
    not hasattr(mgpu.LaunchContext, "async_copy_im2col"), reason="this JAX has no im2col copies"
)
def test_an_im2col_load_takes_one_pixel_of_each_window():
    x = np.arange(1, 1 + 2 * 5 * 6 * 8, dtype=np.int32).reshape(2, 5, 6, 8)
    rows = jax.ShapeDtypeStruct((24, 8), x.dtype)

    def body(ctx, x_ref, out_ref, scratch):
        stage, landed = scratch
        ctx.async_copy_im2col(
            src_ref=x_ref,
            dst_ref=stage,
            window_start_bounds=((-1, -1), (0, -2)),
            window_strides=(2, 1),
            start_indices=(0, -1, 0, 0),
            filter_offsets=(0, 2),
            barrier=landed,
        )
        landed.wait()
        ctx.async_copy(src_ref=stage, dst_ref=out_ref)
        ctx.await_async_copy(0)

    with tilesim.emulate("h100"):
        out = np.asarray(plain_kernel(body, x, rows, (rows, mgpu.Barrier(1)))(x))
    padded = np.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)])
    np.testing.assert_array_equal(out, padded[:, 0:5:2, 2:6].reshape(24, 8))
