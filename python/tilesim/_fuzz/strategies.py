"""A space that Hypothesis draws from and shrinks in."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import hypothesis
from hypothesis import strategies

from tilesim._fuzz.space import Config, FirstFailing, Labels, label, literal, values_of

_MAX_SHRINKS = 100


class Strategies:
    size = math.inf

    def __init__(self, space: Any, seed: int, count: int) -> None:
        if isinstance(space, Mapping):
            space = strategies.fixed_dictionaries({n: _field(n, it) for n, it in space.items()})
        self._strategy, self._seed, self._count = space, seed, count
        self._drawn: list[Config] = []
        self._search(self._note)
        if not self._drawn:
            raise ValueError("the space is empty: Hypothesis can draw nothing from it")

    def _note(self, config: object) -> bool:
        if not isinstance(config, Mapping):
            raise TypeError(f"a strategy for a whole space must give dicts, not {config!r}")
        self._drawn.append(config)
        return False

    def _search(self, fails: Callable[[Any], bool]) -> Config | None:
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            database=None,
            deadline=None,
            max_examples=self._count,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(hypothesis.errors.NoSuchExample, hypothesis.errors.Unsatisfiable):
            rng = random.Random(self._seed)
            found: Config = hypothesis.find(self._strategy, fails, settings=settings, random=rng)
            return found
        return None

    def draw(self) -> Iterator[Config]:
        return iter(self._drawn)

    def shrink(self, config: Config, first_failing: FirstFailing) -> Config:
        """One seed draws the same again. No config runs until `config` has come round."""
        known = {str(self.labels(config)): True}
        has_come = False

        def fails(other: Config) -> bool:
            nonlocal has_come
            key = str(self.labels(other))
            if has_come and key not in known and len(known) <= _MAX_SHRINKS:
                known[key] = first_failing([other]) is not None
            has_come |= known.get(key, False)
            return known.get(key, False)

        return self._search(fails) or config

    def labels(self, config: Config) -> Labels:
        return {name: label(value) for name, value in config.items()}

    def restore(self, labels: Labels) -> Config:
        def value(name: str, text: str) -> Any:
            found = [it[name] for it in self._drawn if name in it and label(it[name]) == text]
            return found[0] if found else literal(name, text)

        return {name: value(name, text) for name, text in labels.items()}


def _field(name: str, values: Any) -> strategies.SearchStrategy[Any]:
    if isinstance(values, strategies.SearchStrategy):
        return values
    return strategies.sampled_from(values_of(name, values))
