"""Mosaic GPU kernels for Blackwell with one planted bug each. See case.py."""

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, collector, dot, ints
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

CASES: list[Case] = []
case = collector(CASES, "b200")

MMA = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
A, B = ints(0, (2, 128, 64), np.float16), ints(1, (2, 64, 64), np.float16)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def operand(*shape):
    return plgpu.SMEM(shape, jnp.float16, transforms=MMA)


def scratch(**overrides):
    """What one (128, 64) x (64, 64) MMA needs."""
    return (
        dict(
            a=operand(128, 64),
            b=operand(64, 64),
            acc=plgpu.TMEM((128, 64), jnp.float32),
            loaded=plgpu.Barrier(num_arrivals=2),
            done=plgpu.Barrier(orders_tensor_core=True),
        )
        | overrides
    )


def fetch(a_gmem, b_gmem, a, b, loaded):
    plgpu.copy_gmem_to_smem(a_gmem, a, loaded)
    plgpu.copy_gmem_to_smem(b_gmem, b, loaded)
    plgpu.barrier_wait(loaded)


@case("race", lambda: dot(A[0], B[0]))
def tmem_read_before_mma_done(bug):
    """The accumulator is loaded before the wait on the MMA barrier."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done):
        fetch(a_gmem, b_gmem, a, b, loaded)
        plgpu.tcgen05_mma(acc, a, b, done, accumulate=False)  # <- other access
        if not bug:
            plgpu.barrier_wait(done)
        result = plgpu.async_load_tmem(acc)  # <- reported here
        if bug:
            plgpu.barrier_wait(done)
        o_gmem[...] = result
        plgpu.wait_load_tmem()

    return plgpu.kernel(kernel, out_type=f32(128, 64), scratch_types=scratch())(A[0], B[0])


@case("missing-fence", lambda: dot(np.maximum(A[0], 0), B[0]), also=("race",))
def tmem_store_not_committed(bug):
    """No commit_tmem between storing the left operand and the MMA."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done, lhs):
        fetch(a_gmem, b_gmem, a, b, loaded)
        x = plgpu.load(a, layout=plgpu.Layout.TCGEN05)
        plgpu.async_store_tmem(lhs, jnp.maximum(x, 0))  # <- other access
        if not bug:
            plgpu.commit_tmem()
        plgpu.tcgen05_mma(acc, lhs, b, done, accumulate=False)  # <- reported here
        plgpu.barrier_wait(done)
        o_gmem[...] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    lhs = plgpu.TMEM((128, 64), jnp.float16, packed=True)
    return plgpu.kernel(kernel, out_type=f32(128, 64), scratch_types=scratch(lhs=lhs))(A[0], B[0])


@case("missing-fence", lambda: dot(A, B), also=("race",))
def tmem_overwritten_before_load_done(bug):
    """No wait_load_tmem before the next MMA overwrites the accumulator."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done):
        for i in range(2):
            fetch(a_gmem.at[i], b_gmem.at[i], a, b, loaded)
            plgpu.tcgen05_mma(acc, a, b, done, accumulate=False)  # <- reported here
            plgpu.barrier_wait(done)
            o_gmem[i] = plgpu.async_load_tmem(acc)  # <- other access
            if not bug:
                plgpu.wait_load_tmem()
        plgpu.wait_load_tmem()

    return plgpu.kernel(kernel, out_type=f32(2, 128, 64), scratch_types=scratch())(A, B)


@case("uninitialized", lambda: dot(A, B).sum(0))
def accumulate_into_fresh_tmem(bug):
    """The first MMA accumulates too. Unlike plgpu.ACC, TMEM is not zeroed."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done):
        @pl.loop(0, 2)
        def _(k):
            fetch(a_gmem.at[k], b_gmem.at[k], a, b, loaded)
            accumulate = True if bug else k > 0
            plgpu.tcgen05_mma(acc, a, b, done, accumulate=accumulate)  # <- reported here
            plgpu.barrier_wait(done)

        o_gmem[...] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    return plgpu.kernel(kernel, out_type=f32(128, 64), scratch_types=scratch())(A, B)


@case("race", lambda: dot(A[0] + A[1], B[0]))
def operand_overwritten_during_mma(bug):
    """The next left operand is fetched while the MMA still reads this one."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done, reloaded):
        fetch(a_gmem.at[0], b_gmem, a, b, loaded)
        plgpu.tcgen05_mma(acc, a, b, done, accumulate=False)  # <- other access
        if not bug:
            plgpu.barrier_wait(done)
        plgpu.copy_gmem_to_smem(a_gmem.at[1], a, reloaded)  # <- reported here
        if bug:
            plgpu.barrier_wait(done)
        plgpu.barrier_wait(reloaded)
        plgpu.tcgen05_mma(acc, a, b, done)
        plgpu.barrier_wait(done)
        o_gmem[...] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    return plgpu.kernel(
        kernel, out_type=f32(128, 64), scratch_types=scratch(reloaded=plgpu.Barrier())
    )(A, B[0])


@case("missing-fence", lambda: dot(A[0], B[0]) + 5, also=("race", "barrier-misuse"))
def barrier_does_not_order_tensor_core(bug):
    """One warpgroup seeds the accumulator and hands it to another through a
    barrier without orders_tensor_core."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done, seeded):
        wg = lax.axis_index("wg")

        @pl.when(wg == 0)
        def _():
            bias = jnp.full((128, 64), 5, jnp.float32)
            bias = plgpu.layout_cast(bias, plgpu.Layout.TCGEN05)
            plgpu.async_store_tmem(acc, bias)  # <- other access
            plgpu.commit_tmem()
            plgpu.barrier_arrive(seeded)

        @pl.when(wg == 1)
        def _():
            fetch(a_gmem, b_gmem, a, b, loaded)
            plgpu.barrier_wait(seeded)
            plgpu.tcgen05_mma(acc, a, b, done)  # <- reported here
            plgpu.barrier_wait(done)
            o_gmem[...] = plgpu.async_load_tmem(acc)
            plgpu.wait_load_tmem()

    seeded = plgpu.Barrier(orders_tensor_core=not bug)
    return plgpu.kernel(
        kernel,
        out_type=f32(128, 64),
        num_threads=2,
        thread_name="wg",
        scratch_types=scratch(seeded=seeded),
    )(A[0], B[0])


@case("race", lambda: dot(A, np.concatenate(B, axis=1)))
def collective_mma_without_cluster_sync(bug):
    """The leader issues a two-block MMA knowing only that its own operands have
    arrived."""

    def kernel(a_gmem, b_gmem, o_gmem, a, b, acc, loaded, done, both_loaded):
        block = lax.axis_index("pair")
        for src, dst in ((a_gmem, a), (b_gmem, b)):
            plgpu.copy_gmem_to_smem(src.at[block], dst, loaded)  # <- other access
        plgpu.barrier_wait(loaded)
        if not bug:
            plgpu.barrier_arrive(both_loaded)
            plgpu.barrier_wait(both_loaded)

        @pl.when(block == 0)
        def _():
            options = dict(accumulate=False, collective_axis="pair")
            plgpu.tcgen05_mma(acc, a, b, done, **options)  # <- reported here

        plgpu.barrier_wait(done)
        o_gmem[block] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    types = scratch(
        acc=plgpu.TMEM((128, 128), jnp.float32, collective=True),
        both_loaded=plgpu.ClusterBarrier(collective_axes=("pair",), orders_tensor_core=True),
    )
    return plgpu.kernel(
        kernel,
        out_type=f32(2, 128, 128),
        cluster=(2,),
        cluster_names=("pair",),
        scratch_types=types,
    )(A, B)
