"""Describes a kernel as a `Launch`, and emits the callback that runs it on XLA's buffers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tilesim._ctrl_c import shield
from tilesim._findings import unsupported
from tilesim._jax import meetings
from tilesim._jax.gates import BATON, number
from tilesim._jax.lines import Source, call_site, current_source
from tilesim._jax.manual import on_each_device
from tilesim._jax.private import callbacks, hlo
from tilesim._jax.world import Execute, Share, World
from tilesim._launch import Array, Launch, MeshAxis, Target

_BARRIER_SEMAPHORES = Array("int32", (1024,), "the barrier semaphores", None)


Pinned = tuple[Sequence[Any], Sequence[Any]]
"""The memory spaces in which a TPU call has XLA keep its inputs and its outputs."""


def describe(
    ctx: Any,
    target: Target,
    name: str,
    module: str,
    aliases: Sequence[tuple[int, int]],
    settings: Mapping[str, Any],
    *,
    communicates: bool,
    pinned: Pinned,
) -> Launch:
    source, mesh = current_source.get() or Source(), _mesh(ctx)
    params = {key: value for key, value in settings.items() if value is not None}
    communicates = communicates and math.prod(mesh.values()) > 1
    if communicates and not _has_own_number(ctx):
        raise unsupported("a kernel that communicates outside a `shard_map`", call_site())
    names = dict(enumerate(source.output_names))
    if source.outputs is not None:
        names |= {output: "the semaphores" for _, output in aliases if output >= source.outputs}
    outputs = _arrays(ctx.avals_out, names, pinned[1])
    if communicates and target.family == "GPU" and "collective_id" in params:
        outputs += (_BARRIER_SEMAPHORES,)
    return Launch(
        target=target.name,
        name=source.name or name,
        module=module,
        inputs=_arrays(ctx.avals_in, dict(enumerate(source.input_names)), pinned[0]),
        outputs=outputs,
        aliases=tuple(aliases),
        call_site=call_site(),
        function_sites=source.function_sites,
        compiler_params=params,
        mesh=tuple(MeshAxis(str(axis), size) for axis, size in mesh.items()),
        communicates=communicates,
        scratch=source.names.scratch(),
    )


def emit(ctx: Any, operands: Sequence[Any], launch: Launch, execute: Execute, world: World) -> Any:
    def call(operands: Sequence[Any]) -> Any:
        return _call(ctx, operands, launch, execute, world)

    if not _has_own_number(ctx):
        return call(operands)
    mesh = {axis.name: axis.size for axis in launch.mesh}
    return on_each_device(mesh, set(map(str, _manual_axes(ctx))), operands, call)


def _call(ctx: Any, operands: Sequence[Any], launch: Launch, execute: Execute, world: World) -> Any:
    aliased, count, output_count = dict(launch.aliases), len(operands), len(ctx.avals_out)
    if is_numbered := _has_own_number(ctx):
        operands = [*operands, hlo.partition_id()]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.core.ShapedArray((), np.uint32)])
    if launch.communicates:
        operands = [*operands, number(0)]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, BATON], avals_out=[*ctx.avals_out, BATON])

    def callback(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        device = int(np.asarray(inputs[count])) if is_numbered else None
        input_bytes = [b"" if i in aliased else as_bytes(x) for i, x in enumerate(inputs[:count])]
        execute(device, Share(input_bytes, [as_bytes(x) for x in outputs[:output_count]]))

    # Any kernel may print or fail, but XLA cannot partition a call with side effects.
    has_effects = is_numbered or not _is_partitioned(ctx)
    results = call_on_buffers(ctx, operands, callback, launch.aliases, has_effects=has_effects)
    if launch.communicates:
        meetings.mark(ctx, results[-1].owner, world, call_on_buffers)
    return results[:output_count]


def call_on_buffers(
    ctx: Any,
    operands: Sequence[Any],
    callback: Callable[..., None],
    aliases: Sequence[tuple[int, int]] = (),
    *,
    has_effects: bool = False,
) -> Any:
    results = callbacks._buffer_callback_lowering(
        ctx,
        *operands,
        callback=callback,
        in_tree=jax.tree.structure(((0,) * len(operands), {})),
        out_tree=jax.tree.structure([0] * len(ctx.avals_out)),
        has_side_effect=has_effects,
        input_output_aliases=aliases,
        command_buffer_compatible=False,
    )
    # XLA would turn a KeyboardInterrupt that is raised in a callback into its own error.
    shield(ctx.module_context.host_callbacks[-1])
    return results


def is_for_one_cpu(ctx: Any) -> bool:
    """Whether a program will run on one device of this process, so that it can call back freely."""
    context = ctx.module_context
    is_here = tuple(context.platforms) == ("cpu",) and not context.lowering_parameters.for_export
    return is_here and not _mesh(ctx) and not _is_partitioned(ctx)


def _mesh(ctx: Any) -> Mapping[Any, int]:
    axis_context = ctx.module_context.axis_context
    return dict(axis_context.mesh.shape) if hasattr(axis_context, "mesh") else {}


def _is_partitioned(ctx: Any) -> bool:
    """Whether XLA has devices to spread the call over, beyond those of a `shard_map`."""
    axis_context = ctx.module_context.axis_context
    automatic = [size for axis, size in _mesh(ctx).items() if axis not in axis_context.manual_axes]
    return math.prod(automatic, start=getattr(axis_context, "num_devices", 1)) > 1


def _has_own_number(ctx: Any) -> bool:
    """Whether each of several devices runs the kernel, and XLA can tell it which one it is."""
    return math.prod(_mesh(ctx).values()) > 1 and bool(_manual_axes(ctx))


def _manual_axes(ctx: Any) -> set[Any]:
    """Those of all the `shard_map`s around a call."""
    axis_context = ctx.module_context.axis_context
    return {*axis_context.manual_axes, *axis_context.mesh.manual_axes}


def _arrays(
    avals: Sequence[Any], names: Mapping[int, str | None], spaces: Sequence[Any]
) -> tuple[Array, ...]:
    arrays = []
    kept = {index: space.name.lower() for index, space in enumerate(spaces) if space is not None}
    for index, aval in enumerate(avals):
        space = aval.memory_space
        pinned = kept.get(index) if space in (None, jax.memory.Space.Device) else str(space)
        arrays.append(Array(str(aval.dtype), tuple(aval.shape), names.get(index), pinned))
    return tuple(arrays)


def as_bytes(buffer: Any) -> memoryview:
    """XLA's own memory. NumPy claims a byte for each element even if they are packed."""
    array = np.asarray(buffer)
    size = math.ceil(array.size * jax.dtypes.itemsize_bits(array.dtype) / 8)
    return array.reshape(-1).view(np.uint8)[:size].data
