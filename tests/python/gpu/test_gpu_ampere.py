"""Mosaic GPU on an A100, where threads make the copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import TILE, like, line_of

import tilesim


def sum_rows(delay_release):
    def kernel(x_ref, out_ref):
        def add(_, row_ref, total):
            return total + row_ref[...]  # reads

        rows = plgpu.BlockSpec((1, 128), lambda row: (row, 0), delay_release=delay_release)
        zeros = plgpu.layout_cast(jnp.zeros((1, 128)), plgpu.Layout.WG_STRIDED((1, 128), 1))
        out_ref[...] = plgpu.emit_pipeline(
            add, grid=(8,), in_specs=[rows], max_concurrent_steps=2, init_carry=zeros
        )(x_ref)

    return plgpu.kernel(kernel, out_type=like(TILE[:1]))(TILE)


def test_a_pipeline_of_cp_async():
    with tilesim.emulate("a100", require="deterministic") as run:
        np.testing.assert_array_equal(sum_rows(0)[0], TILE.sum(0))
    assert "cp.async.shared.global" in run.launches[0].module


def test_a_delayed_release_makes_the_pipeline_wait_for_too_few_copies():
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("a100"):
        sum_rows(1).block_until_ready()
    assert (caught.value.kind, caught.value.line) == ("race", line_of("reads", __file__))


@pytest.mark.parametrize(
    ("step", "lacked"),
    [
        (plgpu.commit_smem, "proxy fence"),
        (functools.partial(plgpu.wait_smem_to_gmem, 0), "TMA"),
    ],
)
def test_what_came_with_hopper_is_refused(step, lacked):
    def kernel(out_ref):
        step()  # steps
        out_ref[...] = jnp.zeros_like(out_ref)

    with pytest.raises(tilesim.KernelError, match=lacked) as caught, tilesim.emulate("a100"):
        jax.block_until_ready(plgpu.kernel(kernel, out_type=like(TILE))())
    assert caught.value.kind == "illegal-instruction"
    assert caught.value.line == line_of("steps", __file__)
