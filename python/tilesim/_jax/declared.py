"""Recovers what the user declared in a GPU kernel's `run_scoped`: names, shapes and transforms."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from tilesim._jax.lines import argument_names
from tilesim._jax.private import gpu_lowering

_RUN_SCOPED = gpu_lowering.primitives.run_scoped_p
# JAX 0.11 allocates the tiled shape, and its `run_scoped` has the transforms that undo the user's.
_IS_TOLD = "transforms" in inspect.signature(gpu_lowering.ModuleContext.scratch_view).parameters

# Taken once, so that an inner block never wraps the outer block's patches.
_rules = [
    (rules, rules[_RUN_SCOPED])
    for rules in gpu_lowering.mosaic_lowering_rules.values()
    if _RUN_SCOPED in rules
]


@dataclasses.dataclass
class _Scope:
    """One whose body has not been lowered yet."""

    jaxpr: Any
    undoing: Iterator[Any]
    """The transforms of each buffer that is still to be allocated."""


_opening: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def noting_declarations() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for rules, rule in _rules:
            stack.callback(rules.update, {_RUN_SCOPED: rules[_RUN_SCOPED]})
            rules[_RUN_SCOPED] = functools.partial(_run_scoped, rule)
        yield


def declaration(struct: Any, options: Mapping[str, Any]) -> tuple[tuple[int, ...], object]:
    """Call it once for each allocation. The transforms are a tuple only if they are known."""
    scope = _opening.get()
    if _IS_TOLD or scope is None:
        return struct.shape, options.get("transforms")
    aval, undoing = jax.core.ShapedArray(struct.shape, struct.dtype), next(scope.undoing)
    for transform in undoing or ():
        aval = transform.transform_type(aval)
    return aval.shape, undoing


def take_scope(args: Sequence[Any]) -> tuple[Sequence[str], Sequence[Any]]:
    """The names and the references of the scope whose body gets `args`, if it is a scope's.

    A body with an accumulator is traced again, without its names, and takes its constants first.
    """
    if (scope := _opening.get()) is None:
        return (), ()
    _opening.set(None)
    return argument_names(scope.jaxpr), args[len(args) - len(scope.jaxpr.invars) :]


def _run_scoped(rule: Callable[..., Any], ctx: Any, *consts: Any, **params: Any) -> Any:
    core = gpu_lowering.gpu_core
    refs = zip(params["jaxpr"].invars, params["ref_transforms"], strict=True)
    undoing = (
        None if isinstance(ref.aval, core.AbstractRefUnion) else tuple(transforms)
        for ref, transforms in refs
        if ref.aval.memory_space in (core.SMEM, core.TMEM)
        and not isinstance(ref.aval.dtype, (core.BarrierType, core.ClusterBarrierType))
    )
    token = _opening.set(_Scope(params["jaxpr"], undoing))
    try:
        return rule(ctx, *consts, **params)
    finally:
        _opening.reset(token)
