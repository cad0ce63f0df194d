"""Marks the values that JAX's GPU lowering takes for multiples, so that a run can check them.

The module keeps no trace of `pl.multiple_of`, and a tiled copy divides its start without a check.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from tilesim._jax.private import gpu_launch, gpu_lowering, ir

# Taken once, so that an inner block never wraps the outer block's patches.
_async_copy = gpu_launch.LaunchContext.async_copy
_MULTIPLE_OF = gpu_lowering.primitives.multiple_of_p
_RULES = [
    (rules, rules[_MULTIPLE_OF])
    for rules in gpu_lowering.mosaic_lowering_rules.values()
    if _MULTIPLE_OF in rules
]
_arith = gpu_launch.arith


def multiple_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield mock.patch.object(gpu_launch.LaunchContext, "async_copy", _marked_copy)
    for rules, rule in _RULES:
        yield _replacing(rules, functools.partial(_marked_promise, rule))


@contextlib.contextmanager
def _replacing(rules: dict[Any, Any], rule: Callable[..., Any]) -> Iterator[None]:
    """Touches one entry only: modules imported meanwhile register rules of their own."""
    previous, rules[_MULTIPLE_OF] = rules[_MULTIPLE_OF], rule
    try:
        yield
    finally:
        rules[_MULTIPLE_OF] = previous


def _marked_promise(rule: Callable[..., Any], ctx: Any, value: Any, *, values: Any) -> Any:
    result, [aval] = rule(ctx, value, values=values), ctx.avals_in
    if not aval.shape and np.issubdtype(aval.dtype, np.integer):
        scalar = gpu_lowering._ensure_ir_value(value, aval.dtype)
        if aval.dtype.kind == "u" and aval.dtype.itemsize < 8:
            scalar = _arith.extui(ir.IntegerType.get_signless(64), scalar)
        for divisor in values:
            if 1 < divisor < 1 << 32:
                _mark(scalar, int(divisor))
    return result


def _marked_copy(context: Any, **copy: Any) -> Any:
    result = _async_copy(context, **copy)
    if copy.get("implementation") not in (None, gpu_launch.AsyncCopyImplementation.TMA):
        return result
    index, predicate = ir.IndexType.get(), copy.get("predicate")
    for start, size, tile in _tiled_dimensions(copy):
        if isinstance(start, int) and start % tile == 0:
            continue
        at = start if isinstance(start, ir.Value) else _arith.constant(index, start)
        # From the array's last tile on, what the copy cuts off is out of bounds anyway.
        last_tile = _arith.constant(index, (size // tile - 1) * tile)
        matters = _arith.cmpi(_arith.CmpIPredicate.slt, at, last_tile)
        if isinstance(predicate, ir.Value):
            matters = _arith.andi(matters, predicate)
        mark = _mark(_arith.select(matters, at, _arith.constant(index, 0)), tile)
        mark.attributes["tilesim.tiled_copy"] = ir.UnitAttr.get()
    return result


def _tiled_dimensions(copy: dict[str, Any]) -> list[tuple[Any, int, int]]:
    """For each dimension of the global array that a copy tiles: its start, size and tile."""
    is_store = gpu_launch.utils.is_smem_ref(copy["src_ref"])
    shape = ir.MemRefType(copy["dst_ref" if is_store else "src_ref"].type).shape
    slices, transforms = (_as_tuple(copy.get(key, ())) for key in ("gmem_slice", "gmem_transform"))
    # A gather names each of its rows.
    slices = tuple(slice(None) if hasattr(one, "registers") else one for one in slices)
    starts, _, squeezed = gpu_launch.utils.parse_indices(slices, shape, check_oob=False)
    kept = [(starts[axis], size) for axis, size in enumerate(shape) if not squeezed[axis]]
    for transform in transforms:
        if isinstance(transform, gpu_launch.TileTransform):
            pairs = zip(reversed(kept), reversed(transform.tiling), strict=False)
            return [(start, size, tile) for (start, size), tile in pairs if tile > 1]
        if not isinstance(transform, gpu_launch.TransposeTransform):
            break
        kept = [kept[axis] for axis in transform.permutation]
    return []


def _as_tuple(some: Any) -> tuple[Any, ...]:
    return tuple(some) if isinstance(some, tuple | list) else (some,)


def _mark(value: Any, divisor: int) -> Any:
    wide = ir.IntegerType.get_signless(64)
    if value.type == ir.IndexType.get():
        value = _arith.index_cast(wide, value)
    mark = gpu_lowering.llvm_dialect.InlineAsmOp(None, [value], "", "l", has_side_effects=True)
    mark.attributes["tilesim.multiple_of"] = ir.IntegerAttr.get(wide, divisor)
    return mark
