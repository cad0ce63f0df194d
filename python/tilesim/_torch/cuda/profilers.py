"""A program that is instrumented for a profiler runs, but only the host's events are recorded."""

import itertools
import threading
import types
from typing import Any
from unittest import mock

import torch

from tilesim._timing import say_once
from tilesim._torch.cuda.answers import Patches, always, answering, nothing, own


class _Ranges(threading.local):
    """As NVTX does, both give the range's level, counted from 0."""

    depth = 0

    def push(self, _: str) -> int:
        self.depth += 1
        return self.depth - 1

    def pop(self) -> int:
        level, self.depth = self.depth - 1, max(self.depth - 1, 0)
        return level


def _profile_host(profile: Any, *args: Any, **options: Any) -> None:
    if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
        say_once("tilesim does not model time, so this program's profile has no events of the GPU")
        options |= {"use_device": None, "use_cpu": True}
    own(torch.autograd.profiler.profile, "__init__")(profile, *args, **options)


def patches() -> Patches:
    ranges, handles = _Ranges(), itertools.count(1)
    nvtx = types.SimpleNamespace(
        rangePushA=ranges.push,
        rangePop=ranges.pop,
        rangeStartA=lambda _: next(handles),
        rangeEnd=nothing,
        deviceRangeStart=lambda *_: next(handles),
        deviceRangeEnd=nothing,
        markA=nothing,
    )
    yield mock.patch.object(torch.cuda.nvtx, "_nvtx", nvtx)
    yield answering(torch.autograd.profiler.profile, __init__=_profile_host)
    yield answering(
        torch.autograd.profiler.emit_nvtx, __enter__=lambda self: self, __exit__=always(False)
    )
