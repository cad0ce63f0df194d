"""What a tensor says of its device. As properties of the class, they hold in every thread."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._torch.placement import THREAD, Patch, gpu_named, gpu_of, place

with torch._C.DisableTorchFunction():
    _DEVICES = tuple(torch.device("cuda", index) for index in range(128))

_ANSWERS: dict[str, Callable[[int], object]] = {
    "device": _DEVICES.__getitem__,
    "is_cuda": lambda _: True,
    "is_cpu": lambda _: False,
}
_make_wrapper_subclass = torch._C.TensorBase._make_wrapper_subclass


def patches(_: Device) -> Iterator[Patch]:
    for name, answer in _ANSWERS.items():
        yield mock.patch.object(torch.Tensor, name, told(torch._C.TensorBase, name, answer))
    yield mock.patch.object(torch.Tensor, "_make_wrapper_subclass", staticmethod(_make_wrapper))
    # Recurrent layers would have cuDNN lay out their weights.
    yield mock.patch.object(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)


def told(base: type, name: str, answer: Callable[[int], object]) -> property:
    """An attribute of `base`, with another answer for what is on a GPU."""
    original = getattr(base, name).__get__

    def get(value: Any) -> object:
        gpu = None if THREAD.is_on_host else gpu_of(value)
        return original(value) if gpu is None else answer(gpu)

    return property(get)


def device_of(gpu: int) -> Any:
    return _DEVICES[gpu]


def _make_wrapper(*args: Any, **kwargs: Any) -> Any:
    """Subclasses, such as quantised tensors, pass on the device of what they wrap."""
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    if is_traced or (gpu := gpu_named(kwargs.get("device"))) is None:
        return _make_wrapper_subclass(*args, **kwargs)
    place(wrapper := _make_wrapper_subclass(*args, **kwargs | {"device": "cpu"}), gpu)
    return wrapper
