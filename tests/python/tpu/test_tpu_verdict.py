"""What one run of a TPU kernel proves about all schedules. tests/tpu has each condition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import all_gather, flash_attention, matmul, megablox
from small_kernels import like, line_of
from test_tpu_devices import (
    HBM,
    copy_across_kernels,
    pass_around,
    poll_for,
    ring,
    swap_between_cores,
    tiles,
    two_barriers,
)

import tilesim


def reasons(kernel, target="tpu-v5e", **options):
    with tilesim.emulate(target, **options) as run:
        jax.block_until_ready(kernel())
    assert run.launches
    assert run.findings == []
    verdicts = [launch.verdict for launch in run.launches]
    assert all(verdict.deterministic == (not verdict.reasons) for verdict in verdicts)
    return [reason for verdict in verdicts for reason in verdict.reasons]


def ones(*shape):
    return np.ones(shape, jnp.bfloat16)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def emitted_pipeline():
    block = pl.BlockSpec((8, 128), lambda i: (i, 0))

    def kernel(x_ref, out_ref):
        pltpu.emit_pipeline(double, grid=(5,), in_specs=[block], out_specs=[block])(x_ref, out_ref)

    return pl.pallas_call(kernel, like(tiles(5)), in_specs=[HBM], out_specs=HBM)(tiles(5))


def over_a_parallel_axis(output_index, **options):
    return pl.pallas_call(
        double,
        like(tiles(4)),
        grid=(4,),
        in_specs=[pl.BlockSpec((8, 128), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((8, 128), output_index),
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        **options,
    )(tiles(4))


PROVED = {
    "matmul": lambda: matmul.matmul(ones(256, 256), ones(256, 256), block_shape=(128, 128)),
    "flash attention": lambda: flash_attention.flash_attention(*[ones(1, 2, 256, 128)] * 3),
    "grouped matmul": lambda: megablox.gmm(
        ones(256, 128), ones(2, 128, 384), np.int32([100, 156]), jnp.float32, (128, 128, 128)
    ),
    "emit_pipeline": emitted_pipeline,
    "in place": lambda: over_a_parallel_axis(lambda i: (i, 0), input_output_aliases={0: 0}),
    "all-gather": lambda: all_gather.all_gather(tiles(8), mesh=ring(4), axis_name="ring"),
    "ring": lambda: pass_around(None),
    "two barriers": lambda: two_barriers(shares_a_semaphore=False),
}


@pytest.mark.parametrize(("target", "seed"), [("tpu-v5e", 0), ("tpu-v5p", 9_000_000_000)])
@pytest.mark.parametrize("name", PROVED)
def test_a_right_kernel_is_proved(name, target, seed):
    assert reasons(PROVED[name], target, seed=seed) == []


def test_two_cores_that_meet_are_proved():
    assert reasons(lambda: swap_between_cores(meets=True), "tpu-v4") == []


def test_a_poll_is_not_proved():
    found = reasons(lambda: poll_for(1))
    assert all("`semaphore_read`" in reason.message for reason in found)
    assert line_of("poll", poll_for.__code__.co_filename) in {reason.line for reason in found}


def test_a_dma_that_a_later_kernel_awaits_is_not_proved():
    found = reasons(lambda: jax.jit(copy_across_kernels, static_argnums=1)(tiles(1), 1))
    starts, inherits, awaits = (reason.message for reason in found)
    assert "shares semaphores" in starts and "shares semaphores" in awaits
    assert "an earlier launch's DMA is in flight" in inherits


def test_the_last_index_of_a_parallel_axis_need_not_come_last():
    aliased = {"input_output_aliases": {0: 0}}
    found = reasons(lambda: over_a_parallel_axis(lambda i: (0, 0), **aliased))
    assert any("is kept across a parallel grid axis" in reason.message for reason in found)
