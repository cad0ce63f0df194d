"""Finds the user's own line for each operation of a kernel, the calls that lead there, and the
line of the kernel's call.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any
from unittest import mock

from tilesim._jax.private import config, gpu, ir, mlir, pjit, sources, tpu_lowering
from tilesim._launch import Site
from tilesim._names import Names

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Taken once, so that an inner block never wraps the outer block's patches.
_build_gpu_module = gpu._kernel_to_module
_user_context = sources.user_context
_current = sources.current
_location = mlir.source_info_to_location
_is_cacheable: Any = getattr(tpu_lowering, "_is_cacheable_eqn", None)


@dataclasses.dataclass(frozen=True)
class Source:
    """What a Pallas kernel's jaxpr knows and its module does not."""

    name: str | None = None
    input_names: Sequence[str | None] = ()
    output_names: Sequence[str | None] = ()
    function_sites: Mapping[str, Site] = dataclasses.field(default_factory=dict)
    outputs: int | None = None
    """How many the user asked for. Pallas adds its semaphores and its profile after them."""
    names: Names = dataclasses.field(default_factory=Names)


current_source: contextvars.ContextVar[Source | None] = contextvars.ContextVar(
    "source", default=None
)
_user_traceback: contextvars.ContextVar[Any] = contextvars.ContextVar("traceback", default=None)
"""Of the innermost equation being lowered that the user wrote."""
_pinned_under: contextvars.ContextVar[FrameType | None] = contextvars.ContextVar(
    "pinned", default=None
)
"""The user's innermost frame when JAX last pinned a traceback, for all that it traces next."""

type _Frame = tuple[CodeType, int]
"""A function, and the offset of an instruction in it."""

_enclosing: contextvars.ContextVar[tuple[_Frame, ...]] = contextvars.ContextVar(
    "enclosing", default=()
)
"""The user's frames of the equations being lowered, from the innermost to the kernel's own."""
_outside: contextvars.ContextVar[tuple[_Frame, ...]] = contextvars.ContextVar("outside", default=())
"""Those that lead to the kernel's call."""


def line_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield excluding(PACKAGE)
    yield mock.patch.object(sources, "user_context", _tracking_user_context)
    yield mock.patch.object(sources, "current", _current_source_info)
    yield mock.patch.object(tpu_lowering, "_is_cacheable_eqn", _keeps_its_lines, create=True)
    yield mock.patch.object(mlir, "source_info_to_location", _inherited_location)
    yield mock.patch.object(gpu, "_kernel_to_module", _build_gpu_module_with_lines)


@contextlib.contextmanager
def excluding(folder: str) -> Iterator[None]:
    """Its lines are not the user's. Libraries that are imported meanwhile add folders that stay."""
    sources._exclude_paths.append(folder)
    try:
        yield
    finally:
        sources._exclude_paths.remove(folder)


def _build_gpu_module_with_lines(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Plain Mosaic GPU gives its operations no locations, so MLIR reads them off the stack."""

    @functools.wraps(body)
    def located_body(*body_args: Any) -> Any:
        with ir.loc_tracebacks(max_depth=1):
            return body(*body_args)

    for path in sources._exclude_paths:
        ir._globals.register_traceback_file_exclusion(path)
    ir._globals.register_traceback_file_exclusion(os.path.dirname(os.path.dirname(ir.__file__)))
    return _build_gpu_module(located_body, *args, **kwargs)


@contextlib.contextmanager
def lowering(
    ctx: Any, jaxpr: Any, name: str | None, grid_bounds: int, sites: Mapping[str, Site]
) -> Iterator[None]:
    """Describes the jaxpr whose lowering is about to emit a launch."""
    names = [None] * grid_bounds + [argument or None for argument in argument_names(jaxpr)]
    inputs, outputs = len(ctx.avals_in), len(ctx.avals_out)
    name = name or jaxpr.debug_info.func_name
    token = current_source.set(
        Source(name, names[:inputs], names[inputs : inputs + outputs], sites, outputs)
    )
    outside, enclosing = _outside.set(_frames(_user_traceback.get())), _enclosing.set(())
    try:
        yield
    finally:
        _enclosing.reset(enclosing)
        _outside.reset(outside)
        current_source.reset(token)


def argument_names(jaxpr: Any) -> Sequence[str]:
    # To pass references in, `mpmd_map` traces a wrapper of its own under the user's file and line.
    is_wrapper = jaxpr.debug_info.traced_for.startswith("mpmd_map_")
    names = jaxpr.debug_info.arg_names if _is_users(jaxpr) and not is_wrapper else None
    return names if names and len(names) == len(jaxpr.invars) else ()


@contextlib.contextmanager
def _tracking_user_context(traceback: Any, **options: Any) -> Iterator[None]:
    """JAX cuts an equation's traceback off at its jaxpr, so those of its helpers have no line."""
    frame, is_users = _users_frame(), sources.user_frame(traceback) is not None
    # The user's code that has been called since has lines of its own.
    outer = _user_traceback.get() if frame is _pinned_under.get() else None
    token = _user_traceback.set(traceback if is_users else outer)
    pin = _pinned_under.set(frame)
    enclosing = _enclosing.set(_calls(traceback) if current_source.get() else ())
    try:
        with _user_context(traceback, **options):
            yield
    finally:
        _enclosing.reset(enclosing)
        _pinned_under.reset(pin)
        _user_traceback.reset(token)


def _current_source_info() -> Any:
    """While JAX transforms an equation, all that it traces gets that equation's traceback. The
    user's code that it calls meanwhile, such as the backward rule of a `custom_vjp`, has its own.
    """
    info = _current()
    if (pinned := _pinned_under.get()) and _users_frame() is not pinned:
        return info.replace(traceback=sources.Traceback.get_traceback())
    return info


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and not sources.is_user_filename(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _keeps_its_lines(eqn: Any) -> bool:
    """A cached lowering is known only by the line that uses it, which a jitted helper's is not."""
    inner = eqn.params["jaxpr"].eqns if eqn.primitive is pjit.jit_p else ()
    has_own_lines = any(sources.user_frame(one.source_info.traceback) for one in inner)
    return not has_own_lines and bool(_is_cacheable(eqn))


def _inherited_location(ctx: Any, primitive: Any, name_stack: Any, traceback: Any) -> Any:
    """The user's innermost line. For what `emit_pipeline` and the like add, that is their call."""
    if current_source.get() is None:
        return _location(ctx, primitive, name_stack, traceback)
    if traceback is not None and not sources.user_frame(traceback):
        traceback = _user_traceback.get() or traceback
    with config.include_full_tracebacks_in_locations(False):
        location = _location(ctx, primitive, name_stack, traceback)
    frames = _calls(traceback) if _frames(traceback) else ()
    callers = [outer for inner, outer in itertools.pairwise(frames) if not _wraps(outer, inner)]
    # The body of an unrolled loop is inlined as a cached lowering is, but has lines of its own.
    is_loop = primitive is not None and primitive.name in ("scan", "parallel_loop")
    if not callers and not is_loop:
        return location
    places = [_place(ctx, frame) for frame in (*frames[:1], *callers)]
    return _with_place(location, places, "loop" if is_loop else "calls")


def _with_place(location: Any, places: Sequence[Any], mark: str) -> Any:
    """Keeps the names around a location. tilesim's reader of MLIR knows the marks."""
    if isinstance(location, ir.NameLoc):
        return ir.Location.name(location.name_str, _with_place(location.child_loc, places, mark))
    return ir.Location.fused(places, ir.StringAttr.get(mark)) if places else location


def _place(ctx: Any, frame: _Frame) -> Any:
    place = sources.raw_frame_to_frame(*frame)
    file = mlir.get_canonical_source_file(place.file_name, ctx.traceback_caches)
    return ir.Location.file(file, place.start_line, place.start_column)


def _frames(traceback: Any) -> tuple[_Frame, ...]:
    """The user's, innermost first."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple(frame for frame in frames if sources.is_user_filename(frame[0].co_filename))


def _calls(traceback: Any) -> tuple[_Frame, ...]:
    """An equation's frames, and then those of the equations around it, as far as the kernel."""
    outside, enclosing = _outside.get(), _enclosing.get()
    own = tuple(itertools.takewhile(lambda frame: frame not in outside, _frames(traceback)))
    # What JAX traces while it lowers an equation gets that equation's traceback.
    return enclosing if enclosing[: len(own)] == own else own + enclosing


def _wraps(outer: _Frame, inner: _Frame) -> bool:
    """Whether `outer` decorates the function of `inner`, as `@pl.when` does, or is on its line."""
    caller, callee = sources.raw_frame_to_frame(*outer), sources.raw_frame_to_frame(*inner)
    is_within = inner[0].co_firstlineno <= caller.start_line <= callee.start_line
    return is_within and caller.file_name == callee.file_name and outer[0] is not inner[0]


def call_site() -> Site:
    # A kernel that is itself the jitted function is called by the line that is now running.
    frame = sources.user_frame(_user_traceback.get() or sources.Traceback.get_traceback())
    return Site() if frame is None else Site(frame.file_name, frame.start_line, frame.start_column)


def definition_site(jaxpr: Any) -> Site:
    """Where the user wrote a traced function; the kernel's call if it is one of JAX's own."""
    info = jaxpr.debug_info
    return Site(info.func_filename, info.func_lineno) if _is_users(jaxpr) else call_site()


def _is_users(jaxpr: Any) -> bool:
    file = jaxpr.debug_info.func_filename
    return bool(file and sources.is_user_filename(file))
