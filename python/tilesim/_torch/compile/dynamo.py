"""Lets Dynamo trace "cuda" tensors, while it sees neither the adapter's modes nor its code."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import tilesim
from tilesim._device import Device
from tilesim._findings import KernelError, Unsupported
from tilesim._torch import modes
from tilesim._torch.cuda.answers import own
from tilesim._torch.cuda.devices import Properties
from tilesim._torch.placement import Patch

_OWN_FOLDER = os.path.dirname(tilesim.__file__) + os.sep
_INTERFACE = {
    "device_count": "device_count",
    "get_device_properties": "get_device_properties",
    "exchange_device": "_exchange_device",
    "maybe_exchange_device": "_maybe_exchange_device",
}
"""Functions of `torch.cuda` that a block replaces, by the names that Dynamo binds them to."""


def patches(dynamo: Any, _: Device) -> Iterator[Patch]:
    frames = dynamo.convert_frame.CatchErrorsWrapper
    yield _skipping_own_code(dynamo.trace_rules)
    yield mock.patch.object(frames, "__call__", unwrapping_errors(frames.__call__))
    yield from _modes(dynamo)
    yield from _guards(dynamo)
    yield from _interface(dynamo)
    yield from _streams(dynamo)
    yield _as_constant(dynamo, Properties)


@contextlib.contextmanager
def _skipping_own_code(rules: Any) -> Iterator[None]:
    """After a graph break, Dynamo would compile each function of ours that is given a tensor."""
    rules.SKIP_DIRS.append(_OWN_FOLDER)
    rules._recompile_re()
    try:
        yield
    finally:
        rules.SKIP_DIRS.remove(_OWN_FOLDER)
        rules._recompile_re()


def unwrapping_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that fails while it is tuned is no fault of the compiler's."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, KernelError | Unsupported):
                cause = cause.__context__
            if cause is None or cause is error:
                raise
        raise cause

    return run


def _modes(dynamo: Any) -> Iterator[Patch]:
    """Dynamo inlines the modes into the graph, and takes them off to compile it and to run it."""
    state = dynamo.variables.torch_function.SymbolicTorchFunctionState
    translator = dynamo.symbolic_convert.InstructionTranslator
    trace, inline = translator.run, state.call_torch_function_mode

    def is_ours(mode: Any) -> bool:
        return mode.realize().value is modes.FUNCTIONS

    def in_mode(self: Any) -> bool:
        return not all(map(is_ours, self.mode_stack))

    def call_mode(self: Any, *args: Any) -> Any:
        if not is_ours(self.mode_stack[-1]):
            return inline(self, *args)
        with self._pop_mode_for_inlining():
            return inline(self, *args)

    def run(self: Any) -> Any:
        with modes.as_compiler():
            return trace(self)

    yield mock.patch.multiple(
        state, in_torch_function_mode=in_mode, call_torch_function_mode=call_mode
    )
    yield mock.patch.object(translator, "run", run)
    if clear := getattr(dynamo.output_graph, "temporarily_clear_torch_function_mode_stack", None):

        @contextlib.contextmanager
        def clear_others() -> Iterator[None]:
            with clear(), modes.as_compiler():
                yield

        yield mock.patch.object(
            dynamo.output_graph, "temporarily_clear_torch_function_mode_stack", clear_others
        )


def constants(proxies: Any, _: Device) -> Iterator[Patch]:
    """`make_fx` computes small constants as it traces, with real tensors."""
    unset_fake = proxies.unset_fake_temporarily

    @contextlib.contextmanager
    def for_real() -> Iterator[Any]:
        with unset_fake() as fake, modes.as_program():
            yield fake

    yield mock.patch.object(proxies, "unset_fake_temporarily", for_real)


def _guards(dynamo: Any) -> Iterator[Patch]:
    """A tensor's guard is C++, to which all real tensors are on the CPU."""
    builder = dynamo.guards.GuardBuilder
    match = builder.TENSOR_MATCH

    @functools.wraps(match)
    def match_with_device(self: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        match(self, guard, *args, **kwargs)
        source = dynamo.source.AttrSource(guard.originating_source, "device")
        self.EQUALS_MATCH(source.make_guard(builder.EQUALS_MATCH))

    yield mock.patch.object(builder, "TENSOR_MATCH", match_with_device)


def _interface(dynamo: Any) -> Iterator[Patch]:
    """Dynamo binds these when it is imported, which may be before the block."""
    devices = dynamo.device_interface
    bound: Any = {name: staticmethod(getattr(torch.cuda, its)) for name, its in _INTERFACE.items()}
    raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    yield mock.patch.multiple(devices.CudaInterface, get_raw_stream=raw_stream, **bound)
    if guard := getattr(dynamo.variables.ctx_manager, "CUDADeviceVariable", None):
        yield mock.patch.multiple(
            guard,
            create=True,
            _exchange_fn=bound["exchange_device"],
            _maybe_exchange_fn=bound["maybe_exchange_device"],
        )
    properties = staticmethod(torch.cuda.get_device_properties)
    yield mock.patch.object(devices.CudaInterface.Worker, "get_device_properties", properties)
    folded = dynamo.variables.torch.constant_fold_functions
    # An import inside the block has listed our function in place of PyTorch's.
    folded.setdefault(own(torch.cuda, "get_device_properties"))
    yield mock.patch.dict(folded, {torch.cuda.get_device_properties: None})


def _streams(dynamo: Any) -> Iterator[Patch]:
    """Newer versions ask C++ for the current stream, in guards and in the code that they write."""
    if (ask_driver := getattr(dynamo.utils, "get_current_stream", None)) is None:
        return

    def current(device: Any) -> Any:
        return torch.cuda.current_stream(device) if device.type == "cuda" else ask_driver(device)

    yield mock.patch.dict(dynamo.guards._get_closure_vars(), ___get_current_stream=current)
    for module in (dynamo.utils, dynamo.guards):
        yield mock.patch.object(module, "get_current_stream", current, create=True)


@contextlib.contextmanager
def _as_constant(dynamo: Any, kind: type) -> Iterator[None]:
    kinds = dynamo.utils.common_constant_types
    added = {kind} - kinds
    kinds |= added
    try:
        yield
    finally:
        kinds -= added
