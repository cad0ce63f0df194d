"""Storages on a GPU, through which `torch.save` and `torch.load` keep a tensor's device."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._torch.placement import Patch, gpu_named, gpu_of, on_host, place
from tilesim._torch.refusals import refusal
from tilesim._torch.tensors import device_of, told

_to, _validate_device = torch.storage._to, torch.serialization._validate_device


def patches(_: Device) -> Iterator[Patch]:
    device = told(torch._C.StorageBase, "device", device_of)
    yield mock.patch.object(torch.UntypedStorage, "device", device)
    yield mock.patch.object(torch.UntypedStorage, "__new__", staticmethod(_new))
    yield mock.patch.object(torch.storage, "_to", _moved)
    yield mock.patch.object(torch.UntypedStorage, "_share_cuda_", _refuse_to_share)
    yield mock.patch.object(torch.serialization, "_validate_device", _loaded_device)


def _new(kind: type, *args: Any, **kwargs: Any) -> Any:
    gpu = gpu_named(kwargs.get("device"))
    kwargs |= {} if gpu is None else {"device": "cpu"}
    place(storage := torch._C.StorageBase.__new__(kind, *args, **kwargs), gpu)
    return storage


def _moved(storage: Any, device: Any, non_blocking: bool = False) -> Any:
    gpu = gpu_named(device)
    if gpu is None and device.type != "cpu":
        return _to(storage, device, non_blocking)
    if gpu == gpu_of(storage):
        return storage
    with on_host():
        copy = storage.clone()
    place(copy, gpu)
    return copy


def _loaded_device(location: Any, backend: str) -> Any:
    """A file may name a GPU that the program has not."""
    gpu = gpu_named(location) if backend == "cuda" else None
    return _validate_device(location, backend) if gpu is None else device_of(gpu)


def _refuse_to_share(*_: Any) -> None:
    raise refusal("sending a `cuda` tensor to another process (CUDA IPC)")
