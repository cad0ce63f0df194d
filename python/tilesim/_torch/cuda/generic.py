"""`torch.Stream` and `torch.Event`, which serve any device. They are C types, and immutable."""

from typing import Any
from unittest import mock

import torch

from tilesim._torch.cuda.answers import Patches


class _StandIn(type):
    """A class in place of its base. For a GPU it makes what `torch.cuda` has of the same name."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: type) -> bool:
        if cls not in (Stream, Event):
            return super().__subclasscheck__(other)
        return issubclass(other, (cls.__bases__[0], getattr(torch.cuda, cls.__name__)))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in (Stream, Event):
            return super().__call__(*args, **kwargs)
        is_in_block = getattr(torch, cls.__name__) is cls
        made = _on_gpu(cls, *args, **kwargs) if is_in_block else None
        return made or cls.__bases__[0](*args, **kwargs)


class Stream(torch.Stream, metaclass=_StandIn):  # type: ignore[misc]
    __module__ = "torch"


class Event(torch.Event, metaclass=_StandIn):  # type: ignore[misc]
    __module__ = "torch"


def _on_gpu(cls: type, *args: Any, **options: Any) -> Any:
    if cls is Stream and (len(args) > 1 or "stream_id" in options):
        known = (
            dict(zip(("stream_id", "device_index", "device_type"), args, strict=False)) | options
        )
        is_gpu = known.get("device_type") == torch.cuda.Stream.device_type
        return torch.cuda.Stream(**known) if is_gpu else None
    device = options.pop("device", args[0] if args else None)
    if not (device is None or isinstance(device, int) or torch.device(device).type == "cuda"):
        return None
    return torch.cuda.Stream(device, **options) if cls is Stream else torch.cuda.Event(**options)


def patches() -> Patches:
    for module in (torch, torch._C):
        yield mock.patch.multiple(module, Stream=Stream, Event=Event)
