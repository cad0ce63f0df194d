"""`tcgen05` through Pallas, on values for which NumPy's answer is exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import tilesim

E4M3, E8M0, FP4 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu, jnp.float4_e2m1fn
PAIRS = np.array(list(itertools.combinations(range(4), 2)))
N, K = 128, 512


def swizzled(shape, dtype):
    tiling = plgpu.TilingTransform((8, 1024 // jax.dtypes.itemsize_bits(dtype)))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def tiled_scales(scales):
    rows, count = scales.shape
    return scales.reshape(rows // 128, 4, 32, count // 4, 4).transpose(0, 3, 2, 1, 4)


def product(a, b, extras, acc_dtype):
    """Every array has an entry for each block. `extras` are keywords of `tcgen05_mma`."""
    blocks, paired = len(a), len(a) == 2
    axis = "pair" if paired else None
    arrays = [a, b, *(array for array, _ in extras.values())]

    def body(*refs):
        *inputs, out_ref = refs[: len(arrays) + 1]
        stages, tmem, acc, landed, done, ready = refs[len(arrays) + 1 :]
        block = lax.axis_index("pair")
        for ref, stage in zip(inputs, stages, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[block], stage, landed)
        plgpu.barrier_wait(landed)
        plgpu.barrier_arrive(ready)
        plgpu.barrier_wait(ready)

        @pl.when(block == 0)
        def _():
            for name, stage in zip(extras, stages[2:], strict=True):
                copy = plgpu.async_copy_scales_to_tmem
                if name == "a_sparse_metadata":
                    copy = plgpu.async_copy_sparse_metadata_to_tmem
                copy(stage, tmem[name], collective_axis=axis)
            lhs, rhs = stages[0], stages[1].transpose((1, 0))
            plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis=axis, **tmem)

        plgpu.barrier_wait(done)
        out_ref[block] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    def in_tmem(name, array, shape):
        layouts = plgpu.TMEMLayout
        layout = layouts.SCALES_LAYOUT if "scale" in name else layouts.SPARSE_METADATA_LAYOUT
        return plgpu.TMEM(shape, array.dtype, layout=layout, collective=paired)

    ready = plgpu.Barrier(orders_tensor_core=True)
    if paired:
        ready = plgpu.ClusterBarrier(collective_axes=("pair",), orders_tensor_core=True)
    # JAX accepts sparse fp4 under lane semantics only.
    semantics = plgpu.LoweringSemantics.Warpgroup
    if a.dtype == FP4 and "a_sparse_metadata" in extras:
        semantics = plgpu.LoweringSemantics.Lane
    return plgpu.kernel(
        body,
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        out_type=jax.ShapeDtypeStruct((blocks, 128, N), acc_dtype),
        cluster=(blocks,),
        cluster_names=("pair",),
        scratch_types=[
            [swizzled(x.shape[1:], x.dtype) for x in arrays[:2]]
            + [plgpu.SMEM(x.shape[1:], x.dtype) for x in arrays[2:]],
            {name: in_tmem(name, *extra) for name, extra in extras.items()},
            plgpu.TMEM((128, N), acc_dtype, collective=paired),
            plgpu.Barrier(num_arrivals=len(arrays)),
            plgpu.Barrier(orders_tensor_core=True),
            ready,
        ],
    )(*arrays).reshape(-1, N)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "scale_block", "sparse", "blocks"),
    [
        (E4M3, E8M0, 32, False, 1),
        (FP4, E8M0, 32, False, 1),
        (FP4, E4M3, 16, False, 2),
        (jnp.bfloat16, None, None, True, 2),
        (jnp.int8, None, None, True, 1),
        (jnp.float8_e5m2, E8M0, 64, True, 2),
        (FP4, E4M3, 32, True, 1),
    ],
)
def test_scaled_and_sparse_products(dtype, scale_dtype, scale_block, sparse, blocks):
    rng, m, extras = np.random.default_rng(0), 128 * blocks, {}
    a, b = rng.integers(-3, 4, (m, K // 2 if sparse else K)), rng.integers(-3, 4, (N, K))
    whole_a, whole_b = a, b
    if sparse:
        unit = 2 if dtype == FP4 else 1
        places = PAIRS[rng.integers(len(PAIRS), size=(m, K // 4 // unit))]
        whole_a = np.zeros((*places.shape[:2], 4, unit))
        np.put_along_axis(whole_a, places[..., None], a.reshape(*places.shape, unit), axis=2)
        whole_a = whole_a.reshape(m, K)
        # A pair of fp4 elements is placed as a byte is.
        like = jnp.int8 if dtype == FP4 else dtype
        tiled = plgpu.format_tcgen05_sparse_metadata(places.astype(jnp.uint2), like)
        extras["a_sparse_metadata"] = (np.asarray(tiled)[:, None], (128, K // 2 // unit))
    if scale_dtype is not None:
        count = K // scale_block
        of_a, of_b = (2.0 ** rng.integers(-2, 3, (rows, count)) for rows in (m, N))
        whole_a = whole_a * of_a.repeat(scale_block, axis=1)
        whole_b = whole_b * of_b.repeat(scale_block, axis=1)
        for name, scales in ("a_scale", of_a), ("b_scale", np.tile(of_b, (blocks, 1))):
            tiled = tiled_scales(scales).reshape(blocks, 1, -1, 32, 16).astype(scale_dtype)
            extras[name] = (tiled, (128, count))
    a, b = (np.stack(np.split(x, blocks)).astype(np.float32).astype(dtype) for x in (a, b))
    with tilesim.emulate("b200") as run:
        result = np.asarray(product(a, b, extras, jnp.int32 if dtype == jnp.int8 else jnp.float32))
    assert not run.findings
    np.testing.assert_array_equal(result, whole_a @ whole_b.T)


def test_a_b300_reduces_what_it_loads():
    def body(x_ref, out_ref, tmem):
        layout = plgpu.Layout.TCGEN05_TMEM_NATIVE(2)
        plgpu.async_store_tmem(tmem, plgpu.load(x_ref, layout=layout, optimized=False))
        plgpu.commit_tmem()
        _, out_ref[...] = plgpu.async_load_tmem(tmem, layout=layout, reduce="absmin")
        plgpu.wait_load_tmem()

    x = np.random.default_rng(0).standard_normal((128, 32), np.float32)
    with tilesim.emulate("b300") as run:
        kernel = plgpu.kernel(
            body,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            out_type=jax.ShapeDtypeStruct((128,), x.dtype),
            scratch_types=[plgpu.TMEM(x.shape, x.dtype)],
        )
        result = np.asarray(kernel(x))
    assert not run.findings
    np.testing.assert_array_equal(result, np.abs(x).min(axis=1))
