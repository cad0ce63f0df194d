"""Finds the user's names for a kernel's buffers, which its module lacks."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from tilesim import _native
from tilesim._jax.declared import declaration, noting_declarations, take_scope
from tilesim._jax.lines import Source, argument_names, current_source
from tilesim._jax.private import gpu_dialect, gpu_launch, gpu_lowering, helpers, ir, tpu_lowering
from tilesim._jax.scopes import mark_entry
from tilesim._launch import ElementLayout
from tilesim._names import Allocation, Names, element_layout, shared_allocation

_GPU_KERNEL_WRAPPER = ("jax._src.pallas.mosaic_gpu.core", "kernel_body")

# Taken once, so that an inner block never wraps the outer block's patches.
_kernel = helpers.kernel
_lower_gpu_jaxpr = gpu_lowering.lower_jaxpr_to_mosaic_gpu
_lower_tpu_jaxpr = tpu_lowering.jaxpr_subcomp
_scratch_view = gpu_lowering.ModuleContext.scratch_view
_alloc_tmem = gpu_lowering.ModuleContext.alloc_tmem
_reserve_barrier = gpu_lowering.ModuleContext.reserve_barrier
_wrap_transformed = gpu_dialect.wrap_transformed_memref
_alloc_host_scratch = gpu_launch.LaunchContext._alloc_scratch


def naming_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """They let findings use the user's names and lines, and change no result of a kernel."""
    yield mock.patch.object(helpers, "kernel", _kernel_with_names)
    yield mock.patch.object(tpu_lowering, "jaxpr_subcomp", _lower_tpu_jaxpr_with_names)
    yield mock.patch.object(gpu_lowering, "lower_jaxpr_to_mosaic_gpu", _lower_gpu_jaxpr_with_names)
    yield mock.patch.object(gpu_dialect, "wrap_transformed_memref", _note_transforms)
    yield mock.patch.object(gpu_launch.LaunchContext, "_alloc_scratch", _locate_tensor_map)
    yield noting_declarations()
    yield mock.patch.multiple(
        gpu_lowering.ModuleContext,
        scratch_view=_noted_scratch_view,
        alloc_tmem=_noted_tmem,
        reserve_barrier=_noted_barrier,
    )


def _names() -> Names:
    return (current_source.get() or Source()).names


def _kernel_with_names(body: Any, *args: Any, **kwargs: Any) -> Any:
    """`plgpu.kernel` hides the user's function in one of its own, which takes `*refs`."""
    if inspect.isfunction(body) and (body.__module__, body.__name__) == _GPU_KERNEL_WRAPPER:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            hidden = inspect.getclosurevars(body).nonlocals["body"]
            # The scratch arguments come later, so they must be optional.
            parameters = [
                one if one.kind == one.VAR_POSITIONAL else one.replace(default=None)
                for one in inspect.signature(hidden).parameters.values()
                if one.kind <= one.VAR_POSITIONAL
            ]
            vars(body).update(__signature__=inspect.Signature(parameters), __wrapped__=hidden)
    return _kernel(body, *args, **kwargs)


def _lower_tpu_jaxpr_with_names(ctx: Any, jaxpr: Any, *args: Any) -> Any:
    for name, ref in zip(argument_names(jaxpr), args, strict=False):
        op = _definition(ref)
        if name and op is not None and op.name in ("memref.alloca", "tpu.sem_alloc"):
            op.location = ir.Location.name(f"ref {name}", op.location)
    return _lower_tpu_jaxpr(ctx, jaxpr, *args)


def _lower_gpu_jaxpr_with_names(
    module: Any, launch: Any, jaxpr: Any, args: Sequence[Any], consts: Sequence[Any] = ()
) -> Any:
    names, (scope_names, scope_refs) = _names(), take_scope(args)
    names.bind(scope_names, scope_refs)
    names.bind(argument_names(jaxpr), args)
    mark_entry(module, names.buffers(scope_refs))
    variables = map(id, [*jaxpr.constvars, *jaxpr.invars])
    refs = dict(zip(variables, [*consts, *args], strict=False))
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("copy_gmem_to_smem", "copy_smem_to_gmem"):
            ends = [refs.get(id(variable)) for variable in equation.invars[:2]]
            names.note_copy(*(ends if equation.primitive.name.endswith("smem") else ends[::-1]))
    return _lower_gpu_jaxpr(module, launch, jaxpr, args, consts)


@contextlib.contextmanager
def _noted_scratch_view(module: Any, struct: Any, **options: Any) -> Iterator[Any]:
    start, bits = module.smem_used_bytes, jax.dtypes.itemsize_bits(struct.dtype)
    shape, transforms = declaration(struct, options)
    allocation = shared_allocation(start, shape, bits, _dtype(struct), transforms)
    with _scratch_view(module, struct, **options) as ref, _names().scope(ref, allocation):
        yield ref


@contextlib.contextmanager
def _noted_tmem(module: Any, struct: Any, **options: Any) -> Iterator[Any]:
    start = module.tmem_used_cols
    with _alloc_tmem(module, struct, **options) as ref:
        # Pallas allocates once, so its columns count from the first.
        allocation = Allocation("tensor", start, module.tmem_used_cols - start)
        if declaration(struct, options)[1] == ():
            allocation.layout = _tmem_layout(struct, options["layout"], allocation.size)
        with _names().scope(ref, allocation):
            yield ref


def _tmem_layout(struct: Any, layout: Any, size: int) -> ElementLayout | None:
    """A matrix of 64 rows lies as tiles of half its columns, which follow one another in lanes."""
    tcgen05, packing = gpu_lowering.tcgen05, layout.vector_length
    if len(struct.shape) != 2 or math.prod(struct.shape) != tcgen05.TMEM_ROWS * size * packing:
        return None
    dense, columns = element_layout(struct.shape, 32 // packing, _dtype(struct)), struct.shape[1]
    if dense is None or layout == tcgen05.tmem_default_layout(packing):
        return dense
    for rows, folded in (
        (16, tcgen05.tmem_half_lane_layout),
        (64, tcgen05.tmem_m64_collective_layout),
    ):
        with contextlib.suppress(ValueError):
            if struct.shape[0] == 64 and layout == folded(columns, packing):
                return dataclasses.replace(dense, tile=(rows, columns // 2))
    return None


def _dtype(struct: Any) -> str | None:
    return str(struct.dtype) if _native.is_known_dtype(str(struct.dtype)) else None


@contextlib.contextmanager
def _noted_barrier(module: Any, barrier: Any) -> Iterator[Any]:
    with _reserve_barrier(module, barrier) as ref, contextlib.ExitStack() as stack:
        inner = getattr(ref, "barrier", ref)
        op = _definition(getattr(getattr(inner, "barrier_ref", inner), "base_address", None))
        while op is not None and (start := _view_start(op)) is None:
            op = _definition(op.operands[0]) if len(op.operands) else None
        if op is not None and start is not None:
            allocation = shared_allocation(start, (barrier.num_barriers,), 64, None, ())
            allocation.is_barrier = True
            stack.enter_context(_names().scope(ref, allocation))
        yield ref


def _note_transforms(view: Any, logical_type: Any, transforms: Any) -> Any:
    if (op := _definition(view)) is not None and (start := _view_start(op)) is not None:
        _names().rearrange(start, logical_type.shape, transforms)
    return _wrap_transformed(view, logical_type, transforms)


def _definition(value: object) -> Any:
    owner = value.owner if isinstance(value, ir.Value) else None
    return getattr(owner, "operation", None)


def _view_start(op: Any) -> int | None:
    """The byte of dynamic shared memory at which `op` starts a buffer, if it does."""
    if op.name == "mosaic_gpu.slice_smem":
        return int(op.attributes["offset"].value)
    shift = _definition(op.operands[1]) if op.name == "memref.view" else None
    is_constant = shift is not None and shift.name == "arith.constant"
    return int(shift.attributes["value"].value) if shift is not None and is_constant else None


def _locate_tensor_map(launch: Any, *args: Any, host_init: Any = None, **options: Any) -> Any:
    """Puts the host code that builds a tensor map on the line of the first copy that uses it."""

    def located_init(host_pointer: Any) -> None:
        with location:
            host_init(host_pointer)

    if host_init is not None:
        options["host_init"] = located_init
    pointer = _alloc_host_scratch(launch, *args, **options)
    location = pointer.owner.location
    return pointer
