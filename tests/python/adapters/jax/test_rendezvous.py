"""Devices are deadlocked by what the program does, and never by how long it takes."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from meshes import P, on_devices, rolled, rows
from small_kernels import like

import tilesim


def rotate(x):
    def send(x_ref, out_ref, sent, received):
        peer = lax.rem(lax.axis_index("x") + 1, lax.axis_size("x"))
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, device_id=(peer,))
        copy.start()
        copy.wait()

    return pl.pallas_call(send, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)(x)


def on_the_first(x):
    return lax.cond(lax.axis_index("x") == 0, rotate, lambda x: x, x)


def after(host, x):
    return io_callback(lambda device, x: host(int(device)) or x, like(x), lax.axis_index("x"), x)


def test_a_slow_host_is_no_deadlock():
    with tilesim.emulate("tpu-v5e"):
        out = on_devices(2, lambda x: rotate(after(lambda it: time.sleep(11 * it), x)), rows(2))
    np.testing.assert_array_equal(out, rolled(rows(2)))


@pytest.mark.parametrize(
    "program",
    [
        on_the_first,
        lambda x: lax.psum(on_the_first(x), "x"),
        lambda x: lax.fori_loop(0, 3, lambda _, x: lax.psum(on_the_first(x), "x"), x),
        lambda x: lax.ppermute(on_the_first(x), "x", [(0, 1), (1, 0)]),
        lambda x: rotate(2 * on_the_first(x)),
        lambda x: lax.psum(lax.fori_loop(lax.axis_index("x"), 1, lambda _, x: rotate(x), x), "x"),
    ],
)
def test_a_device_that_skips_a_kernel(program):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("tpu-v5e"):
        on_devices(4, program, rows(4))
    assert raised.value.finding.message.startswith("devices [0] wait for ever for [1, 2, 3]")


def test_a_device_that_skips_a_kernel_before_a_collective_of_xlas_own():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    mapped = jax.shard_map(
        on_the_first, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False
    )
    with pytest.raises(tilesim.KernelError, match="deadlock"), tilesim.emulate("tpu-v5e"):
        jax.jit(lambda x: mapped(x).sum())(rows(2)).block_until_ready()


def test_some_devices_may_have_a_collective_of_their_own():
    def program(x):
        pairs = lambda x: lax.psum(x, "x", axis_index_groups=[[0, 1], [2, 3]])
        x = lax.cond(lax.axis_index("x") < 2, pairs, lambda x: x, x)
        return lax.fori_loop(0, jnp.int32(1), lambda _, x: rotate(x), x)

    expected = rows(4)
    expected[:16] = np.tile(expected[:8] + expected[8:16], (2, 1))
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(on_devices(4, program, rows(4)), rolled(expected))


def test_the_error_of_a_host_is_no_deadlock():
    with tilesim.emulate("tpu-v5e") as run:
        with pytest.raises(Exception, match="division by zero"):
            on_devices(2, lambda x: rotate(after(lambda it: 1 / (it - 1) and None, x)), rows(2))
        jax._src.dispatch.runtime_tokens.clear()
    assert run.findings == []
