"""A finding names the innermost line that the user wrote."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like, line_of

import tilesim

both = pytest.mark.parametrize("target", ["tpu-v6e", "h100"])


def rows_from(x_ref, start):
    return x_ref[pl.ds(start, 8)]  # helper


def launch(target, read):
    def body(x_ref, out_ref):
        zero = pl.program_id(0) if target != "h100" else jax.lax.axis_index("block")
        # The first use of an operation is the one that JAX's lowering caches.
        out_ref[...] = x_ref[pl.ds(8 * zero, 8)]
        out_ref[...] = read(x_ref, 8 * zero + 8)

    if target == "h100":
        return plgpu.kernel(body, out_type=like(TILE), grid=(1,), grid_names=("block",))
    return pl.pallas_call(body, like(TILE), grid=(1,))


def line_of_fault(target, program):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(target):
        jax.jit(program)(TILE)
    return raised.value.line


@both
@pytest.mark.parametrize(
    "read", [rows_from, lambda *args: rows_from(*args), jax.jit(rows_from)], ids=range(3)
)
def test_in_a_helper(target, read):
    assert line_of_fault(target, launch(target, read)) == line_of("helper", __file__)


@both
@pytest.mark.parametrize("rule", ["vjp", "jvp", "vmap", "remat"])
def test_in_a_custom_rule(target, rule):
    faulty = lambda x: launch(target, rows_from)(x)
    if rule == "jvp":
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, dx: (faulty(x[0]), dx[0]))
        program = lambda x: jax.jvp(jax.jit(f), (x,), (x,))
    elif rule == "vmap":
        f = jax.custom_batching.custom_vmap(lambda x: x)
        f.def_vmap(lambda _, batched, x: (faulty(x[0])[None], True))
        program = lambda x: jax.vmap(jax.jit(f))(x[None])
    else:
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, grad: (faulty(grad),))
        program = jax.grad(lambda x: (jax.checkpoint(f) if rule == "remat" else f)(x).sum())
    assert line_of_fault(target, program) == line_of("helper", __file__)


def test_a_backward_kernel_is_called_from_its_own_line():
    def backward(_, grad):
        copy = lambda x_ref, out_ref: pltpu.sync_copy(x_ref, out_ref)
        return (pl.pallas_call(copy, like(grad))(grad),)  # backward

    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward)
    with tilesim.emulate("tpu-v6e") as run:
        jax.grad(lambda x: jnp.sum(f(x)))(TILE)
    assert run.launches[0].call_site.line == line_of("backward", __file__)
