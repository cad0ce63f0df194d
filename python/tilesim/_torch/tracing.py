"""The fake tensors with which PyTorch traces a program. They say "cuda" to Python alone.

C++ would ask the driver about a CUDA device, even a fake tensor's: autograd for its stream, and
attention for its capability. So it is told "cpu:1" for "cuda:0", and so on. No real tensor is on
such a device, and the number comes back in whatever C++ makes from the tensor.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_tensor, functional_tensor

from tilesim._device import Device
from tilesim._imports import when_imported
from tilesim._torch.placement import Patch, gpu_named
from tilesim._torch.tensors import device_of

_C = torch._C
_Tensor = _C.TensorBase
_TRACED = (fake_tensor.FakeTensor, functional_tensor.FunctionalTensor)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor)
"""These make a constant on the CPU, and move it only to a device of another type."""
_WRAPPERS_DEVICE = 7
"""Its place among the arguments of `_make_wrapper_subclass`."""


def is_traced(args: Any = ()) -> bool:
    """Whether a call with these arguments makes fake tensors."""
    is_faking = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
    return is_faking or (bool(args) and isinstance(args[0], _TRACED))


def disguised(name: Any) -> Any:
    if (gpu := gpu_named(name)) is None:
        return name
    with _C.DisableTorchFunction():
        return torch.device("cpu", gpu + 1)


def revealed(device: Any) -> Any:
    is_disguised = isinstance(device, torch.device) and device.type == "cpu" and device.index
    return device_of(device.index - 1) if is_disguised else device


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A function of PyTorch's, on fake tensors."""
    if func is _Tensor.cuda:
        named = args[1] if len(args) > 1 else kwargs.get("device")
        func, args, kwargs = _Tensor.to, args[:1], kwargs | {"device": named or "cuda"}
    elif func is _Tensor.to and len(args) > 1:
        args = (args[0], disguised(args[1]), *args[2:])
    elif func in (_Tensor.get_device, torch.get_device) and args[0].is_cuda:
        return args[0].device.index
    elif func is _Tensor.new_tensor and kwargs.get("device") is None:
        kwargs = kwargs | {"device": args[0].device}
    if (named := kwargs.get("device")) is None or gpu_named(named) is None:
        return func(*args, **kwargs)
    result = func(*args, **kwargs | {"device": disguised(named)})
    if func in _FROM_DATA and not result.is_cuda:
        return _Tensor.to(result, disguised(named))
    return result


def patches(_: Device) -> Iterator[Patch]:
    yield from _tensor_patches()
    fake, mode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
    dispatch = _translating(vars(fake)["__torch_dispatch__"].__func__)
    yield mock.patch.object(fake, "__torch_dispatch__", classmethod(dispatch))
    yield _translated(mode)
    yield _translated(functional_tensor.FunctionalTensorMode)
    # With this, `torch.tensor` makes its constant on the CPU.
    yield mock.patch.object(mode, "avoid_device_init", True)
    # These would replace the device's guard for good, or start a real GPU.
    yield mock.patch.object(_C, "_ensureCUDADeviceGuardSet", lambda: None, create=True)
    yield mock.patch.object(fake_tensor, "init_gpu_context", lambda _: None)
    yield (stack := contextlib.ExitStack())

    def translate_proxies() -> None:
        stack.enter_context(_translated(torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode))

    when_imported("torch.fx.experimental.proxy_tensor", translate_proxies, stack)


def _tensor_patches() -> Iterator[Patch]:
    device, make_wrapper = torch.Tensor.device.__get__, torch.Tensor._make_wrapper_subclass

    def is_on(kind: str) -> property:
        return property(lambda tensor: tensor.device.type == kind)

    def subclass(*args: Any, **kwargs: Any) -> Any:
        if "device_for_backend_keys" in kwargs:
            kwargs["device_for_backend_keys"] = disguised(kwargs["device_for_backend_keys"])
        return _Tensor._make_subclass(*args, **kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_traced() and args[0] not in _TRACED:
            return make_wrapper(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = disguised(kwargs["device"])
        given = (disguised(one) if at == _WRAPPERS_DEVICE else one for at, one in enumerate(args))
        return _Tensor._make_wrapper_subclass(*given, **kwargs)

    yield mock.patch.multiple(
        torch.Tensor,
        device=property(lambda tensor: revealed(device(tensor))),
        is_cuda=is_on("cuda"),
        is_cpu=is_on("cpu"),
        _make_subclass=staticmethod(subclass),
        _make_wrapper_subclass=staticmethod(wrapper),
    )


def _translated(mode: Any) -> Patch:
    return mock.patch.object(mode, "__torch_dispatch__", _translating(mode.__torch_dispatch__))


def _translating(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Python's dispatch is where C++ hands over an operator, and asks for a tensor's device."""
    asks_for_device = torch.ops.prim.device.default

    @functools.wraps(dispatch)
    def translate(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": revealed(kwargs["device"])}
        result = dispatch(self, func, types, args, kwargs)
        return disguised(result) if func is asks_for_device else result

    return translate
