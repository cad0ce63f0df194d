"""Pallas TPU kernels with one planted bug each. See case.py."""

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, collector, dot, ints
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

CASES: list[Case] = []
case = collector(CASES, "tpu-v5e")

HBM = pl.BlockSpec(memory_space=pl.ANY)
DMA = pltpu.SemaphoreType.DMA
X, Y = ints(0, (32, 128)), ints(1, (32, 128))  # Four (8, 128) tiles each.
A, B = ints(2, (128, 384), jnp.bfloat16), ints(3, (384, 128), jnp.bfloat16)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def tile(i):
    return pl.ds(i * 8, 8)


def tile_spec():
    return pl.BlockSpec((8, 128), lambda i: (i, 0))


@case("race", lambda: X * Y)
def dma_read_before_wait(bug):
    """The destination of a DMA is read before the DMA is awaited."""

    def kernel(x_hbm, y_ref, o_ref, buf, sem):
        copy = pltpu.make_async_copy(x_hbm.at[tile(pl.program_id(0))], buf, sem)
        copy.start()  # <- other access
        if not bug:
            copy.wait()
        o_ref[...] = buf[...] * y_ref[...]  # <- reported here
        if bug:
            copy.wait()

    return pl.pallas_call(
        kernel,
        f32(32, 128),
        grid=(4,),
        in_specs=[HBM, tile_spec()],
        out_specs=tile_spec(),
        scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32), DMA],
    )(X, Y)


@case("race", lambda: X * X)
def dma_source_reused(bug):
    """A staging slot is refilled while its outgoing DMA is still in flight."""

    def kernel(x_ref, o_hbm, stage, sems):
        def copy(i):
            return pltpu.make_async_copy(stage.at[i % 2], o_hbm.at[tile(i)], sems.at[i % 2])

        for i in range(4):
            if i >= 2 and not bug:
                copy(i - 2).wait()
            stage[i % 2] = jnp.square(x_ref[tile(i)])  # <- reported here
            if i >= 2 and bug:
                copy(i - 2).wait()
            copy(i).start()  # <- other access
        copy(2).wait()
        copy(3).wait()

    return pl.pallas_call(
        kernel,
        f32(32, 128),
        out_specs=HBM,
        scratch_shapes=[pltpu.VMEM((2, 8, 128), jnp.float32), DMA((2,))],
    )(X)


@case("barrier-misuse", lambda: X + 1)
def semaphore_left_nonzero(bug):
    """The last step prefetches too, and nothing ever awaits that copy."""

    def kernel(x_hbm, o_ref, bufs, sems):
        i = pl.program_id(0)

        def fetch(step):
            src = x_hbm.at[tile(jnp.minimum(step, 3))]
            return pltpu.make_async_copy(src, bufs.at[step % 2], sems.at[step % 2])

        @pl.when(i == 0)
        def _():
            fetch(i).start()

        @pl.when(i < (4 if bug else 3))
        def _():
            fetch(i + 1).start()  # <- reported here

        fetch(i).wait()
        o_ref[...] = bufs[i % 2] + 1

    return pl.pallas_call(
        kernel,
        f32(32, 128),
        grid=(4,),
        in_specs=[HBM],
        out_specs=tile_spec(),
        scratch_shapes=[pltpu.VMEM((2, 8, 128), jnp.float32), DMA((2,))],
    )(X)


@case("deadlock", lambda: X - Y)
def wait_on_wrong_semaphore(bug):
    """Both copies signal semaphore 0, but the second wait is on semaphore 1."""

    def kernel(x_hbm, y_hbm, o_ref, x_buf, y_buf, sems):
        pltpu.make_async_copy(x_hbm, x_buf, sems.at[0]).start()
        pltpu.make_async_copy(y_hbm, y_buf, sems.at[0 if bug else 1]).start()
        pltpu.make_async_copy(x_hbm, x_buf, sems.at[0]).wait()
        pltpu.make_async_copy(y_hbm, y_buf, sems.at[1]).wait()  # <- reported here
        o_ref[...] = x_buf[...] - y_buf[...]

    buf = pltpu.VMEM((32, 128), jnp.float32)
    return pl.pallas_call(
        kernel, f32(32, 128), in_specs=[HBM, HBM], scratch_shapes=[buf, buf, DMA((2,))]
    )(X, Y)


@case("pipeline-misuse", lambda: X + Y)
def output_block_revisited(bug):
    """The reduction is the outer grid axis, so output blocks are left and
    re-entered. The pipeline never reads an output block back from HBM."""

    def order(a, b):  # Returns (term, row block).
        return (a, b) if bug else (b, a)

    def kernel(x_ref, o_ref):
        term, _ = order(pl.program_id(0), pl.program_id(1))

        @pl.when(term == 0)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

        o_ref[...] += x_ref[...]

    x_spec = pl.BlockSpec((None, 8, 128), lambda *g: (*order(*g), 0))
    o_spec = pl.BlockSpec((8, 128), lambda *g: (order(*g)[1], 0))  # <- reported here
    return pl.pallas_call(
        kernel, f32(32, 128), grid=order(2, 4), in_specs=[x_spec], out_specs=o_spec
    )(np.stack([X, Y]))


@case("uninitialized", lambda: np.maximum(dot(A, B), 0))
def accumulator_not_zeroed(bug):
    """The scratch accumulator of a matmul is never initialised."""

    def kernel(a_ref, b_ref, o_ref, acc):
        k = pl.program_id(0)
        if not bug:

            @pl.when(k == 0)
            def _():
                acc[...] = jnp.zeros_like(acc)

        part = jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)
        acc[...] += part  # <- reported here

        @pl.when(k == 2)
        def _():
            o_ref[...] = jnp.maximum(acc[...], 0)

    return pl.pallas_call(
        kernel,
        f32(128, 128),
        grid=(3,),
        in_specs=[
            pl.BlockSpec((128, 128), lambda k: (0, k)),
            pl.BlockSpec((128, 128), lambda k: (k, 0)),
        ],
        scratch_shapes=[pltpu.VMEM((128, 128), jnp.float32)],
    )(A, B)


@case("out-of-bounds", lambda: np.concatenate([X[8:] - X[:-8], 0 * X[:8]]))
def index_map_past_the_end(bug):
    """The "next block" index is not clamped. The value is masked, but the block
    is fetched all the same."""

    def kernel(x_ref, next_ref, o_ref):
        diff = next_ref[...] - x_ref[...]
        o_ref[...] = jnp.where(pl.program_id(0) < 3, diff, 0.0)

    clamp = (lambda i: i) if bug else (lambda i: jnp.minimum(i, 3))
    next_spec = pl.BlockSpec((8, 128), lambda i: (clamp(i + 1), 0))  # <- reported here
    return pl.pallas_call(
        kernel, f32(32, 128), grid=(4,), in_specs=[tile_spec(), next_spec], out_specs=tile_spec()
    )(X, X)


@case("resource-limit", lambda: 2 * ints(4, (4096, 512)))
def vmem_exceeded(bug):
    """Two 4 MiB blocks fit the 12 MiB limit, but not once double-buffered."""

    def kernel(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...]

    rows = 2048 if bug else 512
    spec = pl.BlockSpec((rows, 512), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        f32(4096, 512),
        grid=(4096 // rows,),
        in_specs=[spec],
        out_specs=spec,
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=12 << 20),
    )
    return call(ints(4, (4096, 512)))  # <- reported here
