"""Calls that PyTorch takes on a GPU and refuses on a CPU, made of others that it takes there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilesim._torch.placement import gpu_of

type Function = Callable[..., Any]


def _attention(func: Function, *args: Any, **kwargs: Any) -> Any:
    """The program may have chosen a backend that only a GPU has."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return func(*args, **kwargs)


def _histogram(func: Function, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Mixtures of experts count their tokens with this."""
    if values.is_floating_point():
        return func(values, *args, **kwargs)
    return func(values.double(), *args, **kwargs).to(values.dtype)


def _fourier(func: Function, signal: Any, *args: Any, **kwargs: Any) -> Any:
    if signal.dtype not in (torch.float16, torch.complex32):
        return func(signal, *args, **kwargs)
    result = func(signal.to(torch.promote_types(signal.dtype, torch.float32)), *args, **kwargs)
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


_TRANSFORMS = [
    getattr(torch.fft, f"{kind}fft{axes}")
    for kind in ("", "i", "r", "ir", "h", "ih")
    for axes in ("", "2", "n")
]
_WRAPPERS: dict[Function, Function] = {
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.histc: _histogram,
    torch.Tensor.histc: _histogram,
    **dict.fromkeys(_TRANSFORMS, _fourier),
}


def adapted(func: Function, args: Any) -> Function:
    wrapper = _WRAPPERS.get(func)
    is_on_gpu = wrapper and args and gpu_of(args[0]) is not None
    return functools.partial(wrapper, func) if wrapper and is_on_gpu else func
