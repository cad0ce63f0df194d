"""A space whose every field has a list of values. Earlier values count as smaller."""

import ast
import itertools
import math
import numbers
import random
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

Config = Mapping[str, Any]
Labels = dict[str, str]
FirstFailing = Callable[[Iterable[Config]], Config | None]
"""Tries configs in order, and returns the first that fails for the cause in hand."""

_EDGE_SHARE = 0.5
_REDRAWS = 20
_NEAR_START = 8
"""Shrinking tries this many values at a list's start one by one, and bisects the rest."""
_FEW_FIELDS = 4
_EXHAUSTIVE = {True: 96, False: 16}
"""Shrinking ends with so many of the smallest configs of all, by whether the fields are few."""
_ODD_ONES = 4

_Point = tuple[int, ...]


class Space(Protocol):
    size: float

    def draw(self) -> Iterator[Config]: ...

    def shrink(self, config: Config, first_failing: FirstFailing) -> Config: ...

    def labels(self, config: Config) -> Labels:
        """A text for each value, by which `restore` finds it in another process."""

    def restore(self, labels: Labels) -> Config: ...


def label(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def literal(name: str, text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"the space no longer has the value {text!r} for {name!r}") from None


def values_of(name: object, values: Any) -> Sequence[Any]:
    if not isinstance(name, str):
        raise TypeError(f"the fields of a space must be strings, not {name!r}")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name!r} needs a list of values or a strategy, not {values!r}")
    if isinstance(values, range):
        ordered: Sequence[Any] = values if values.step > 0 else values[::-1]
    else:
        ordered = sorted(values, key=label) if isinstance(values, set | frozenset) else list(values)
        if all(isinstance(it, numbers.Real) and not isinstance(it, bool) for it in ordered):
            ordered = sorted(ordered, key=abs)
    if not ordered:
        raise ValueError(f"the space is empty: {name!r} has no values")
    return ordered


class Product:
    def __init__(self, fields: Mapping[str, Any], seed: int) -> None:
        self._fields = {name: values_of(name, values) for name, values in fields.items()}
        self._lengths = [len(values) for values in self._fields.values()]
        self._edges = [_edges(values) for values in self._fields.values()]
        self._seed = seed
        self.size: float = math.prod(self._lengths)

    def draw(self) -> Iterator[Config]:
        """Every config comes once before any comes again."""
        rng = random.Random(self._seed)
        while True:
            seen: set[_Point] = set()
            while len(seen) < self.size:
                point = next(it for it in self._offers(rng) if it not in seen)
                seen.add(point)
                yield self._config(point)

    def _offers(self, rng: random.Random) -> Iterator[_Point]:
        def position(length: int, edges: Sequence[int]) -> int:
            return rng.choice(edges) if rng.random() < _EDGE_SHARE else rng.randrange(length)

        yield (0,) * len(self._lengths)
        yield tuple(length - 1 for length in self._lengths)
        for _ in range(_REDRAWS):
            yield tuple(map(position, self._lengths, self._edges))
        while True:
            yield tuple(map(rng.randrange, self._lengths))

    def _config(self, point: _Point) -> Config:
        return {name: it[at] for (name, it), at in zip(self._fields.items(), point, strict=True)}

    def _position(self, name: str, value: Any) -> int:
        values = self._fields[name]
        if isinstance(values, range):
            return values.index(value)
        return next(at for at, other in enumerate(values) if other is value)

    def shrink(self, config: Config, first_failing: FirstFailing) -> Config:
        """The smallest config has the least sum of positions in the lists."""

        def improved(points: Iterable[_Point]) -> _Point | None:
            found = first_failing(map(self._config, points))
            return (
                None if found is None else tuple(itertools.starmap(self._position, found.items()))
            )

        point, axes = tuple(itertools.starmap(self._position, config.items())), range(len(config))
        while True:
            before = point
            for axis in axes:
                point = improved(_lowered(point, axis, self._edges[axis])) or point
            if point == before:
                point = improved(_joint_moves(point)) or improved(self._below(point)) or point
            if point == before:
                return self._config(point)

    def _below(self, point: _Point) -> Iterator[_Point]:
        def with_sum(total: int, lengths: Sequence[int]) -> Iterator[_Point]:
            if not lengths:
                yield ()
                return
            room = sum(length - 1 for length in lengths[1:])
            for first in range(max(0, total - room), min(total + 1, lengths[0])):
                yield from ((first, *rest) for rest in with_sum(total - first, lengths[1:]))

        ascending = (it for total in range(sum(point) + 1) for it in with_sum(total, self._lengths))
        count = _EXHAUSTIVE[sum(length > 1 for length in self._lengths) <= _FEW_FIELDS]
        return itertools.islice(itertools.takewhile(point.__ne__, ascending), count)

    def labels(self, config: Config) -> Labels:
        return {name: self._label(name, self._position(name, it)) for name, it in config.items()}

    def _label(self, name: str, position: int) -> str:
        """Values that print alike, as lambdas do, are numbered."""
        values = self._fields[name]
        text = label(values[position])
        twins = 0 if isinstance(values, range) else [*map(label, values[:position])].count(text)
        return f"{text} #{twins}" if twins else text

    def restore(self, labels: Labels) -> Config:
        def value(name: str) -> Any:
            values = self._fields[name]
            places = () if isinstance(values, range) else range(len(values))
            found = [values[at] for at in places if self._label(name, at) == labels[name]]
            return found[0] if found else literal(name, labels[name])

        if set(labels) != set(self._fields):
            raise ValueError(f"the case has the fields {[*labels]}, not {[*self._fields]}")
        return {name: value(name) for name in self._fields}


def _edges(values: Sequence[Any]) -> Sequence[int]:
    """A list's ends, and the few integers in it that are aligned less than most."""
    last = len(values) - 1
    edges = [0, 0, min(1, last), last, last]
    if isinstance(values, list) and all(type(value) is int for value in values):
        alignments = [value & -value for value in values]
        usual = statistics.median(alignments)
        edges += [at for at, own in enumerate(alignments) if own < usual][:_ODD_ONES]
    return edges


def _lowered(point: _Point, axis: int, edges: Sequence[int]) -> Iterator[_Point]:
    at = point[axis]
    halves = (at - (at >> shift) for shift in range(1, at.bit_length()))
    for lower in sorted({*range(min(at, _NEAR_START)), *halves, *filter(at.__gt__, edges)}):
        yield (*point[:axis], lower, *point[axis + 1 :])


def _joint_moves(point: _Point) -> Iterator[_Point]:
    """Fields that fail together, such as a size and its block, may only shrink together."""
    for pair in itertools.combinations((axis for axis, at in enumerate(point) if at), 2):
        for lower in (lambda _: 0, lambda at: at // 2, lambda at: at - 1):
            yield tuple(lower(at) if axis in pair else at for axis, at in enumerate(point))
