"""A call of a PTX entry on memory of this process."""

import ctypes
import dataclasses
import os
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilesim._launch import Array, Launch, Share, Site

type Param = Mapping[str, Any]
"""As docs/ptx.md has them."""

_ALIGNMENT = 16
"""What compilers and TMA care about. A buffer keeps its address modulo this."""


@dataclasses.dataclass(frozen=True)
class View:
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


class Call:
    """The kernel works on copies, so a failed launch leaves the caller's arrays as they were."""

    def __init__(self) -> None:
        self._buffers: dict[range, tuple[Array, View]] = {}

    def pointer(self, name: str, view: View) -> Param:
        whole, lead = view.allocation, view.allocation.start % _ALIGNMENT
        if whole not in self._buffers:
            for other, (array, _) in self._buffers.items():
                if max(other.start, whole.start) < min(other.stop, whole.stop):
                    raise ValueError(f"`{name}` overlaps `{array.name}`, and neither is a view")
            count, rest = divmod(lead + len(whole), view.element_bytes)
            if rest:
                array = Array("uint8", (lead + len(whole),), name, None)
            else:
                shape = (count,) if lead or view.shape is None else view.shape
                array = Array(view.dtype, shape, name, None)
            self._buffers[whole] = (array, view)
        elif view.is_writable:
            self._buffers[whole] = (self._buffers[whole][0], view)
        array, offset = self._buffers[whole][0], lead + view.address - whole.start
        return {"buffer": array.name, "dtype": array.dtype, "shape": array.shape, "offset": offset}

    def run(
        self, target: str, module: str, record: Param, launch_now: Callable[[Launch, Share], None]
    ) -> None:
        """`record` is the call's JSON, whose pointers have all come from this object."""
        launch = Launch(
            target=target,
            name=record["entry"],
            module=module,
            inputs=(),
            outputs=tuple(array for array, _ in self._buffers.values()),
            aliases=(),
            call_site=_call_site(),
            function_sites={},
            compiler_params={},
            mesh=(),
            communicates=False,
            scratch=(),
            ptx=record,
        )
        copies = [bytearray(whole.start % _ALIGNMENT) + _read(whole) for whole in self._buffers]
        launch_now(launch, Share([], copies))
        changes = []
        for (whole, (array, view)), copy in zip(self._buffers.items(), copies, strict=True):
            if (new := bytes(copy[whole.start % _ALIGNMENT :])) != _read(whole):
                if not view.is_writable:
                    raise ValueError(f"the kernel writes to `{array.name}`, which is read-only")
                changes.append((whole.start, new))
        for start, new in changes:
            ctypes.memmove(start, new, len(new))


def _read(whole: range) -> bytes:
    return bytes((ctypes.c_char * len(whole)).from_address(whole.start)) if whole else b""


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


def _call_site() -> Site:
    """The first line up the stack that is neither tilesim's nor Triton's."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tilesim", "triton"):
        frame = frame.f_back
    return Site(os.fspath(frame.f_code.co_filename), frame.f_lineno) if frame else Site()
