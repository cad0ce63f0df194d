"""Mosaic GPU kernels for Hopper with one planted bug each. See case.py."""

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, collector, dot, ints
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

CASES: list[Case] = []
case = collector(CASES, "h100")

MMA = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
X, Y = ints(0, (4, 256)), ints(1, (4, 256))
A, B = ints(2, (64, 256), np.float16), ints(3, (256, 64), np.float16)
IDS = np.array([3, 1, 4, 2], np.int32)  # Rows of X, counted from one.


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def smem(*shape):
    return plgpu.SMEM(shape, jnp.float32)


@case("race", lambda: X * Y)
def tma_load_not_awaited(bug):
    """Two loads have a barrier each, and only the first is awaited in time."""

    def kernel(x_gmem, y_gmem, o_gmem, x_smem, y_smem, loaded):
        row = lax.axis_index("row")
        plgpu.copy_gmem_to_smem(x_gmem.at[row], x_smem, loaded.at[0])
        plgpu.copy_gmem_to_smem(y_gmem.at[row], y_smem, loaded.at[1])  # <- other access
        plgpu.barrier_wait(loaded.at[0])
        if not bug:
            plgpu.barrier_wait(loaded.at[1])
        o_gmem[row] = x_smem[...] * y_smem[...]  # <- reported here
        if bug:
            plgpu.barrier_wait(loaded.at[1])

    return plgpu.kernel(
        kernel,
        out_type=f32(4, 256),
        grid=(4,),
        grid_names=("row",),
        scratch_types=[smem(256), smem(256), plgpu.Barrier(num_barriers=2)],
    )(X, Y)


@case("missing-fence", lambda: np.maximum(X, 0))
def tma_store_without_commit(bug):
    """No commit_smem between a register store and the TMA store that reads it."""

    def kernel(x_gmem, o_gmem, stage):
        row = lax.axis_index("row")
        stage[...] = jnp.maximum(x_gmem[row], 0)  # <- other access
        if not bug:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(stage, o_gmem.at[row])  # <- reported here
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel, out_type=f32(4, 256), grid=(4,), grid_names=("row",), scratch_types=[smem(256)]
    )(X)


@case("race", lambda: 3 * X)
def smem_reused_during_tma_store(bug):
    """With two staging slots only one store may stay in flight, not two."""

    def kernel(x_gmem, o_gmem, stage):
        @pl.loop(0, 4)
        def _(i):
            slot = lax.rem(i, 2)
            plgpu.wait_smem_to_gmem(2 if bug else 1, wait_read_only=True)
            stage[slot] = 3 * x_gmem[i]  # <- reported here
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(stage.at[slot], o_gmem.at[i])  # <- other access

        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(kernel, out_type=f32(4, 256), scratch_types=[smem(2, 256)])(X)


@case("race", lambda: dot(A, B), also=("pipeline-misuse",))
def delay_release_too_small(bug):
    """The pipeline refills a slot that the unawaited wgmma is still reading."""

    def spec(index_map):
        return plgpu.BlockSpec((64, 64), index_map, transforms=MMA, delay_release=0 if bug else 1)

    def kernel(a_gmem, b_gmem, o_gmem):
        def matmul(acc):
            def step(indices, a_smem, b_smem):
                plgpu.wgmma(acc, a_smem, b_smem)  # <- other access
                plgpu.wgmma_wait(1)  # Finishes the previous step's wgmma, not this one.

                @pl.when(indices[0] == 3)  # The slots are freed after the last step.
                def _():
                    plgpu.wgmma_wait(0)

            pipeline = plgpu.emit_pipeline(
                step,
                grid=(4,),
                max_concurrent_steps=2,
                in_specs=[spec(lambda k: (0, k)), spec(lambda k: (k, 0))],
            )
            pipeline(a_gmem, b_gmem)  # <- reported here
            return acc[...]

        o_gmem[...] = pl.run_scoped(matmul, plgpu.ACC((64, 64), jnp.float32))

    return plgpu.kernel(kernel, out_type=f32(64, 64))(A, B)


@case("deadlock", lambda: X + Y)
def too_few_arrivals(bug):
    """The barrier expects three arrivals, but only two copies signal it."""

    def kernel(x_gmem, y_gmem, o_gmem, x_smem, y_smem, loaded):
        plgpu.copy_gmem_to_smem(x_gmem, x_smem, loaded)
        plgpu.copy_gmem_to_smem(y_gmem, y_smem, loaded)
        plgpu.barrier_wait(loaded)  # <- reported here
        o_gmem[...] = x_smem[...] + y_smem[...]

    loaded = plgpu.Barrier(num_arrivals=3 if bug else 2)
    return plgpu.kernel(
        kernel, out_type=f32(4, 256), scratch_types=[smem(4, 256), smem(4, 256), loaded]
    )(X, Y)


@case("barrier-misuse", lambda: 2 * X + 1)
def barrier_phase_overrun(bug):
    """Every row has its own slot, but all share one barrier, and nothing stops
    the producer from completing it twice before the consumer waits."""

    def kernel(x_gmem, o_gmem, rows, ready):
        wg = lax.axis_index("wg")

        @pl.when(wg == 0)
        def _():
            for i in range(4):
                rows[i] = 2 * x_gmem[i]
                plgpu.barrier_arrive(ready.at[0 if bug else i])  # <- reported here

        @pl.when(wg == 1)
        def _():
            for i in range(4):
                plgpu.barrier_wait(ready.at[0 if bug else i])
                o_gmem[i] = rows[i] + 1

    return plgpu.kernel(
        kernel,
        out_type=f32(4, 256),
        num_threads=2,
        thread_name="wg",
        scratch_types=[smem(4, 256), plgpu.Barrier(num_barriers=4)],
    )(X)


@case("uninitialized", lambda: X + np.pad(X[:-1], ((1, 0), (0, 0))))
def halo_not_initialized(bug):
    """A two-tap filter never zeroes the halo row above its first input row."""

    def kernel(x_gmem, o_gmem, padded, loaded):
        plgpu.copy_gmem_to_smem(x_gmem, padded.at[pl.ds(1, 4)], loaded)
        if not bug:
            padded[0] = jnp.zeros((256,), jnp.float32)
        plgpu.barrier_wait(loaded)
        for i in range(4):
            o_gmem[i] = padded[i] + padded[i + 1]  # <- reported here

    return plgpu.kernel(
        kernel, out_type=f32(4, 256), scratch_types=[smem(5, 256), plgpu.Barrier()]
    )(X)


@case("out-of-bounds", lambda: X[IDS - 1])
def dynamic_index_out_of_bounds(bug):
    """Ids counted from one index an SMEM table counted from zero."""

    def kernel(ids_gmem, x_gmem, o_gmem, table, loaded):
        plgpu.copy_gmem_to_smem(x_gmem, table, loaded)
        plgpu.barrier_wait(loaded)

        @pl.loop(0, 4)
        def _(i):
            row = ids_gmem[i] - (0 if bug else 1)
            o_gmem[i] = table[row]  # <- reported here

    return plgpu.kernel(
        kernel, out_type=f32(4, 256), scratch_types=[smem(4, 256), plgpu.Barrier()]
    )(IDS, X)


@case("race", lambda: X[:2] + X[2:])
def blocks_write_same_output(bug):
    """Two split-K blocks share one slot for their partial results."""
    slots = 1 if bug else 2

    def kernel(x_gmem, o_gmem):
        split, row = lax.axis_index("split"), lax.axis_index("row")
        o_gmem[split % slots, row] = x_gmem[2 * split + row]  # <- reported here

    partials = plgpu.kernel(
        kernel, out_type=f32(slots, 2, 256), grid=(2, 2), grid_names=("split", "row")
    )(X)
    return partials.sum(axis=0)
