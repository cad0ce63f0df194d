"""Makes devices wait in tilesim, where it can be seen, before they wait in XLA.

A device that skips a kernel may go on to a `psum`, and wait there for those that wait in the
kernel. So where a program can skip one, a *gate* stands before each collective, and at the end of
each `shard_map`, after which XLA adds collectives of its own. It opens once all have come.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tilesim._jax.manual import Mesh, on_each_device
from tilesim._jax.private import hlo, ir, mlir
from tilesim._jax.world import Place, Share, World

BATON = jax.core.ShapedArray((), np.uint32)
_COLLECTIVES = {
    f"stablehlo.{name}"
    for name in (
        "all_gather",
        "all_reduce",
        "all_to_all",
        "collective_broadcast",
        "collective_permute",
        "reduce_scatter",
    )
}


type Groups = list[list[int]]


def everyone(mesh: Mesh) -> Groups:
    return [list(range(math.prod(mesh.values())))]


def groups_of(op: Any, mesh: Mesh) -> Groups | None:
    """The devices that wait for each other in a collective. `None` for any other operation."""
    if op.name not in _COLLECTIVES:
        return None
    if "replica_groups" not in op.attributes:
        return everyone(mesh)
    if isinstance(groups := op.attributes["replica_groups"], ir.DenseElementsAttr):
        return list(np.array(groups).tolist())
    names = re.findall(r'axis_ref<name = "([^"]*)">', str(groups))
    if not names or not set(names) <= set(mesh):
        return None
    devices = np.reshape(everyone(mesh), list(mesh.values()))
    devices = np.moveaxis(
        devices, [list(mesh).index(name) for name in names], range(-len(names), 0)
    )
    return list(devices.reshape(-1, math.prod(mesh[name] for name in names)).tolist())


def number(value: int) -> Any:
    return mlir.ir_constant(np.uint32(value))


class Gates:
    """Those of one compiled program."""

    def __init__(self, ctx: Any, world: World, call_back: Callable[..., Any]) -> None:
        self.world = world
        self._gates: list[Mapping[int, Place]] = []
        # They are placed once JAX has finished, and so are copied from one that it lowers now.
        ctx = ctx.replace(avals_in=[BATON] * 3, avals_out=[BATON])
        model = call_back(ctx, [number(0)] * 3, self._pass, has_effects=True)[0].owner.operation
        self._attributes = {name: model.attributes[name] for name in model.attributes}
        model.erase()

    def _pass(self, _: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        device, gate, _ = (int(np.asarray(one)) for one in inputs)
        self.world.attend(self._gates[gate][device], device, Share((), ()))
        np.asarray(outputs[0])[...] = 0

    def put_before(
        self, op: Any, groups: Groups, baton: Any, mesh: Mesh, manual: Collection[str]
    ) -> Any:
        """Returns the baton after the gate. `manual` has the axes that are so at `op`."""
        pairs = [(group, Place(len(group))) for group in groups]

        def call(batons: Sequence[Any]) -> Any:
            operands = [hlo.partition_id(), number(len(self._gates)), *batons]
            name = "stablehlo.custom_call"
            return ir.Operation.create(name, [baton.type], operands, self._attributes).results

        with ir.InsertionPoint(op):
            (passed,) = on_each_device(mesh, manual, [baton], call)
            self._gates.append({device: gate for group, gate in pairs for device in group})
            # XLA keeps no order but that of data, so the operands must seem to depend on the gate.
            is_open = hlo.compare(passed, number(0), hlo.ComparisonDirectionAttr.get("EQ"))
            for place, value in enumerate(list(op.operands)):
                if isinstance(ty := value.type, ir.RankedTensorType):
                    other = hlo.convert(ir.RankedTensorType.get([], ty.element_type), passed)
                    other = hlo.broadcast_in_dim(ty, other, mlir.dense_int_array([]))
                    op.operands[place] = hlo.select(is_open, value, other)
        return passed
