"""A call of a PTX entry on memory of this process."""

import functools
import json
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilesim import _native
from tilesim._device import Device
from tilesim._launch import Array, Launch, Producer, Site

type Lent = tuple[int, int, bool]
type Param = Mapping[str, Any]
"""As docs/reference/formats.md has them."""

_NOT_THE_USERS = ("tilesim", "triton", "torch", "tilelang", "contextlib")
_MOST_DESCRIBED = 64
_ALIGNMENT = 16
"""What compilers and TMA care about. A buffer keeps its address modulo this."""


class View(NamedTuple):
    """An array, and the allocation that it is a part of. A kernel may reach all of that."""

    address: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...] | None
    """Absent unless the array is dense and fills the allocation."""
    allocation: range
    owner: object
    """Keeps the allocation alive."""
    is_writable: bool = True

    def whole(self, name: str) -> Array:
        """The allocation, as a launch's buffer."""
        lead = self.allocation.start % _ALIGNMENT
        count, rest = divmod(lead + len(self.allocation), self.element_bytes)
        if rest:
            return _array("uint8", (lead + len(self.allocation),), name)
        return _array(self.dtype, (count,) if lead or self.shape is None else self.shape, name)

    def lent(self) -> Lent:
        return self.allocation.start, len(self.allocation), self.is_writable


@functools.lru_cache(1024)
def _array(dtype: str, shape: tuple[int, ...], name: str) -> Array:
    return Array(dtype, shape, name, None)


class Call:
    """Collects the allocations that a launch borrows."""

    def __init__(self, producer: Producer | None = None) -> None:
        self._producer = producer
        self.buffers: dict[range, tuple[Array, View]] = {}

    def pointer(self, name: str, view: View) -> Param:
        whole = view.allocation
        known = self.buffers.get(whole)
        array = view.whole(name) if known is None else known[0]
        if known is None or view.is_writable:
            self.buffers[whole] = array, view
        offset = view.address - whole.start + whole.start % _ALIGNMENT
        return {"buffer": array.name, "dtype": array.dtype, "shape": array.shape, "offset": offset}

    def run(
        self,
        device: Device,
        module: tuple[str, _native.Module | None],
        record: Param,
        others: Callable[[], Iterable[tuple[str, View]]] = tuple,
    ) -> None:
        """`record` is the call's JSON. A kernel that follows pointers may also reach `others`.

        `module` is the PTX, and the module if the caller has loaded it.
        """
        if (graph := device.gpus.recording) is not None:
            graph.append(functools.partial(self.run, device, module, record, others))
            return
        # Describing a launch takes longer than running a small one, and programs repeat theirs.
        key = module, self._producer, _users_line(), pickle.dumps(record)
        if (described := device.described.get(key)) is None:
            if len(device.described) >= _MOST_DESCRIBED:
                device.described.clear()
            described = device.described[key] = self._describe(device, module, record)
        launch, entry = described
        held: list[tuple[str, View]] = []

        def reachable() -> list[tuple[str, Lent]]:
            held.extend(others())
            return [(json.dumps(vars(view.whole(name))), view.lent()) for name, view in held]

        memory = [view.lent() for _, view in self.buffers.values()], reachable
        kept, error = device.execute(launch, functools.partial(device.native.launch, entry, memory))
        device.note(launch, kept)
        if error is not None:
            raise error

    def _describe(
        self, device: Device, module: tuple[str, _native.Module | None], record: Param
    ) -> tuple[Launch, _native.Entry]:
        """The record's parameters name each of the buffers, with its type and shape."""
        text, loaded = module
        launch = Launch(
            target=device.target.name,
            name=record["entry"],
            module=text,
            inputs=(),
            outputs=tuple(array for array, _ in self.buffers.values()),
            aliases=(),
            call_site=call_site(),
            function_sites={},
            compiler_params={},
            mesh=(),
            communicates=False,
            scratch=(),
            ptx=record,
            producer=self._producer,
        )
        return launch, _native.Entry(loaded or load(device, text)[1], launch._json(module=""))


def load(device: Device, text: str, file: str | None = None) -> tuple[str, _native.Module]:
    return text, device.ask(_native.Module, text, file or "<ptx>", device.target.name)


def any_integer(value: int) -> Param:
    return {"int": value} if value < 2**63 else {"u64": value}


def any_float(value: float) -> Param:
    return {"float_bits": int.from_bytes(struct.pack("<d", value), "little")}


def tensor_map(
    base: Param, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], **more: object
) -> Param:
    """`strides` are in bytes, and leave out the last dimension."""
    lists = {"shape": shape, "strides": strides, "box": box}
    fields = {name: [int(one) for one in values] for name, values in lists.items()}
    return {"tensor_map": {"base": base, **fields, **more}}


def call_site() -> Site:
    """The first line up the stack that is neither tilesim's nor a framework's."""
    return Site(*_users_line())


def _users_line() -> tuple[str, int]:
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
