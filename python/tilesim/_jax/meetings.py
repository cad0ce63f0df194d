"""Makes XLA bring all devices to the launches that they run together, and in one order.

A GPU runs a program's kernels one after another. XLA's CPU runtime starts whichever is ready, so
two devices could each wait at a different one. Every such launch therefore takes a *baton*, a
scalar that means nothing, from the launch before it, and hands it on.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from tilesim._jax.private import dispatch, ir, mlir, pxla, sdy

BATON = jax.core.ShapedArray((), np.uint32)
_MARK = "tilesim.meeting"
_HAS_MEETINGS = object()
"""Among what a compiled program keeps alive, if its devices wait for each other."""

# Taken once, so that an inner block never wraps the outer block's patches.
_dispatch = pxla.ExecuteReplicated.__call__
_lower_program = mlir.lower_jaxpr_to_module


def meeting_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield mock.patch.object(mlir, "lower_jaxpr_to_module", _lower_in_order)
    yield mock.patch.object(pxla.ExecuteReplicated, "__call__", _dispatch_and_wait)


def new_baton() -> Any:
    return mlir.ir_constant(np.zeros(BATON.shape, BATON.dtype))


def mark(ctx: Any, call: Any) -> None:
    """`call` has a baton as its last operand and as its last result."""
    call.attributes[_MARK] = ir.UnitAttr.get()
    ctx.module_context.add_keepalive(_HAS_MEETINGS)


def _has_meetings(program: Any) -> bool:
    return any(kept is _HAS_MEETINGS for kept in program.keepalive)


def _dispatch_and_wait(program: Any, *args: Any) -> Any:
    """XLA may have just one thread for each device. Calls that pile up behind a program block some
    of those, and the last device would never get one to come to a meeting on.
    """
    results = _dispatch(program, *args)
    if _has_meetings(program):
        # Without effects, JAX's next call would take a fast path around this function.
        program.has_unordered_effects = True
        for device in program._local_devices:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                dispatch.runtime_tokens.output_runtime_tokens[device].block_until_ready()
    return results


def _lower_in_order(*args: Any, **kwargs: Any) -> Any:
    lowered = _lower_program(*args, **kwargs)
    if _has_meetings(lowered):
        with lowered.module.context, ir.Location.unknown():
            relay = _Relay(lowered.module)
            relay.start(relay.main)
    return lowered


class _Relay:
    """Passes one baton through a module's meetings, and all that encloses them."""

    def __init__(self, module: Any) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._takes_baton: dict[str, bool] = {}
        self.main = _blocks(self._functions["main"])[0]

    def start(self, block: Any) -> None:
        with ir.InsertionPoint.at_block_begin(block):
            baton = new_baton()
        self._through_block(block, baton)

    def _through_block(self, block: Any, baton: Any) -> Any:
        for op in [op.operation for op in block.operations]:
            if self._leads_to_meeting(op):
                baton = self._through(op, baton)
        return baton

    def _leads_to_meeting(self, op: Any) -> bool:
        if op.name == "func.call":
            return self._extend_function(op.attributes["callee"].value)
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
        baton = self._through_block(block, block.add_argument(ty, ir.Location.unknown()))
        _also_return(block, baton)
        return baton


def _blocks(op: Any) -> list[Any]:
    return [block for region in op.regions for block in region.blocks]


def _also_return(block: Any, value: Any) -> None:
    _extended(block.operations[len(block.operations) - 1].operation, [value], [])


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
