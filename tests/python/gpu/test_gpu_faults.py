"""A GPU kernel that cannot go on ends at once, at its own line."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from small_kernels import TILE, like, line_of

import tilesim

pytestmark = pytest.mark.parametrize("target", ["h100", "b200"])


def failure(target, error, kernel, *arguments):
    with pytest.raises(error) as raised, tilesim.emulate(target):
        kernel(*arguments)
    return raised.value


def result(target, kernel, *arguments):
    with tilesim.emulate(target):
        return np.asarray(kernel(*arguments))


def staged_copy(arrivals):
    def body(x_ref, out_ref, stage, landed):
        plgpu.copy_gmem_to_smem(x_ref, stage, landed)
        plgpu.barrier_wait(landed)  # waits for the copy
        out_ref[...] = stage[...]

    scratch = [plgpu.SMEM(TILE.shape, TILE.dtype), plgpu.Barrier(num_arrivals=arrivals)]
    return plgpu.kernel(body, out_type=like(TILE), scratch_types=scratch)(TILE)


def test_barrier_that_lacks_an_arrival(target):
    error = failure(target, tilesim.KernelError, staged_copy, 2)
    place = (__file__, line_of("waits for the copy", __file__))
    assert (error.kind, (error.file, error.line)) == ("deadlock", place)
    np.testing.assert_array_equal(result(target, staged_copy, 1), TILE)


def signalled(signals):
    def body(x_ref, out_ref):
        semaphore = pl.get_global(plgpu.SemaphoreType.REGULAR)
        pl.semaphore_signal(semaphore, signals)
        pl.semaphore_wait(semaphore, 3, decrement=False)  # waits for the other blocks
        row = pl.ds(4 * jnp.int32(pl.program_id(0)), 4)
        out_ref[row] = x_ref[row]

    return plgpu.kernel(body, out_type=like(TILE), grid=(2,), grid_names=("block",))(TILE)


def test_semaphore_that_blocks_spin_on(target):
    error = failure(target, tilesim.KernelError, signalled, 1)
    assert (error.kind, error.line) == ("deadlock", line_of("waits for the other blocks", __file__))
    np.testing.assert_array_equal(result(target, signalled, 2), TILE)


def pick_row(row, through_smem):
    def body(row_ref, x_ref, out_ref, table, neighbour):
        table[...] = x_ref[...]
        neighbour[...] = x_ref[...]
        source = table if through_smem else x_ref
        out_ref[...] = source[row_ref[0]]  # picks a row

    scratch = [plgpu.SMEM(TILE.shape, TILE.dtype)] * 2
    kernel = plgpu.kernel(body, out_type=like(TILE[0]), scratch_types=scratch)
    return kernel(np.array([row], np.int32), TILE)


@pytest.mark.parametrize("through_smem", [False, True])
@pytest.mark.parametrize("row", [-1, 8])
def test_row_outside_its_buffer(target, row, through_smem):
    error = failure(target, tilesim.KernelError, pick_row, row, through_smem)
    assert (error.kind, error.line) == ("out-of-bounds", line_of("picks a row", __file__))
    np.testing.assert_array_equal(result(target, pick_row, 7, through_smem), TILE[7])


def test_unknown_instruction(target):
    @plgpu.inline_mgpu()
    def query_texture(_):
        text = "{ .reg .b32 r; .reg .b64 d; txq.width.b32 r, [d]; }"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], text, "", has_side_effects=True)

    def body(x_ref, out_ref):
        query_texture()  # unknown instruction
        out_ref[...] = x_ref[...]

    error = failure(target, tilesim.Unsupported, plgpu.kernel(body, out_type=like(TILE)), TILE)
    assert "`txq.width.b32`" in str(error)
    assert f"{__file__}:{line_of('unknown instruction', __file__)}" in str(error)
