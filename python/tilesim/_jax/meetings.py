"""Makes XLA bring all devices to the launches that they run together, and in one order.

A GPU runs a program's kernels one after another. XLA's CPU runtime starts whichever is ready, so
two devices could each wait at a different one. Every such launch therefore takes a *baton*, a
scalar that means nothing, from the launch before it, and hands it on.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from tilesim._ctrl_c import shield
from tilesim._jax.gates import BATON, Gates, everyone, groups_of, number
from tilesim._jax.manual import Mesh, axes_of
from tilesim._jax.private import dispatch, ir, mlir, pxla, sdy
from tilesim._jax.world import World

_MARK = "tilesim.meeting"

# Taken once, so that an inner block never wraps the outer block's patches.
_dispatch = pxla.ExecuteReplicated.__call__
_lower_program = mlir.lower_jaxpr_to_module


def meeting_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield mock.patch.object(mlir, "lower_jaxpr_to_module", _lower_in_order)
    yield mock.patch.object(pxla.ExecuteReplicated, "__call__", _dispatch_and_wait)


def mark(ctx: Any, call: Any, world: World, call_back: Callable[..., Any]) -> None:
    """`call` has a baton as its last operand and as its last result."""
    mesh = {str(axis): size for axis, size in ctx.module_context.axis_context.mesh.shape.items()}
    call.attributes[_MARK] = ir.StringAttr.get(json.dumps(mesh))
    if _gates_of(ctx.module_context.keepalives) is None:
        ctx.module_context.add_keepalive(Gates(ctx, world, call_back))


def _gates_of(kept_alive: Sequence[Any]) -> Gates | None:
    """A program has them if its devices wait for each other."""
    return next((one for one in kept_alive if isinstance(one, Gates)), None)


def _dispatch_and_wait(program: Any, *args: Any) -> Any:
    """XLA may have just one thread for each device. Calls that pile up behind a program block some
    of those, and the last device would never get one to come to a meeting on.
    """
    if (gates := _gates_of(program.keepalive)) is None:
        return _dispatch(program, *args)
    # A device whose operand is an earlier program's error would never start.
    jax.block_until_ready(args)
    with gates.world.program(len(program._local_devices)):
        results = _dispatch(program, *args)
        # Without effects, JAX's next call would take a fast path around this function.
        program.has_unordered_effects = True
        for device in program._local_devices:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                dispatch.runtime_tokens.output_runtime_tokens[device].block_until_ready()
    return results


def _lower_in_order(*args: Any, **kwargs: Any) -> Any:
    lowered = _lower_program(*args, **kwargs)
    if (gates := _gates_of(lowered.keepalive)) is not None:
        with lowered.module.context, ir.Location.unknown():
            relay = _Relay(lowered.module, gates)
            relay.start(relay.main)
        callbacks = lowered.host_callbacks
        callbacks[:] = [functools.partial(_telling, gates.world, one) for one in callbacks]
    return lowered


@shield
def _telling(world: World, callback: Callable[..., Any], *args: Any) -> Any:
    """XLA ends a device's program when a callback raises, be it ours or the user's."""
    try:
        return callback(*args)
    except BaseException as error:
        world.fail(error)
        raise


class _Relay:
    """Passes one baton through a module's meetings and gates, and all that encloses them."""

    def __init__(self, module: Any, gates: Gates) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._gates = gates
        self._gated: Mesh | None = None
        """The mesh, inside a `shard_map` in which a device may skip a meeting."""
        self._takes_baton: dict[str, bool] = {}
        self.main = _blocks(self._functions["main"])[0]
        # Found first, since a meeting loses its mark once it has the baton.
        self._skippable: dict[Any, Mesh] = {}
        self._manual: dict[Any, set[str]] = {self.main: set()}
        """The axes that are manual in each block."""
        self._survey(self.main, None, is_conditional=False, seen=set())

    def _survey(self, block: Any, mapped: Any, *, is_conditional: bool, seen: set[Any]) -> None:
        """`mapped` is the body of the `shard_map` in which devices may first part ways."""
        if (block, mapped, is_conditional) in seen:
            return
        seen.add((block, mapped, is_conditional))
        for op in [op.operation for op in block.operations]:
            if is_conditional and _MARK in op.attributes:
                self._skippable[mapped] = json.loads(op.attributes[_MARK].value)
            owner = self._functions[op.attributes["callee"].value] if op.name == "func.call" else op
            branches = op.name in ("stablehlo.case", "stablehlo.while")
            for inner in _blocks(owner):
                is_map = op.name == "sdy.manual_computation"
                self._manual[inner] = self._manual[block] | (axes_of(op) if is_map else set())
                if is_map and not (is_conditional and mapped is not None):
                    self._survey(inner, inner, is_conditional=False, seen=seen)
                else:
                    self._survey(
                        inner, mapped, is_conditional=is_conditional or branches, seen=seen
                    )

    def start(self, block: Any) -> None:
        with ir.InsertionPoint.at_block_begin(block):
            baton = number(0)
        self._through_block(block, baton)

    def _through_block(self, block: Any, baton: Any) -> Any:
        for op in [op.operation for op in block.operations]:
            if self._leads_to_meeting(op):
                baton = self._through(op, baton)
        return baton

    def _leads_to_meeting(self, op: Any) -> bool:
        if op.name == "func.call":
            return self._extend_function(op.attributes["callee"].value)
        if self._gated and groups_of(op, self._gated):
            return True
        if any(block in self._skippable for block in _blocks(op)):
            return True
        inner = (one.operation for block in _blocks(op) for one in block.operations)
        return _MARK in op.attributes or any(map(self._leads_to_meeting, inner))

    def _extend_function(self, name: str) -> bool:
        """Gives a function that has meetings a baton to take and return. Says whether it has."""
        if name not in self._takes_baton:
            function = self._functions[name].operation
            self._takes_baton[name] = self._leads_to_meeting(function)
            if self._takes_baton[name]:
                ty = self._through_isolated(_blocks(function)[0]).type
                old = function.attributes["function_type"].value
                new = ir.FunctionType.get([*old.inputs, ty], [*old.results, ty])
                function.attributes["function_type"] = ir.TypeAttr.get(new)
                for key in ("arg_attrs", "res_attrs"):
                    if key in function.attributes:
                        extended = [*function.attributes[key], ir.DictAttr.get({})]
                        function.attributes[key] = ir.ArrayAttr.get(extended)
        return self._takes_baton[name]

    def _through(self, op: Any, baton: Any) -> Any:
        if _MARK in op.attributes:
            del op.attributes[_MARK]
            op.operands[len(op.operands) - 1] = baton
            return op.results[-1]
        if self._gated and (groups := groups_of(op, self._gated)):
            return self._gates.put_before(op, groups, baton, self._gated, self._manual[op.block])
        match op.name:
            case "func.call":
                pass
            case "stablehlo.case":
                for block in _blocks(op):
                    _also_return(block, self._through_block(block, baton))
                return _extended(op, [], [baton.type]).results[-1]
            case "stablehlo.while":
                condition, body = _blocks(op)
                self._through_block(condition, condition.add_argument(baton.type, op.location))
                self._through_isolated(body)
            case "sdy.manual_computation" if len(op.operands) + len(op.results):
                self._through_isolated(_blocks(op)[0])
                _replicate_last(op)
            case _:
                for block in _blocks(op):
                    self.start(block)
                return baton
        return _extended(op, [baton], [baton.type]).results[-1]

    def _through_isolated(self, block: Any) -> Any:
        ty = ir.RankedTensorType.get([], mlir.dtype_to_ir_type(BATON.dtype))
        outer, own = self._gated, self._skippable.get(block)
        self._gated = own or outer
        baton = self._through_block(block, block.add_argument(ty, ir.Location.unknown()))
        if own:
            end, manual = _terminator(block), self._manual[block]
            baton = self._gates.put_before(end, everyone(own), baton, own, manual)
        self._gated = outer
        _also_return(block, baton)
        return baton


def _blocks(op: Any) -> list[Any]:
    return [block for region in op.regions for block in region.blocks]


def _terminator(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def _also_return(block: Any, value: Any) -> None:
    _extended(_terminator(block), [value], [])


def _replicate_last(op: Any) -> None:
    """Adds the sharding of a baton to the operands and results of a `shard_map`."""
    lists = {
        key: list(sdy.TensorShardingPerValueAttr(op.attributes[key]).shardings)
        for key in ("in_shardings", "out_shardings")
    }
    known = [sharding for shardings in lists.values() for sharding in shardings]
    mesh = sdy.TensorShardingAttr(known[0]).mesh_or_ref
    for key, shardings in lists.items():
        replicated = sdy.TensorShardingAttr.get(mesh, [])
        op.attributes[key] = sdy.TensorShardingPerValueAttr.get([*shardings, replicated])


def _extended(op: Any, operands: Sequence[Any], result_types: Sequence[Any]) -> Any:
    """Replaces an operation with one that has more operands and results."""
    new = ir.Operation.create(
        op.name,
        results=[*op.results.types, *result_types],
        operands=[*op.operands, *operands],
        attributes={name: op.attributes[name] for name in op.attributes},
        regions=len(op.regions),
        loc=op.location,
        ip=ir.InsertionPoint(op),
    )
    for block, region in zip(_blocks(op), new.regions, strict=True):
        block.append_to(region)
    for result, replacement in zip(op.results, new.results, strict=False):
        result.replace_all_uses_with(replacement)
    op.erase()
    return new
