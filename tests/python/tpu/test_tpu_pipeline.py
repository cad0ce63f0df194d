"""Grids, windows and operands of TPU kernels, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim

X = np.arange(32 * 256, dtype=np.float32).reshape(32, 256)


def run(kernel, like, *arguments, target="tpu-v5e", checks="raise", **options):
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(like.shape, like.dtype), **options)
    with tilesim.emulate(target, checks=checks):
        return np.asarray(call(*arguments))


def double(x_ref, o_ref):
    o_ref[...] = x_ref[...] * 2


def rows(count=8, index_map=lambda i: (i, 0), **options):
    return pl.BlockSpec((count, 256), index_map, **options)


@pytest.mark.parametrize("target", ["tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e"])
@pytest.mark.parametrize("buffers", [1, 2])
def test_edge_blocks_are_clipped(target, buffers):
    x = X[:21, :200]
    spec = pl.BlockSpec((8, 128), lambda i, j: (i, j), pipeline_mode=pl.Buffered(buffers))
    params = pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"))
    options = dict(grid=(3, 2), in_specs=[spec], out_specs=spec, compiler_params=params)
    np.testing.assert_array_equal(run(double, x, x, target=target, **options), x * 2)


def test_padding_and_unwritten_outputs_are_poisoned():
    y = run(double, X, X[:20], checks="off", grid=(3,), in_specs=[rows()], out_specs=rows())
    np.testing.assert_array_equal(y[:20], X[:20] * 2)
    assert np.isnan(y[20:]).all()


@pytest.mark.every_jax
def test_a_block_must_be_divisible_by_8_and_128():
    def with_rows(count):
        return run(double, X, X, grid=(32 // count,), in_specs=[rows(count)], out_specs=rows(count))

    with pytest.raises(ValueError, match="last two dimensions of your block shape are divisible"):
        with_rows(3)
    for count in (1, 2, 4, 8) if jax.__version_info__ >= (0, 12, 2) else (8,):
        np.testing.assert_array_equal(with_rows(count), X * 2)


def test_squeezed_dimensions():
    x = X.reshape(2, 16, 256)
    flipped = pl.BlockSpec((None, 8, 256), lambda b, i: (1 - b, i, 0))
    straight = pl.BlockSpec((None, 8, 256), lambda b, i: (b, i, 0))
    y = run(double, x, x, grid=(2, 2), in_specs=[flipped], out_specs=straight)
    np.testing.assert_array_equal(y, x[::-1] * 2)


@pytest.mark.parametrize("padding", [0, 8])
def test_element_windows_overlap(padding):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[:8] + x_ref[8:]

    halo = pl.BlockSpec((pl.Element(16, (padding, 0)), pl.Element(256)), lambda i: (8 * i, 0))
    padded = np.pad(X, ((padding, 0), (0, 0)), constant_values=np.nan)
    expected = padded[:-8] + padded[8:]
    options = dict(grid=(len(expected) // 8,), in_specs=[halo], out_specs=rows())
    y = run(kernel, expected, X, checks="off" if padding else "raise", **options)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("steps", [0, 3, 4])
def test_dynamic_grid_with_scalar_prefetch_and_an_alias(steps):
    def kernel(order_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...] + (order_ref[pl.program_id(0)] + pl.num_programs(0))

    order = np.array([2, 0, 3, 1], np.int32)
    spec = rows(index_map=lambda i, order_ref: (order_ref[i], 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(1, (jnp.int32(steps),), [spec], spec)
    y = run(kernel, X, order, X, grid_spec=grid_spec, input_output_aliases={1: 0})
    expected = X.copy()
    for block in order[:steps]:
        expected[8 * block : 8 * block + 8] += block + steps
    np.testing.assert_array_equal(y, expected)


def test_smem_windows():
    def kernel(x_ref, o_ref):
        o_ref[pl.program_id(0)] = x_ref[3 - pl.program_id(0)] * 5

    x, smem = np.arange(4, dtype=np.int32), pl.BlockSpec(memory_space=pltpu.SMEM)
    y = run(kernel, x, x, grid=(4,), in_specs=[smem], out_specs=smem)
    np.testing.assert_array_equal(y, x[::-1] * 5)


@pytest.mark.parametrize("revisit", [False, True])
def test_an_output_block_is_read_back_only_on_request(revisit):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.where(pl.program_id(0) < 4, 0, o_ref[...]) + x_ref[...]

    mode = pl.Buffered(1, revisit=pl.RevisitMode.ANY if revisit else None)
    spec, out = (rows(index_map=lambda i: (i % 4, 0), pipeline_mode=m) for m in (None, mode))
    checks = "raise" if revisit else "off"
    y = run(kernel, X, X, checks=checks, grid=(8,), in_specs=[spec], out_specs=out)
    np.testing.assert_array_equal(y, X * (2 if revisit else np.nan))


@pytest.mark.parametrize(
    ("target", "counts"), [("tpu-v5e", [1, 2, 3, 4]), ("tpu-v4", [1, 2, 1, 2])]
)
def test_each_core_has_its_own_scalars(target, counts):
    def kernel(count_ref, o_ref):
        count_ref[0] += 1
        o_ref[...] = jnp.full(o_ref.shape, count_ref[0], jnp.float32)

    spec = pltpu.PrefetchScalarGridSpec(1, (4,), [], rows(index_map=lambda i, _: (i, 0)))
    params = pltpu.CompilerParams(dimension_semantics=("parallel",))
    options = dict(target=target, checks="off", grid_spec=spec, compiler_params=params)
    y = run(kernel, X, np.zeros(1, np.int32), **options)
    assert list(y[::8, 0]) == counts


@pytest.mark.every_jax
def test_dmas_and_semaphores_in_a_scope():
    def kernel(x_hbm, o_hbm):
        def scope(buffer, dma, semaphore):
            pl.semaphore_signal(semaphore, 5)
            pl.semaphore_wait(semaphore, 2)
            block = pl.ds(8 * pl.program_id(0), 8)
            pltpu.async_copy(x_hbm.at[block], buffer.at[1], dma).wait()
            buffer[0] = buffer[1] + pl.semaphore_read(semaphore)
            pltpu.async_copy(buffer.at[0], o_hbm.at[block], dma).wait()
            pl.semaphore_wait(semaphore, 3)

        kinds = pltpu.SemaphoreType
        pl.run_scoped(scope, pltpu.VMEM((2, 8, 256), jnp.float32), kinds.DMA, kinds.REGULAR)

    hbm = pl.BlockSpec(memory_space=pl.ANY)
    y = run(kernel, X, X, grid=(4,), in_specs=[hbm], out_specs=hbm)
    np.testing.assert_array_equal(y, X + 3)


@pytest.mark.every_jax
@pytest.mark.parametrize("shape", [(32, 256), (28, 256), (19, 200)])
def test_an_emitted_pipeline_moves_the_last_tile_whole(shape):
    def kernel(x_hbm, o_hbm):
        spec = pl.BlockSpec((16, 128), lambda i, j: (i, j))
        pltpu.emit_pipeline(double, grid=(2, 2), in_specs=[spec], out_specs=[spec])(x_hbm, o_hbm)

    hbm, x = pl.BlockSpec(memory_space=pl.ANY), X[: shape[0], : shape[1]]
    np.testing.assert_array_equal(run(kernel, x, x, in_specs=[hbm], out_specs=hbm), x * 2)


def through_reshaped(x, columns):
    def kernel(x_hbm, o_hbm, buffer):
        x_hbm, o_hbm = (ref.reshape(4, 8, x.shape[1]) for ref in (x_hbm, o_hbm))
        pltpu.sync_copy(x_hbm.at[:, :, pl.ds(pl.program_id(0) * columns, columns)], buffer)
        pltpu.sync_copy(buffer, o_hbm.at[:, :, pl.ds(pl.program_id(0) * columns, columns)])

    hbm, scratch = pl.BlockSpec(memory_space=pl.ANY), [pltpu.VMEM((4, 8, columns), x.dtype)]
    return run(kernel, x, x, grid=(2,), in_specs=[hbm], out_specs=hbm, scratch_shapes=scratch)


def test_a_reshape_keeps_the_padding_of_its_columns():
    x = X[:, :255]
    np.testing.assert_array_equal(through_reshaped(x, 128), x)
    with pytest.raises(Exception, match="out-of-bounds"):
        through_reshaped(X[:, :128], 128)
