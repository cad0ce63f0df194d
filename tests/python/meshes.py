"""Runs a function on each of several devices, and collects what tilesim says about it."""

import jax
import numpy as np
import pytest

import tilesim

P = jax.sharding.PartitionSpec


def rows(devices, dtype=np.float32):
    """A different tile of 8 x 128 small integers for each device."""
    return np.random.default_rng(0).integers(-8, 8, (8 * devices, 128)).astype(dtype)


def rolled(x):
    """Each device's tile, on the next device."""
    return np.roll(x, 8, axis=0)


def on_devices(count, function, *arrays):
    mesh = jax.sharding.Mesh(jax.devices()[:count], "x")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    return np.asarray(jax.jit(mapped)(*arrays))


def silent(count, function, *arrays, target="h100", **options):
    with tilesim.emulate(target, **options) as run:
        result = on_devices(count, function, *arrays)
    assert run.findings == []
    return result


def finding(count, function, *arrays, **options):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100", **options):
        on_devices(count, function, *arrays)
    return raised.value.finding
