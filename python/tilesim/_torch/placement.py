"""Which GPU a tensor is on. The mark is on its storage, so all of its views share it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tilesim._device import Device
from tilesim._torch.ledger import follow, ledger_of

type Patch = contextlib.AbstractContextManager[Any]

_MARK = "_tilesim_gpu"
_open: list[Device] = []


class _Thread(threading.local):
    is_on_host = False
    """Whether PyTorch's own code is running, to which every tensor must say "cpu"."""
    destination: int | None = None
    """The GPU of a tensor that is made from no other."""
    is_moving = False
    """Whether a tensor is being copied to `destination`, from another device."""


THREAD = _Thread()


@contextlib.contextmanager
def opened(device: Device) -> Iterator[None]:
    _open.append(device)
    try:
        yield
    finally:
        _open.pop()


def innermost() -> Device | None:
    """A thread may outlive the block that it was started in, and work for a later one."""
    return _open[-1] if _open else None


class on_host:
    """In this context tensors say "cpu", or with `False` they tell their GPU again."""

    def __init__(
        self, is_on_host: bool = True, destination: int | None = None, is_moving: bool = False
    ) -> None:
        self._state = is_on_host, destination, is_moving

    def __enter__(self) -> None:
        self._outer = THREAD.is_on_host, THREAD.destination, THREAD.is_moving
        THREAD.is_on_host, THREAD.destination, THREAD.is_moving = self._state

    def __exit__(self, *_: object) -> None:
        THREAD.is_on_host, THREAD.destination, THREAD.is_moving = self._outer


def storage_of(value: Any) -> Any:
    """Of a tensor or a storage. `None` for a tensor with no memory of its own in this process."""
    if not isinstance(value, torch.Tensor):
        return getattr(value, "_untyped_storage", value)
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(value):
            value = torch._C._functorch.get_unwrapped(value)
        if value.layout in _COMPRESSED or value.is_sparse:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                value = value._values() if value.is_sparse else value.values()
        return value.untyped_storage() if torch._C._has_storage(value) else None


_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def gpu_of(value: Any) -> int | None:
    return getattr(storage_of(value), _MARK, None)


def place(value: Any, gpu: int | None) -> None:
    storage = storage_of(value)
    # A fake or a meta tensor has a device of its own.
    if storage is not None and torch._C.StorageBase.device.__get__(storage).type == "cpu":
        follow(storage, None if gpu is None or not _open else ledger_of(_open[-1], gpu))
        setattr(storage, _MARK, gpu)
        if gpu is not None and _open:
            _open[-1].gpus.storages[id(storage)] = storage


def block() -> Device:
    """For code that only runs inside one."""
    return _open[-1]


def gpu_named(name: Any) -> int | None:
    """The GPU that a `device` argument names, or `None` for any other device."""
    device = innermost()
    assert device is not None
    if isinstance(name, int) and not isinstance(name, bool):
        return device.gpus.checked(name)
    if isinstance(name, str):
        with torch._C.DisableTorchFunction():
            name = torch.device(name)
    if isinstance(name, torch.device) and name.type == "cuda":
        return device.gpus.checked(name.index)
    return None


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """Among an operator's arguments or results, which nest no deeper than a list."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (one for one in value if isinstance(one, torch.Tensor))


def first_gpu(tensors: Iterable[Any]) -> int | None:
    return next((gpu for gpu in map(gpu_of, tensors) if gpu is not None), None)


def place_new(result: Any, inputs: Iterable[Any], gpu: int | None) -> None:
    """Results that share an input's memory stay where that is."""
    old = [storage_of(one) for one in inputs]
    for tensor in tensors_in(result if isinstance(result, list | tuple) else [result]):
        storage = storage_of(tensor)
        if not any(storage is one for one in old):
            place(storage, gpu)
