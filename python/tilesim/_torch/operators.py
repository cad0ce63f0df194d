"""Runs PyTorch's operators on the CPU, and puts their results on the GPU of their inputs.

It sees what the functions' mode does not: the operators of a backward pass, and those in others.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilesim._torch import capture, precision, random, tracing, unwritten
from tilesim._torch.ledger import ledger_of
from tilesim._torch.placement import (
    THREAD,
    block,
    first_gpu,
    gpu_named,
    innermost,
    on_host,
    place_new,
    tensors_in,
)
from tilesim._torch.refusals import refusal

_Key = torch._C.DispatchKey
_PYTORCHS = ("aten", "prim", "prims", "profiler")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, as_program: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """`as_program` goes around the user's own code, when an operator calls that."""
        super().__init__()
        self._as_program = as_program

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would import Dynamo for this, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if innermost() is None or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if tracing.is_traced():
            return func(*args, **kwargs)
        if any(kind not in _PLAIN for kind in types):
            # A subclass unwraps itself, and its operators come back here.
            return NotImplemented
        inputs = [*tensors_in(args), *tensors_in(kwargs.values())]
        gpu = gpu_named(kwargs.get("device"))
        if gpu is not None and func.namespace in _PYTORCHS:
            kwargs = kwargs | {"device": "cpu"}
        elif gpu is None:
            gpu = first_gpu(inputs) if inputs else THREAD.destination
        if (at := _devices_place(func)) < len(args) and gpu_named(args[at]) is not None:
            gpu, args = gpu_named(args[at]), (*args[:at], "cpu", *args[at + 1 :])
        if gpu is None and THREAD.is_moving:
            gpu = THREAD.destination
        if func.namespace not in _PYTORCHS:
            result = self._run_custom(func, args, kwargs, gpu)
        else:
            with torch._C.DisableTorchFunction(), on_host(destination=gpu):
                result = self._run(func, args, kwargs, gpu)
        unwritten.follow(func, args, kwargs, result)
        if gpu is not None and not func.is_view and not THREAD.is_moving:
            place_new(result, inputs, gpu)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], gpu: int | None) -> Any:
        if _is_composite(func):
            # Only where autograd is off, as in `inference_mode`, does one get here in one piece.
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        if gpu is not None and capture.is_recorded(func):
            return capture.record(func, args, kwargs, gpu)
        try:
            if torch.Tag.nondeterministic_seeded in func.tags:
                with random.drawing(kwargs.get("generator"), gpu):
                    return precision.run(func, args, kwargs)
            return precision.run(func, args, kwargs)
        except NotImplementedError as error:
            if gpu is None or "'CPU' backend" not in str(error):
                raise
            raise refusal(f"`{func}`, which PyTorch cannot run on a CPU") from None
        except RuntimeError as error:
            if gpu is not None:
                ledger_of(block(), gpu).explain(error)
            raise

    def _run_custom(self, func: Any, args: Any, kwargs: dict[str, Any], gpu: int | None) -> Any:
        """One that is written in Python launches kernels, and expects its tensors on the GPU."""
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        key = _Key.CPU
        if gpu is not None and has(_Key.CUDA):
            if f"{func.name().replace('::', '/')}/CUDA" in torch.library._impls:
                key = _Key.CUDA
            elif not has(_Key.CPU):
                raise refusal(f"`{func}`, whose kernel is compiled CUDA code")
        if not all(one.layout == torch.strided and not one.is_meta for one in tensors_in(args)):
            return func(*args, **kwargs)
        with self._as_program():
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@functools.cache
def _devices_place(func: Any) -> int:
    """A few of PyTorch's operators take their device by position."""
    names = [one.name for one in func._schema.arguments]
    is_own = func.namespace in _PYTORCHS
    return names.index("device") if "device" in names and is_own else len(names)


@functools.cache
def _is_composite(func: Any) -> bool:
    if not torch._C._dispatch_has_kernel(func.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    own = (_Key.CPU, _Key.CompositeExplicitAutograd)
    return has(_Key.CompositeImplicitAutograd) and not any(map(has, own))
