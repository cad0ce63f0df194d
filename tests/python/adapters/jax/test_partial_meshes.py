"""Kernels under a `shard_map` that leaves some of the mesh's axes to XLA, or to another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from meshes import P, rolled, rows
from small_kernels import gpu_double, like, tpu_double

import tilesim

pytestmark = pytest.mark.every_jax


def following():
    return {"x": lax.rem(lax.axis_index("x") + 1, lax.axis_size("x"))}


def gpu_rotate(x, peer=following):
    def send(x_ref, out_ref, done):
        plgpu.remote_ref(out_ref, peer())[...] = x_ref[...]
        pl.semaphore_signal(done, device_id=peer())
        pl.semaphore_wait(done)

    return plgpu.kernel(send, out_type=like(x), scratch_types=[plgpu.SemaphoreType.REGULAR])(x)


def tpu_rotate(x):
    def send(x_ref, out_ref, sent, received):
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, device_id=following())
        copy.start()
        copy.wait()

    return pl.pallas_call(send, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)(x)


def over(axis, function, spec):
    return jax.shard_map(
        function, axis_names={axis}, in_specs=spec, out_specs=spec, check_vma=False
    )


def run_on(shape, function, x, spec=P("x", "y")):  # noqa: B008
    devices = np.reshape(jax.devices()[: np.prod(list(shape.values()))], list(shape.values()))
    with jax.set_mesh(jax.sharding.Mesh(devices, tuple(shape))):
        return np.asarray(jax.jit(function)(jax.device_put(x, spec)))


def add_index(x):
    def add(x_ref, out_ref):
        out_ref[...] = x_ref[...] + lax.axis_index("x").astype(x.dtype)

    return plgpu.kernel(add, out_type=like(x))(x)


def indices(count):
    return np.repeat(np.arange(count), 8)[:, None]


@pytest.mark.parametrize("shape", [{"x": 3, "y": 2}, {"y": 2, "x": 4}], ids=str)
def test_each_gpu_knows_its_place(shape):
    x, twice = rows(shape["x"]), lambda x: add_index(gpu_double(add_index(x)))
    with tilesim.emulate("h100") as run:
        result = run_on(shape, over("x", twice, P("x")), x)
    np.testing.assert_array_equal(result, 2 * x + 3 * indices(shape["x"]))
    assert run.findings == [] and len(run.launches) == 3 * shape["x"] * shape["y"]


def test_gpus_communicate():
    # JAX cannot fill in an axis that is not manual, so the peer is named in full.
    rotate = functools.partial(gpu_rotate, peer=lambda: (following()["x"], 0))
    with tilesim.emulate("h100") as run:
        result = run_on({"x": 3, "y": 1}, over("x", rotate, P("x")), rows(3))
    np.testing.assert_array_equal(result, rolled(rows(3)))
    assert run.findings == []


@pytest.mark.parametrize(("target", "rotate"), [("h100", gpu_rotate), ("tpu-v5e", tpu_rotate)])
@pytest.mark.parametrize("order", ["xy", "yx"])
def test_nested_maps(target, rotate, order):
    x, specs = np.concatenate([rows(3), -rows(3)], axis=1), {"x": P("x"), "y": P(None, "y")}
    for axis in order:
        rotate = over(axis, rotate, specs[axis])
    with tilesim.emulate(target) as run:
        np.testing.assert_array_equal(run_on({"x": 3, "y": 2}, rotate, x), rolled(x))
    assert run.findings == []


def test_a_kernel_in_a_loop_beside_a_collective():
    def step(_, x):
        return add_index(x) + lax.psum(x, "x")

    x, loop = rows(2), lambda x: lax.fori_loop(0, jnp.int32(2), step, x)
    with tilesim.emulate("h100"):
        result = run_on({"x": 2, "y": 2}, over("x", loop, P("x")), x)
    for _ in range(2):
        x = 2 * x + rolled(x) + indices(2)
    np.testing.assert_array_equal(result, x)


@pytest.mark.parametrize("then", [lambda x: x, lambda x: lax.psum(x, "x")], ids=["end", "psum"])
def test_devices_that_skip_the_kernel_are_a_deadlock(then):
    def program(x):
        return then(lax.cond(lax.axis_index("x") == 0, add_index, lambda x: x, x))

    with pytest.raises(tilesim.KernelError, match="deadlock"), tilesim.emulate("h100"):
        run_on({"x": 2, "y": 2}, over("x", program, P("x")), rows(2))


def test_devices_that_skip_an_inner_map_are_a_deadlock():
    inner = over("y", tpu_rotate, P())
    program = lambda x: lax.cond(lax.axis_index("x") == 0, inner, lambda x: x, x)
    with pytest.raises(tilesim.KernelError, match="deadlock"), tilesim.emulate("tpu-v5e"):
        run_on({"x": 2, "y": 2}, over("x", program, P("x")), rows(2))


def test_jax_refuses_automatic_axes_on_a_tpu():
    refused = pytest.raises(NotImplementedError, match="cannot be automatically partitioned")
    with tilesim.emulate("tpu-v5e"), refused:
        run_on({"x": 2, "y": 2}, over("x", tpu_double, P("x")), rows(2))
