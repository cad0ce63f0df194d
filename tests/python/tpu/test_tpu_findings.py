"""Faulty TPU kernels stop with the right kind at the right line, and their corrected twins run."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
OUT = jax.ShapeDtypeStruct(X.shape, X.dtype)
HBM = pl.BlockSpec(memory_space=pl.ANY)
DMA = pltpu.SemaphoreType.DMA


def wait_on_the_wrong_semaphore(bug):
    def kernel(x_hbm, o_ref, sems):
        pltpu.make_async_copy(x_hbm, o_ref, sems.at[0]).start()
        pltpu.make_async_copy(x_hbm, o_ref, sems.at[int(bug)]).wait()  # here

    return pl.pallas_call(kernel, OUT, in_specs=[HBM], scratch_shapes=[DMA((2,))])(X)


def wait_for_more_than_was_signalled(bug):
    def kernel(x_ref, o_ref, sem):
        pl.semaphore_signal(sem, 2)
        pl.semaphore_wait(sem, 2 + bug)  # here
        o_ref[...] = x_ref[...]

    return pl.pallas_call(kernel, OUT, scratch_shapes=[pltpu.SemaphoreType.REGULAR])(X)


def load_past_the_end(bug):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0)
        block = x_ref[pl.ds(8 * (i + bug), 8)]  # here
        o_ref[pl.ds(8 * i, 8)] = block

    return pl.pallas_call(kernel, OUT, grid=(2,))(X)


def store_past_a_slice_of_a_larger_buffer(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]
        top = o_ref.at[:8]
        top[pl.ds(pl.program_id(0) + bug, 8)] = x_ref[:8]  # here

    return pl.pallas_call(kernel, OUT, grid=(1,))(X)


def dma_before_the_start(bug):
    def kernel(x_hbm, o_ref, sem):
        source = x_hbm.at[pl.ds(pl.program_id(0) - 8 * bug, 16)]
        pltpu.async_copy(source, o_ref, sem).wait()  # here

    return pl.pallas_call(kernel, OUT, grid=(1,), in_specs=[HBM], scratch_shapes=[DMA])(X)


def dma_past_the_last_tile(bug):
    def kernel(x_hbm, o_ref, sem):
        source = x_hbm.at[pl.ds(pl.program_id(0) + 8 * bug, 16)]
        pltpu.async_copy(source, o_ref, sem).wait()  # here
        o_ref[12:] = o_ref[8:12] + 4 * 128

    return pl.pallas_call(kernel, OUT, grid=(1,), in_specs=[HBM], scratch_shapes=[DMA])(X[:12])


def copy(x_ref, o_ref, *scratch):
    o_ref[...] = x_ref[...]


def block_past_the_end(bug):
    shifted = pl.BlockSpec((8, 128), lambda i: (i + bug, 0))  # here
    straight = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(copy, OUT, grid=(2,), in_specs=[shifted], out_specs=straight)(X)


def scratch_beyond_vmem(bug):
    scratch = pltpu.VMEM((1 << 30 if bug else 8, 1024), jnp.float32)
    return pl.pallas_call(copy, OUT, scratch_shapes=[scratch])(X)  # here


def dma_between_different_sizes(bug):
    def kernel(x_hbm, o_ref, sem):
        size = 16 + pl.program_id(0)
        source, target = x_hbm.at[pl.ds(0, size - 8 * bug)], o_ref.at[pl.ds(0, size)]
        pltpu.async_copy(source, target, sem).wait()  # here

    return pl.pallas_call(kernel, OUT, grid=(1,), in_specs=[HBM], scratch_shapes=[DMA])(X)


def failed_check(bug):
    def kernel(x_ref, o_ref):
        pl.debug_check(pl.program_id(0) < 2 - bug, "too many steps")  # here
        o_ref[...] = x_ref[...]

    with pl.enable_debug_checks():
        return pl.pallas_call(kernel, OUT, grid=(2,))(X)


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return next(first + at for at, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize(
    ("case", "kind", "buffer", "index"),
    [
        (wait_on_the_wrong_semaphore, "deadlock", "sems", None),
        (wait_for_more_than_was_signalled, "deadlock", "sem", None),
        (load_past_the_end, "out-of-bounds", "x_ref", (16, 0)),
        (store_past_a_slice_of_a_larger_buffer, "out-of-bounds", "o_ref", (8, 0)),
        (dma_before_the_start, "out-of-bounds", "x_hbm", (-8, 0)),
        (dma_past_the_last_tile, "out-of-bounds", "x_hbm", (12, 0)),
        (block_past_the_end, "out-of-bounds", "x_ref", (16, 0)),
        (dma_between_different_sizes, "illegal-instruction", None, None),
        (failed_check, "assertion", None, None),
        (scratch_beyond_vmem, "resource-limit", "scratch[0]", None),
    ],
)
def test_a_fault_and_its_twin(case, kind, buffer, index):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("tpu-v5e"):
        case(bug=True).block_until_ready()
    finding = caught.value.finding
    assert (finding.kind, finding.file, finding.line) == (kind, __file__, marked_line(case))
    assert (finding.buffer, finding.index) == (buffer, index)
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(case(bug=False), X)


def run_pinned(kernel, space):
    call = pl.pallas_call(kernel, OUT, in_specs=[HBM])
    with tilesim.emulate("tpu-v5e"):
        return jax.jit(lambda x: call(pltpu.with_memory_space_constraint(x, space)))(X)


def test_a_reference_knows_where_its_array_is_pinned():
    def read(x_ref, o_ref):
        o_ref[...] = x_ref.memory_space_cast(pltpu.VMEM)[...] + 1

    def choose(x_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        pl.when(pltpu.has_memory_space(x_ref, pltpu.VMEM))(lambda: read(x_ref, o_ref))

    np.testing.assert_array_equal(run_pinned(choose, pltpu.VMEM), X + 1)
    np.testing.assert_array_equal(run_pinned(choose, pltpu.HBM), 0 * X)
    with pytest.raises(tilesim.KernelError, match="pinned to HBM"):
        run_pinned(read, pltpu.HBM)


def test_a_bitcast_out_of_bounds_matters_only_once_it_is_accessed():
    def launch(first_block):
        def kernel(x_hbm, o_ref, scratch, sem):
            def copy(block):
                rows = x_hbm.at[pl.ds((pl.program_id(0) + block) * 16, 16)]
                return pltpu.make_async_copy(rows.bitcast(jnp.bfloat16), scratch, sem)

            copy(first_block).start()
            copy(1).wait()
            o_ref[...] = scratch.bitcast(jnp.float32)[...]

        scratch = [pltpu.VMEM((32, 128), jnp.bfloat16), DMA]
        with tilesim.emulate("tpu-v5e"):
            return pl.pallas_call(kernel, OUT, grid=(1,), in_specs=[HBM], scratch_shapes=scratch)(X)

    np.testing.assert_array_equal(launch(0), X)
    with pytest.raises(tilesim.KernelError, match=r"`x_hbm\[16:32, 0:128\]`, outside"):
        launch(1)
