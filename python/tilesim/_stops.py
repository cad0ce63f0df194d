"""Callbacks at a source line, or on a write."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilesim import _native
from tilesim._arguments import file_and_line, whole_number
from tilesim._launch import Target

if TYPE_CHECKING:
    from tilesim._memory import Memory

_ANY_INDEX = range(2**32)


@dataclasses.dataclass(frozen=True)
class Stop:
    """A kernel's state, as a callback gets it and may keep it. Other chips' fields are `None`."""

    file: str
    """The source file of the line that is about to run, or that has just written."""
    line: int
    """Counted from 1."""
    where: str
    """The warp or core and its place in the grid, as a finding would say it."""
    memory: "Memory" = dataclasses.field(repr=False)
    """A copy of the on-chip memories at that moment."""
    device: int
    """Its place in the mesh, in row-major order; 0 if there is only one."""
    block: tuple[int, int, int] | None = None
    """A GPU block's x, y and z in the grid."""
    warp: int | None = None
    """Counted from 0 within the block. Four warps make a warpgroup."""
    core: int | None = None
    """A TPU's core, counted from 0 within the device."""
    step: tuple[int, ...] | None = None
    """A TPU's index along each axis of the grid."""


@dataclasses.dataclass(frozen=True)
class Watch:
    """A breakpoint or watchpoint for `emulate(stops=...)`, from `at_line` or `on_write`."""

    description: str
    """Such as "at kernel.py:12". The warning about a stop that is never reached quotes it."""
    _callback: Callable[[Stop], object] = dataclasses.field(repr=False)
    _record: Mapping[str, Any] = dataclasses.field(repr=False)


def at_line(
    place: str,
    callback: Callable[[Stop], object],
    *,
    block: Sequence[int] | None = None,
    warp: int | None = None,
    step: Sequence[int] | None = None,
    device: int | None = None,
) -> Watch:
    """Calls `callback` whenever a warp or a core is about to run a line, such as "kernel.py:12".

    `block` and `warp` pick a GPU's warps as findings name them, `step` a TPU's grid step, and
    `device` a place in the mesh.
    """
    file, line = file_and_line("at_line", place)
    trigger = {"line": {"file": file, "line": line}}
    return _watch(f"at {place}", callback, trigger, block, warp, step, device)


def on_write(
    buffer: str,
    callback: Callable[[Stop], object],
    *,
    index: Sequence[int] | None = None,
    block: Sequence[int] | None = None,
    warp: int | None = None,
    step: Sequence[int] | None = None,
    device: int | None = None,
) -> Watch:
    """Calls `callback` after each write to an on-chip buffer, or only to its element `index`.

    The other arguments are those of `at_line`, and pick the writer.
    """
    if not isinstance(buffer, str):
        raise TypeError(f"buffer must be a name such as 'acc_ref', not {buffer!r}")
    element = _indices("index", index)
    trigger = {"write": {"buffer": buffer, "index": element}}
    description = f"on writes to `{buffer}{'' if element is None else element}`"
    return _watch(description, callback, trigger, block, warp, step, device)


def _watch(
    description: str,
    callback: Callable[[Stop], object],
    trigger: Mapping[str, object],
    block: object,
    warp: object,
    step: object,
    device: object,
) -> Watch:
    if not callable(callback):
        raise TypeError(f"callback must be a function of one argument, not {callback!r}")
    if (xyz := _indices("block", block)) is not None and len(xyz) > 3:
        raise ValueError(f"block must be at most (x, y, z), not {block!r}")
    record = {
        "trigger": trigger,
        "block": None if xyz is None else [*xyz, 0, 0, 0][:3],
        "warp": None if warp is None else whole_number("warp", warp, range(32)),
        "step": _indices("step", step),
        "device": None if device is None else whole_number("device", device, _ANY_INDEX),
    }
    return Watch(description, callback, record)


def _indices(name: str, value: object) -> list[int] | None:
    if value is None:
        return None
    parts = value if isinstance(value, Iterable) else [value]
    return [whole_number(f"each part of {name}", part, _ANY_INDEX) for part in parts]


class Stops:
    """The watches of one `emulate` block."""

    def __init__(self, watches: object, target: Target) -> None:
        self._watches: list[Watch] = list(watches) if isinstance(watches, Iterable) else []
        if not isinstance(watches, Iterable) or not all(type(w) is Watch for w in self._watches):
            raise TypeError(f"stops must be a list of `at_line` and `on_write`, not {watches!r}")
        for name in ("step",) if target.family == "GPU" else ("block", "warp"):
            if any(watch._record[name] is not None for watch in self._watches):
                raise ValueError(f"a stop cannot pick a {name} on a {target.family}")
        self._unreached = set(range(len(self._watches)))

    def to_json(self) -> str:
        return json.dumps([watch._record for watch in self._watches])

    def call(self, hit: str, snapshot: _native.Snapshot, own_device: int | None) -> None:
        from tilesim._memory import Memory

        record: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(hit).items()
        }
        watch = self._watches[number := record.pop("watch")]
        record["device"] = record["device"] or own_device or 0
        if watch._record["device"] in (None, record["device"]):
            self._unreached.discard(number)
            watch._callback(Stop(**record, memory=Memory(snapshot)))

    def complaints(self) -> Iterator[str]:
        for number in sorted(self._unreached):
            yield (
                f"the stop {self._watches[number].description} was never reached: check its "
                "filters, and that the kernel runs that line or has that element"
            )
