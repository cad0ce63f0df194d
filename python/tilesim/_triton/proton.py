"""Proton, Triton's profiler, with sessions that record nothing and need no CUPTI."""

import contextlib
import copy
import itertools
import json
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tilesim._device import Device
from tilesim._timing import stand_in_milliseconds

_WORK = ("bytes", "flops", "flops8", "flops16", "flops32", "flops64")


class _Idle:
    def __getattr__(self, _: str) -> Callable[..., None]:
        return lambda *_, **__: None


class _Sessions(_Idle):
    """Stands for `libproton`."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def start(self, name: str, *_: object) -> int:
        stand_in_milliseconds()
        self._names[session := next(self._numbers)] = name
        return session

    def get_data(self, *_: object) -> str:
        """One frame, with the metrics from which Proton's viewer derives its own."""
        time = {"time (ns)": 1e6 * stand_in_milliseconds(), "count": 1}
        frame = {"name": "tilesim measures nothing", "type": "function"}
        root = {"frame": frame, "metrics": time | dict.fromkeys(_WORK, 0), "children": []}
        return json.dumps([root, {}])

    def finalize(self, session: int, *_: object) -> None:
        if name := self._names.pop(session, None):
            pathlib.Path(f"{name}.hatchet").write_text(self.get_data())

    def finalize_all(self, *_: object) -> None:
        for session in list(self._names):
            self.finalize(session)


def patches(_: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    # The package has a function of this module's name.
    profile, sessions = sys.modules["triton.profiler.profile"], _Sessions()
    # Scopes look at the original flags, and so stay off.
    stand_ins = {"libproton": sessions, "HookManager": _Idle(), "flags": copy.copy(profile.flags)}
    yield mock.patch.multiple(profile, _check_env=lambda _: None, **stand_ins)
    if data := sys.modules.get("triton.profiler.data"):
        yield mock.patch.object(data, "libproton", sessions)
