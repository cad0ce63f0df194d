"""Makes JAX's devices and meshes describe the target."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from tilesim._jax.private import meshes
from tilesim._launch import Target

_ABSENT = property()  # Reading it raises AttributeError.
_FACTS = ("compute_capability", "core_count", "shared_memory_per_block_optin", "num_cores")


def device_patches(target: Target) -> Iterator[contextlib.AbstractContextManager[Any]]:
    facts = {name: target.device.get(name, _ABSENT) for name in ("device_kind", *_FACTS)}
    yield mock.patch.multiple(jax.Device, create=True, **facts)

    # Pallas asks a mesh before a device. Meshes are interned, and remember the first chip they saw.
    cores = target.device.get("num_cores", target.device.get("core_count"))
    chip = meshes.AbstractDevice(target.device["device_kind"], cores, "cpu")

    def abstract_mesh(mesh: Any) -> Any:
        if not mesh.axis_names:
            return meshes.empty_abstract_mesh
        return meshes.AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, axis_types=mesh.axis_types, abstract_device=chip
        )

    yield mock.patch.object(meshes.Mesh, "abstract_mesh", property(abstract_mesh))
    if (current := meshes.get_concrete_mesh()) is not None and not current.empty:
        yield jax.set_mesh(current)
