"""Keeps the two modes on wherever the program's code runs. PyTorch holds them for each thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._torch.functions import Functions
from tilesim._torch.operators import Operators
from tilesim._torch.placement import Patch, first_gpu, on_host, tensors_in

_C = torch._C
_push_hooks = _C._autograd._push_saved_tensors_default_hooks


@contextlib.contextmanager
def _on_stack(
    mode: Any, stack: list[Any], push: Callable[[Any], None], pop: Callable[[], Any]
) -> Iterator[None]:
    if any(one is mode for one in stack):
        yield
        return
    push(mode)
    thread = threading.get_ident()
    try:
        yield
    finally:
        # PyTorch may have been imported on another thread, or inside a mode of the program's.
        above = []
        with contextlib.suppress(RuntimeError):
            while thread == threading.get_ident() and (top := pop()) is not mode:
                above.append(top)
        for other in reversed(above):
            push(other)


@contextlib.contextmanager
def as_compiler() -> Iterator[None]:
    """The functions' mode alone, since a compiler has dispatch modes of its own."""
    functions = [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]
    push, pop = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
    with _on_stack(FUNCTIONS, functions, push, pop):
        yield


@contextlib.contextmanager
def as_program(destination: int | None = None) -> Iterator[None]:
    """Inside this, "cuda" works, also below a call that has taken a mode off."""
    operators = [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]
    pop = lambda: _C._pop_torch_dispatch_stack(None)
    with (
        as_compiler(),
        _on_stack(OPERATORS, operators, _C._push_on_torch_dispatch_stack, pop),
        on_host(False, destination),
    ):
        yield


FUNCTIONS, OPERATORS = Functions(), Operators(as_program)


class _Hook:
    """One for saved tensors, as in `checkpoint`. PyTorch calls it from inside a function."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self._hook = hook

    def __call__(self, saved: Any) -> Any:
        with as_program():
            return self._hook(saved)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hook, name)


def _push_as_program(*hooks: Any) -> None:
    """The compiler inlines hooks that are graphs, and must find them as they are."""
    _push_hooks(*(hook if isinstance(hook, torch.nn.Module) else _Hook(hook) for hook in hooks))


def patches(_: Device) -> Iterator[Patch]:
    run_backward = torch.autograd._engine_run_backward
    run_thread = vars(threading.Thread)["_bootstrap_inner"]

    def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The engine calls hooks and the `backward` of functions, and makes zeros for them."""
        with as_program(first_gpu(tensors_in(outputs))):
            return run_backward(outputs, *args, **kwargs)

    def thread(self: threading.Thread) -> None:
        with as_program():
            run_thread(self)

    yield mock.patch.object(_C._autograd, "_push_saved_tensors_default_hooks", _push_as_program)
    yield mock.patch.object(torch.autograd, "_engine_run_backward", backward)
    yield mock.patch.object(threading.Thread, "_bootstrap_inner", thread)
    yield as_program()
