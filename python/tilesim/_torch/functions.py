"""Takes the calls that name a device, before PyTorch's bindings would ask the driver for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tilesim._torch import autocast, cuda_only, moves, tracing, unwritten
from tilesim._torch.placement import (
    THREAD,
    first_gpu,
    gpu_named,
    gpu_of,
    innermost,
    on_host,
    place_new,
    tensors_in,
)

_HARMLESS = (torch.Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)
_Tensor = torch._C.TensorBase
_SAME_EVERYWHERE = frozenset(
    [getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")]
    + [_Tensor.size, _Tensor.stride, _Tensor.dim, _Tensor.numel, _Tensor.element_size]
    + [_Tensor.is_contiguous, _Tensor.storage_offset, _Tensor.data_ptr]
)
"""Most of the calls around a launch. They need nothing of us."""


class Functions(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SAME_EVERYWHERE or THREAD.is_on_host or innermost() is None:
            return func(*args, **kwargs)
        if any(map(_intercepts, types)) and torch._C._is_torch_function_enabled():
            # Its handler is the user's code. The call that it makes comes back here.
            return NotImplemented
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._call_higher_order(func, args, kwargs)
        if tracing.is_traced(args):
            if torch.is_autocast_enabled("cuda"):
                return autocast.call(tracing.call, (func, args, kwargs), {})
            return tracing.call(func, args, kwargs)
        if func in unwritten.EXPORTS:
            unwritten.release(args[0])
        if (own := moves.HANDLERS.get(func)) is not None:
            return own(*args, **kwargs)
        return _call(func, args, kwargs)

    def _call_higher_order(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its body is the user's code, so the mode goes back on, past the check for modes."""
        keys = torch._ops._compute_keyset(args, kwargs, func.non_fallthrough_keys)
        with self:
            return func.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)


def _intercepts(kind: Any) -> bool:
    handler = kind.__torch_function__
    return getattr(handler, "__func__", handler) not in _HARMLESS


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    named = kwargs.get("device")
    if named is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
        named = _device.CURRENT_DEVICE
    if (gpu := None if named is None else gpu_named(named)) is not None:
        kwargs = kwargs | {"device": "cpu"}
    if pins := kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    func = cuda_only.adapted(func, args)
    with on_host(destination=gpu):
        if torch.is_autocast_enabled("cuda"):
            result = autocast.call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor | tuple | list):
        return result
    inputs = [*tensors_in(args), *tensors_in(kwargs.values())]
    if named is not None:
        place_new(result, inputs, gpu)
    elif isinstance(result, torch.Tensor) and gpu_of(result) is None:
        # PyTorch's own code may have started it from zeros on what it took for the inputs' device.
        gpu = first_gpu(inputs)
        if gpu is not None:
            place_new(result, inputs, gpu)
    if pins:
        moves.pin(result)
    return result
