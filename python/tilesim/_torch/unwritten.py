"""Tells the device which memory `torch.empty` has left unwritten, and what PyTorch writes to it.

A write that passes by PyTorch's operators needs no word: it overwrites the device's fill.
"""

import functools
from typing import Any

import torch

from tilesim import _native
from tilesim._call import call_site
from tilesim._torch.placement import innermost, storage_of, tensors_in

_MARK = "_tilesim_unwritten"
_ALLOCATORS = frozenset(
    f"aten::{name}"
    for stem in ("empty", "new_empty")
    for name in (stem, f"{stem}_like", f"{stem}_strided", f"{stem}_permuted")
)
EXPORTS = frozenset(
    getattr(torch.Tensor, name) for name in ("numpy", "__array__", "__dlpack__", "share_memory_")
)
"""These hand a tensor's memory to code that is not PyTorch's."""


class _Allocation:
    """It lives as long as its storage."""

    def __init__(self, device: _native.Device, address: int) -> None:
        self.device, self.address = device, address

    def __del__(self) -> None:
        self.device.release(self.address)


def follow(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Comes after an operator has run."""
    for place, name in _written_by(func):
        for tensor in tensors_in([args[place] if place < len(args) else kwargs.get(name)]):
            _define(tensor)
    if _allocates(func):
        _allocate(result)


def release(tensor: Any) -> None:
    """All of its storage counts as defined from now on."""
    if hasattr(storage := storage_of(tensor), _MARK):
        delattr(storage, _MARK)


@functools.cache
def _written_by(func: Any) -> list[tuple[int, str]]:
    """The places and names of those arguments."""
    if torch.Tag.inplace_view in func.tags:
        return []
    arguments = enumerate(func._schema.arguments)
    return [(at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write]


@functools.cache
def _allocates(func: Any) -> bool:
    return func._schema.name in _ALLOCATORS and not func._schema.is_mutable


def _allocate(tensor: Any) -> None:
    device = innermost()
    # In this mode, PyTorch promises what `empty` is filled with.
    is_filled = torch.are_deterministic_algorithms_enabled()
    if device is None or (is_filled and torch.utils.deterministic.fill_uninitialized_memory):
        return
    with torch._C.DisableTorchFunction():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or not torch._C.TensorBase.is_cpu.__get__(tensor):
            return
        storage, site = tensor.untyped_storage(), call_site()
    if size := storage.nbytes():
        device.native.allocate(storage.data_ptr(), size, site.file, site.line)
        setattr(storage, _MARK, _Allocation(device.native, storage.data_ptr()))


def _define(tensor: Any) -> None:
    """All of the view, though an operator such as `index_put_` writes only a part."""
    if (allocation := getattr(storage_of(tensor), _MARK, None)) is None:
        return
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested:
            return release(tensor)
        width = tensor.element_size()
        axes = [(n, step * width) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        allocation.device.define(allocation.address, tensor.storage_offset() * width, width, axes)
