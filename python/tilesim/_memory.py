"""A chip's memories at one moment, by the kernel's own names."""

import dataclasses
import functools
import json
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tilesim import _native
from tilesim._launch import Site


@dataclasses.dataclass(frozen=True)
class Barrier:
    """An mbarrier or a semaphore. The fields that belong to the other kind are `None`."""

    name: str
    """Its name in the kernel. An element of an array has its index, as in "full[1]"."""
    owner: str
    """The block or core that has it, such as "block (0, 0, 0)"."""
    phase: int | None
    """How many phases have completed."""
    pending_arrivals: int | None
    """How many arrivals the current phase still lacks."""
    pending_bytes: int | None
    """How many bytes of copies the current phase still expects."""
    count: int | None
    """A semaphore's value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """One buffer of one block or core. Its arrays are read-only copies."""

    name: str
    """The kernel's own name for it, or else a description."""
    space: str
    """"SMEM", "TMEM" or "VMEM"."""
    owner: str
    """The block or core that has it, such as "block (0, 0, 0)"."""
    dtype: str
    """The type of `values`, by JAX's name, such as "bfloat16"."""
    shape: tuple[int, ...]
    """The shape of `values`, `defined` and `lines`."""
    is_logical: bool
    """Whether its layout is known. If not, its elements are bytes, or the cells of TMEM."""
    _source: tuple[_native.Snapshot, int] = dataclasses.field(repr=False)

    @functools.cached_property
    def _elements(self) -> tuple[list[bytes], list[tuple[str, int]]]:
        snapshot, number = self._source
        return snapshot.elements(number)

    def _field(self, number: int, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        return np.frombuffer(self._elements[0][number], dtype).reshape(self.shape)

    @property
    def values(self) -> npt.NDArray[Any]:
        """The elements as the kernel indexes them, with any tiling and swizzle undone."""
        return self._field(0, getattr(ml_dtypes, self.dtype, self.dtype))

    @property
    def defined(self) -> npt.NDArray[np.bool]:
        """Which elements were written, with values that do not depend on uninitialized memory."""
        return self._field(1, np.bool)

    @property
    def lines(self) -> npt.NDArray[np.uint32]:
        """The number of the line that last wrote each element, or 0."""
        numbers = np.array([line for _, line in self._elements[1]], np.uint32)
        return np.asarray(numbers[self._field(2, "<u4")])

    @property
    def raw(self) -> npt.NDArray[np.uint8]:
        """The bytes in the order of their addresses. TMEM goes lane by lane."""
        snapshot, number = self._source
        return np.frombuffer(snapshot.raw(number), np.uint8)

    def writer(self, *index: int) -> Site | None:
        """The file and the line that last wrote an element."""
        number = int(self._field(2, "<u4")[index])
        return Site(*self._elements[1][number]) if number else None


class Memory:
    """`memory["name"]` is a buffer of the block or core that has stopped."""

    def __init__(self, snapshot: _native.Snapshot) -> None:
        self._snapshot = snapshot
        record = json.loads(snapshot.describe())
        self.buffers = tuple(
            Buffer(**one | {"shape": tuple(one["shape"])}, _source=(snapshot, number))
            for number, one in enumerate(record["buffers"])
        )
        """The barriers and semaphores of the whole cluster, or of all cores."""
        self.barriers = tuple(Barrier(**one) for one in record["barriers"])

    def __getitem__(self, name: str) -> Buffer:
        if (position := self._snapshot.position(name)) is None:
            raise KeyError(self._missing(name))
        return self.buffers[position]

    def __contains__(self, name: str) -> bool:
        return self._snapshot.position(name) is not None

    def barrier(self, name: str) -> Barrier:
        """Finds a barrier or a semaphore by its name, or in an array as `"full[1]"`."""
        for barrier in self.barriers:
            if barrier.name == name:
                return barrier
        raise KeyError(f"no barrier is called {name!r}; there are {self._barrier_names()}")

    def _barrier_names(self) -> list[str]:
        return list(dict.fromkeys(barrier.name for barrier in self.barriers))

    def _missing(self, name: str) -> str:
        if any(own.partition("[")[0] == name for own in self._barrier_names()):
            return f"{name!r} is a barrier or a semaphore; use `memory.barrier`"
        return self._snapshot.missing(name)

    def __repr__(self) -> str:
        return "\n".join(map(repr, (*self.buffers, *self.barriers))) or "no buffers"
