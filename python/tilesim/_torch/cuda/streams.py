"""Streams. Work runs at once, in program order, so a stream is only a name."""

import itertools
import threading
from typing import Any

import torch

from tilesim._gpus import Gpus
from tilesim._torch import capture
from tilesim._torch.cuda import generic
from tilesim._torch.cuda.answers import Patches, answering, behaving_as, blank, nothing

_CUDA = 1
"""In `c10::DeviceType`."""
_HIGHEST_PRIORITY = -3
_numbers = itertools.count(1)


class _Current(threading.local):
    def __init__(self) -> None:
        self.ids: dict[int, int] = {}
        """By GPU. The default stream's is 0."""
        self.entered: list[Any] = []


def _new_id(priority: int) -> int:
    """As in c10: it is odd and holds the priority. An even one is an external stream's handle."""
    return next(_numbers) << 5 | -max(_HIGHEST_PRIORITY, min(priority, 0)) << 1 | 1


def patches(gpus: Gpus) -> Patches:
    current = _Current()

    def resolved(index: int) -> int:
        return gpus.current if index < 0 else gpus.checked(index)

    def current_id(index: int) -> int:
        return current.ids.get(resolved(index), 0)

    def select(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
        gpus.current = resolved(device_index)
        current.ids[gpus.current] = stream_id

    class Stream:
        stream_id = device_index = 0
        device_type = _CUDA
        device = property(lambda self: torch.device("cuda", self.device_index))
        cuda_stream = native_handle = property(lambda self: self.stream_id)
        priority = property(lambda self: -(self.stream_id >> 1 & 15) if self.stream_id & 1 else 0)

        def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> Any:
            stream = blank(cls)
            if "stream_id" in known:
                stream.stream_id, stream.device_index = known["stream_id"], known["device_index"]
            else:
                stream.stream_id = known.get("stream_ptr", _new_id(priority))
                stream.device_index = resolved(torch.cuda._get_device_index(device, optional=True))
            return stream

        __init__ = nothing
        synchronize = capture.wait

        def __eq__(self, other: Any) -> bool:
            is_stream = isinstance(other, torch.cuda.Stream)
            return is_stream and (self.stream_id, self.device) == (other.stream_id, other.device)

        def __ne__(self, other: object) -> bool:
            return not self == other

        def __hash__(self) -> int:
            return hash((self.stream_id, self.device_index))

        def __enter__(self: Any) -> Any:
            current.entered.append(torch.cuda.StreamContext(self))
            current.entered[-1].__enter__()
            return self

        def __exit__(self, *raised: object) -> None:
            current.entered.pop().__exit__(*raised)

        def query(self) -> bool:
            return True

        def is_capturing(self) -> bool:
            return self.stream_id != 0 and torch.cuda.is_current_stream_capturing()

        @staticmethod
        def priority_range() -> tuple[int, int]:
            return 0, _HIGHEST_PRIORITY

    def external(cls: type, stream_ptr: int, device: Any = None, **more: int) -> Any:
        return Stream.__new__(cls, device, stream_ptr=stream_ptr, **more)

    yield behaving_as(Stream, torch.cuda.Stream)
    yield behaving_as(type("", (), {"__new__": external}), torch.cuda.ExternalStream)
    yield from generic.patches()
    debug_mode = [0]
    yield answering(
        torch._C,
        _cuda_getCurrentStream=lambda index: (current_id(index), resolved(index), _CUDA),
        _cuda_getCurrentRawStream=current_id,
        _cuda_getDefaultStream=lambda index: (0, resolved(index), _CUDA),
        _cuda_getStreamFromExternal=lambda handle, index: (handle, resolved(index), _CUDA),
        _cuda_setStream=select,
        _cuda_synchronize=capture.wait,
        _cuda_sleep=nothing,
        _cuda_set_sync_debug_mode=lambda mode: debug_mode.__setitem__(0, mode),
        _cuda_get_sync_debug_mode=lambda: debug_mode[0],
        _accelerator_getStream=torch.cuda.current_stream,
        _accelerator_setStream=torch.cuda.set_stream,
        _accelerator_synchronizeDevice=torch.cuda.synchronize,
    )
