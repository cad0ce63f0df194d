"""What JAX's lowering takes on trust: multiples, registers, and the order of allocations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import line_of, plain_kernel

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
ROWS = np.repeat(np.arange(1, 129, dtype=np.float16)[:, None], 64, axis=1)
TILED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def window(first, semantics, promises):
    def kernel(x, start, out, tile, full):
        row = pl.multiple_of(start[0], 8) if promises else start[0]  # promise
        plgpu.copy_gmem_to_smem(x.at[pl.ds(row, 64)], tile, full)  # copy
        plgpu.barrier_wait(full)
        plgpu.copy_smem_to_gmem(tile, out)
        plgpu.wait_smem_to_gmem(0)

    call = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((64, 64), ROWS.dtype),
        scratch_types=[plgpu.SMEM((64, 64), ROWS.dtype, transforms=TILED), plgpu.Barrier()],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics]),
    )
    with tilesim.emulate("h100"):
        return np.asarray(call(ROWS, jnp.array([first])))


@pytest.mark.parametrize(
    ("semantics", "promises", "marker"),
    [
        ("Warpgroup", True, "promise"),
        ("Lane", True, "promise"),
        ("Lane", False, "copy"),
    ],
)
def test_a_tiled_copy_starts_at_a_tile(semantics, promises, marker):
    np.testing.assert_array_equal(window(16, semantics, promises), ROWS[16:80])
    with pytest.raises(tilesim.KernelError, match=r"multiple of .*8.* 3\b") as raised:
        window(3, semantics, promises)
    assert raised.value.kind == "illegal-instruction"
    assert raised.value.finding.line == line_of(marker, __file__)


def test_a_copy_may_start_within_the_last_tile():
    np.testing.assert_array_equal(window(123, "Lane", False), np.pad(ROWS[123:], ((0, 59), (0, 0))))


def test_warpgroups_cannot_take_more_registers_than_the_block_has():
    def launch(wanted):
        def kernel(out, met):
            thread = jax.lax.axis_index("thread")
            pl.when(thread == 0)(lambda: plgpu.set_max_registers(40, action="decrease"))
            pl.when(thread != 0)(lambda: plgpu.set_max_registers(wanted, action="increase"))
            plgpu.barrier_arrive(met)
            plgpu.barrier_wait(met)
            out[thread] = thread

        call = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((3,), jnp.int32),
            scratch_types=[plgpu.Barrier(num_arrivals=3)],
            num_threads=3,
            thread_name="thread",
        )
        with tilesim.emulate("h100"):
            return list(call())

    assert launch(232) == [0, 1, 2]
    with pytest.raises(tilesim.KernelError, match="the 240 registers") as raised:
        launch(240)
    assert raised.value.kind == "deadlock"


def test_mosaic_may_allocate_more_tensor_memory_than_before():
    def launch(**options):
        def kernel(ctx, x, out, scratch):
            mgpu.FragmentedArray.load_strided(x).store_untiled(out)

        x = np.arange(128, dtype=np.float32)
        scratch = [mgpu.TMEM((128, columns), jnp.float32) for columns in (32, 64)]
        with tilesim.emulate("b200", **options):
            call = plain_kernel(kernel, x, x, scratch)
            np.testing.assert_array_equal(call(x), x)

    launch()
    with pytest.raises(tilesim.KernelError, match="may not grow"):
        launch(strict=True)
