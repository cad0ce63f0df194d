"""Makes JAX's devices and meshes describe the target."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from tilesim._jax.backends import Patch, is_chip
from tilesim._jax.private import mesh_utils, meshes, pxla, tpu_info
from tilesim._launch import Target

type Answer = Callable[[Any], Any]

_FACTS = (
    "device_kind",
    "compute_capability",
    "core_count",
    "shared_memory_per_block_optin",
    "num_cores",
)
_GPU_MEMORY_FRACTION = 0.75
"""What JAX takes of a GPU by default."""

# Taken once, so that an inner block never wraps the outer block's patches.
_DEVICE = dict(vars(jax.Device))
_physical_mesh = mesh_utils._get_physical_tpu_mesh
_lower = pxla.lower_sharding_computation


def device_patches(target: Target) -> Iterator[Patch]:
    facts = {name: target.device[name] for name in _FACTS if name in target.device}
    facts |= {"platform": target.family.lower(), "slice_index": 0}
    answers: dict[str, Answer | None] = dict.fromkeys((*_FACTS, "coords", "core_on_chip"))
    answers |= {name: _constant(value) for name, value in facts.items()}
    methods: dict[str, Answer] = {"memory_stats": lambda device: _memory_stats(target, device)}
    if target.family == "TPU":
        answers["coords"] = lambda device: _place(device)[:3]
        answers["core_on_chip"] = lambda device: _place(device)[3]
        methods |= {"__repr__": _tpu_repr, "__str__": _tpu_str}
    else:
        methods["__repr__"] = lambda device: f"CudaDevice(id={device.id})"
        methods["__str__"] = lambda device: f"cuda:{device.id}"
    members: dict[str, Any] = {name: _attribute(name, answer) for name, answer in answers.items()}
    members |= {name: _method(name, answer) for name, answer in methods.items()}
    yield mock.patch.multiple(jax.Device, create=True, **members)
    yield mock.patch.object(mesh_utils, "_get_physical_tpu_mesh", _box_or_line)
    yield mock.patch.object(pxla, "lower_sharding_computation", _lower_for_cpu)
    # Pallas asks a mesh before a device. Meshes are interned, and remember the first chip they saw.
    yield mock.patch.object(meshes.Mesh, "abstract_mesh", property(_abstract_mesh))
    if (current := meshes.get_concrete_mesh()) is not None and not current.empty:
        yield jax.set_mesh(current)


def _constant(value: object) -> Answer:
    return lambda _: value


def _attribute(name: str, answer: Answer | None) -> property:
    def read(device: Any) -> Any:
        if answer and is_chip(device.client):
            return answer(device)
        if name in _DEVICE:
            return _DEVICE[name].__get__(device)
        raise AttributeError(name)

    return property(read)


def _method(name: str, answer: Answer) -> Answer:
    return lambda device: (answer if is_chip(device.client) else _DEVICE[name])(device)


def _place(device: Any) -> list[int]:
    """A TPU's x, y, z and core, in a slice of the shape that Cloud TPU has for so many chips."""
    kind, count = device.device_kind, device.client.device_count()
    cores = 2 if kind == "TPU7x" and count % 2 == 0 else 1
    chips, shape = count // cores, [1, 1, 1]
    # 2x2, 2x4, 4x4, 4x8 in a plane; 2x2x1, 2x2x2, 2x2x4, 2x4x4, 4x4x4 in space.
    for axis in (0, 1, 1, 0, 1, 0) if "lite" in kind else (0, 1, 2, 2, 1, 0):
        if chips % (2 * math.prod(shape)) == 0:
            shape[axis] *= 2
    chip, core = divmod(device.id, cores)
    row, x = divmod(chip, shape[0])
    z, y = (0, row) if "lite" in kind else divmod(row, shape[1])
    return [x, y, z, core]


def _tpu_repr(device: Any) -> str:
    x, y, z, core = _place(device)
    return f"TpuDevice(id={device.id}, process_index=0, coords=({x},{y},{z}), core_on_chip={core})"


def _tpu_str(device: Any) -> str:
    x, y, z, core = _place(device)
    return f"TPU_{device.id}(process=0,({x},{y},{z},{core}))"


def _memory_stats(target: Target, device: Any) -> dict[str, int]:
    """No history is kept, so the peak is what is in use."""
    if target.family == "GPU":
        limit = int(target.device["memory_bytes"] * _GPU_MEMORY_FRACTION)
    else:
        limit = tpu_info.get_tpu_info().hbm_capacity_bytes
    shards = [shard for array in device.client.live_arrays() for shard in array.addressable_shards]
    buffers = [shard.data for shard in shards if shard.device == device]
    sizes = {buffer.unsafe_buffer_pointer(): buffer.nbytes for buffer in buffers}.values()
    return {
        "bytes_limit": limit,
        "bytes_in_use": sum(sizes),
        "peak_bytes_in_use": sum(sizes),
        "largest_alloc_size": max(sizes, default=0),
        "num_allocs": len(sizes),
    }


def _box_or_line(devices: Sequence[Any]) -> Any:
    """Devices that fill no box, such as three of eight, stand for a slice of their own."""
    try:
        return _physical_mesh(devices)
    except AssertionError:
        shape = (-1, 1, 1, 1) if devices[0].device_kind == "TPU7x" else (-1, 1, 1)
        return np.array(devices).reshape(shape)


def _abstract_mesh(mesh: Any) -> Any:
    if not mesh.axis_names:
        return meshes.empty_abstract_mesh
    chip = meshes.abstract_device_from(mesh.devices.flat[0])
    return meshes.AbstractMesh(
        mesh.axis_sizes, mesh.axis_names, axis_types=mesh.axis_types, abstract_device=chip
    )


def _lower_for_cpu(*args: Any, **params: Any) -> Any:
    """Under an abstract mesh JAX lowers for the platform that it names."""
    mesh = params.get("context_mesh")
    if (
        isinstance(mesh, meshes.AbstractMesh)
        and mesh.abstract_device == (chip := meshes.abstract_device_from(jax.devices()[0]))
        and params["lowering_platforms"] == (chip.platform,)
        and not params["lowering_parameters"].for_export
    ):
        params["lowering_platforms"] = ("cpu",)
    return _lower(*args, **params)
