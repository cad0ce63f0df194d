"""Runs operations on each device, where a `shard_map` has left some of the mesh's axes to XLA.

XLA cannot partition a custom call: for a GPU it gathers the operands along those axes, and runs it
on every device. Only once that is spelled out can a call have effects, or ask for its device.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tilesim._jax.private import ir, sdy

type Mesh = Mapping[str, int]


def on_each_device(
    mesh: Mesh,
    manual: Collection[str],
    operands: Sequence[Any],
    emit: Callable[[Sequence[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """Has `emit` write its operations where all axes are manual. Returns their results."""
    if not (automatic := [axis for axis in mesh if axis not in manual]):
        return emit(operands)
    # An operation is made with the types of its results, which only `emit` knows.
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        holder = ir.Operation.create("builtin.module", regions=1)
    body = holder.regions[0].blocks.append(*[value.type for value in operands])
    with ir.InsertionPoint(body):
        results = list(emit(list(body.arguments)))
        sdy.ReturnOp(results)
    axes = [ir.StringAttr.get(axis) for axis in automatic]
    op = ir.Operation.create(
        "sdy.manual_computation",
        results=[value.type for value in results],
        operands=operands,
        attributes={
            "in_shardings": _replicated(mesh, operands),
            "out_shardings": _replicated(mesh, results),
            "manual_axes": sdy.ManualAxesAttr.get(axes),
        },
        regions=1,
    )
    body.append_to(op.regions[0])
    return list(op.results)


def axes_of(op: Any) -> set[str]:
    """Those that a `shard_map` makes manual."""
    axes = sdy.ManualAxesAttr(op.attributes["manual_axes"])
    return {axes[index] for index in range(len(axes))}


def _replicated(mesh: Mesh, values: Sequence[Any]) -> Any:
    devices = sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in mesh.items()])
    whole = sdy.DimensionShardingAttr.get([], is_closed=True)
    shardings = [sdy.TensorShardingAttr.get(devices, [whole] * one.type.rank) for one in values]
    return sdy.TensorShardingPerValueAttr.get(shardings)
