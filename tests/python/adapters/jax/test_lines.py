"""A finding names the innermost line that the user wrote, and the calls that lead there."""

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
        out_ref[...] = read(x_ref, 8 * zero + 8)  # body

    if target == "h100":
        return plgpu.kernel(body, out_type=like(TILE), grid=(1,), grid_names=("block",))
    return pl.pallas_call(body, like(TILE), grid=(1,))


def lines_of_fault(target, program):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(target):
        jax.jit(program)(TILE)
    return [raised.value.line, *(caller.line for caller in raised.value.finding.callers)]


def marked(*markers):
    return [line_of(marker, __file__) for marker in markers]


@both
@pytest.mark.parametrize("read", [rows_from, jax.jit(rows_from)], ids=range(2))
def test_in_a_helper(target, read):
    assert lines_of_fault(target, launch(target, read)) == marked("helper", "body")


@both
@pytest.mark.parametrize("unroll", [False, True])
def test_in_a_loop_and_a_branch_of_a_helper(target, unroll):
    def read(x_ref, start):
        def step(_, total):
            rows = jax.lax.cond(start > 0, lambda: rows_from(x_ref, start), lambda: total)  # step
            return total + rows

        return jax.lax.fori_loop(0, 2, step, x_ref[...], unroll=unroll)  # loop

    assert lines_of_fault(target, launch(target, read)) == marked("helper", "step", "loop", "body")


@both
def test_a_decorator_is_no_caller(target):
    def read(x_ref, start):
        @pl.loop(0, 2, unroll=True)
        def _(_):
            @pl.when(start > 0)
            def _():
                pl.when(x_ref[start, 0] > 0)(lambda: pl.debug_print("positive"))  # decorated

        return x_ref[...]

    assert lines_of_fault(target, launch(target, read)) == marked("decorated", "body")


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
    assert lines_of_fault(target, program) == marked("helper", "body")


def test_a_backward_kernel_is_called_from_its_own_line():
    def backward(_, grad):
        copy = lambda x_ref, out_ref: pltpu.sync_copy(x_ref, out_ref)
        return (pl.pallas_call(copy, like(grad))(grad),)  # backward

    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward)
    with tilesim.emulate("tpu-v6e") as run:
        jax.grad(lambda x: jnp.sum(f(x)))(TILE)
    assert run.launches[0].call_site.line == line_of("backward", __file__)
