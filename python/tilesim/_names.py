"""Which of a GPU kernel's names belongs to which part of shared and tensor memory.

A name or an index that might be wrong is left out, and findings then describe the place.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from tilesim._launch import ElementLayout, Scratch

_NO_SWIZZLE = 16


@dataclasses.dataclass
class Allocation:
    memory: Literal["shared", "tensor"]
    start: int
    size: int
    layout: ElementLayout | None = None
    may_be_union: bool = False
    """Whether views of its parts may pass for buffers of their own."""
    is_reused: bool = False
    """Whether an earlier buffer had some of its memory."""
    is_barrier: bool = False
    name: str | None = None
    staged: set[str | None] = dataclasses.field(default_factory=set)
    """The arrays that are copied to or from it; `None` for one without a name."""

    @property
    def label(self) -> str | None:
        if self.name or len(self.staged) != 1 or None in self.staged:
            return self.name
        return f"the staging buffer of `{next(iter(self.staged))}`"

    def overlaps(self, other: "Allocation") -> bool:
        end = min(self.start + self.size, other.start + other.size)
        return self.memory == other.memory and max(self.start, other.start) < end

    def can_be_taken_for(self, other: "Allocation") -> bool:
        if self.memory == "tensor" or self.may_be_union:
            return self.overlaps(other)
        return (self.memory, self.start, self.size) == (other.memory, other.start, other.size)


class Names:
    def __init__(self) -> None:
        self._allocations: list[Allocation] = []
        self._open: dict[int, Allocation] = {}
        """By the `id` of the reference that JAX's lowering holds while it is in scope."""
        self._arrays: dict[int, tuple[object, str]] = {}
        """By `id` too. Holding the reference keeps that from being used again."""

    @contextlib.contextmanager
    def scope(self, ref: object, allocation: Allocation) -> Iterator[None]:
        allocation.is_reused = any(map(allocation.overlaps, self._allocations))
        self._allocations.append(allocation)
        self._open[id(ref)] = allocation
        try:
            yield
        finally:
            del self._open[id(ref)]

    def bind(self, names: Iterable[str], refs: Iterable[object]) -> None:
        """Takes the arguments of one of the user's functions. The outermost name stays."""
        for name, ref in zip(names, refs, strict=False):
            if allocation := self._open.get(id(ref)):
                allocation.name = allocation.name or name
            elif name:
                self._arrays.setdefault(id(ref), (ref, name))

    def buffers(self, refs: Iterable[object]) -> list[Allocation]:
        allocations = (self._open.get(id(ref)) for ref in refs)
        return [one for one in allocations if one and not one.is_barrier]

    def note_copy(self, array: object, buffer: object) -> None:
        """A pipeline's buffers have no names of the user's, so they go by what they hold."""
        if allocation := self._open.get(id(buffer)):
            allocation.staged.add(self._arrays.get(id(array), (None, None))[1])

    def rearrange(self, start: int, shape: Sequence[int], transforms: Iterable[Any]) -> None:
        """Takes the transforms that Mosaic has inferred for a view of shared memory."""
        for allocation in self._allocations:
            old = allocation.layout
            if old and (allocation.memory, allocation.start) == ("shared", start):
                new = element_layout(shape, old.element_bits, old.dtype, transforms)
                is_plain = not old.tile and old.swizzle == _NO_SWIZZLE
                if old.shape == tuple(shape):
                    allocation.layout = new if is_plain or new == old else None

    def scratch(self) -> tuple[Scratch, ...]:
        """Scopes that follow one another use the same memory, perhaps under different names."""
        found = []
        for one in self._allocations:
            rivals = [other for other in self._allocations if other.can_be_taken_for(one)]
            if one.label and all(other.label == one.label for other in rivals):
                shapes = {(other.start, other.layout) for other in rivals}
                layout = one.layout if len(shapes) == 1 else None
                found.append(Scratch(one.label, one.memory, one.start, one.size, layout))
        return tuple(dict.fromkeys(found))


def shared_allocation(
    start: int, shape: Sequence[int], bits: int, dtype: str | None, transforms: object
) -> Allocation:
    """`transforms` is a tuple only if `shape` is the one that the user wrote."""
    layout = None
    if isinstance(transforms, tuple):
        layout = element_layout(shape, bits, dtype, transforms)
    may_be_union = layout is None and len(shape) == 1 and bits == 8
    return Allocation("shared", start, math.prod(shape) * bits // 8, layout, may_be_union)


def element_layout(
    shape: Sequence[int], bits: int, dtype: str | None, transforms: Iterable[Any] = ()
) -> ElementLayout | None:
    """Understands one tiling and one swizzle, as Pallas's objects or as Mosaic's attributes."""
    tile: tuple[int, ...] = ()
    swizzle = _NO_SWIZZLE
    for transform in transforms:
        if hasattr(transform, "tiling") and not tile:
            tile = tuple(transform.tiling)
        elif hasattr(transform, "swizzle"):
            swizzle = int(transform.swizzle)
        else:
            return None
    return ElementLayout(tuple(shape), bits, tile, swizzle, dtype)
