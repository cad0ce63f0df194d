"""Makes autotuners check every config in each block, and keeps our timings from any real GPU."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from triton.runtime.autotuner import Autotuner


def run_once(launch: Callable[[], object], quantiles: Sequence[float], **_: object) -> list[float]:
    """A benchmark that finds all configs equally fast."""
    launch()
    return [1.0] * len(quantiles)


def patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Properties of the class, so that subclasses which have a `run` of their own see them too."""
    choices: dict[Any, Any] = {}

    def set_choices(tuner: Any, value: Any) -> None:
        choices[tuner] = value
        vars(tuner).setdefault("cache", copy.copy(value))

    def set_benchmark(tuner: Any, value: Any) -> None:
        vars(tuner)["do_bench"] = value

    cache = property(lambda tuner: choices.setdefault(tuner, {}), set_choices)
    yield mock.patch.object(Autotuner, "cache", cache, create=True)
    yield mock.patch.object(Autotuner, "do_bench", property(lambda _: run_once, set_benchmark))
    yield mock.patch.object(Autotuner, "check_disk_cache", _without_disk_cache)


def _without_disk_cache(_: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
    benchmark()
    return False
