"""Events. Work runs at once, so each is complete as soon as it is recorded."""

import itertools
from typing import Any

import torch

from tilesim._timing import stand_in_milliseconds
from tilesim._torch.cuda.answers import Patches, behaving_as, blank, nothing
from tilesim._torch.cuda.refusals import refusing

_handles = itertools.count(16, 16)


class _Event:
    device = None
    """Both are set when it is first recorded."""
    cuda_event = 0
    event_id = property(lambda self: self.cuda_event)
    _is_timed = False

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        event = blank(cls)
        event._is_timed = enable_timing
        return event

    __init__ = wait = synchronize = nothing
    ipc_handle = refusing("CUDA IPC", "torch.cuda.Event.ipc_handle")
    from_ipc_handle = refusing("CUDA IPC", "torch.cuda.Event.from_ipc_handle")

    def record(self, stream: Any = None) -> None:
        device = (stream or torch.cuda.current_stream()).device
        if self.device not in (None, device):
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device {device}."
            )
        self.device, self.cuda_event = device, self.cuda_event or next(_handles)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "_Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.cuda_event and end_event.cuda_event):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return stand_in_milliseconds()


def patches() -> Patches:
    yield behaving_as(_Event, torch.cuda.Event)
