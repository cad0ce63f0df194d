"""Makes autotuners check their configs in each block, and keeps our timings from any real GPU."""

import contextlib
import contextvars
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from triton.runtime.autotuner import Autotuner

from tilesim._device import Device, noting

_rehearsing = contextvars.ContextVar("rehearsing", default=False)
_run, _bench, _prune = Autotuner.run, Autotuner._bench, Autotuner.prune_configs


def is_rehearsing() -> bool:
    """Whether a kernel is to be compiled and loaded, but not launched."""
    return _rehearsing.get()


def run_once(launch: Callable[[], object], quantiles: Sequence[float], **_: object) -> list[float]:
    """A benchmark that finds all configs equally fast."""
    launch()
    return [1.0] * len(quantiles)


def patches(device: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Properties of the class, so that subclasses which have a `run` of their own see them too."""
    choices: dict[Any, Any] = {}
    takes_first = device.autotune == "first"

    def set_choices(tuner: Any, value: Any) -> None:
        choices[tuner] = value
        vars(tuner).setdefault("cache", copy.copy(value))

    def set_benchmark(tuner: Any, value: Any) -> None:
        vars(tuner)["do_bench"] = value

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with noting(lambda: note_on(getattr(tuner, "best_config", None))):
            return _run(tuner, *args, **kwargs)

    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        # The first config is checked by the launch that follows.
        outer = _rehearsing.set(takes_first)
        try:
            with noting(lambda: note_on(config)):
                return _bench(tuner, *args, config=config, **kwargs)
        finally:
            _rehearsing.reset(outer)

    def prune(tuner: Any, kwargs: dict[str, Any]) -> Any:
        configs = _prune(tuner, kwargs)
        # Only a launch passes `warmup`, and `Autotuner.warmup` has no tensors to try a config on.
        for config in configs if takes_first and "warmup" in kwargs else ():
            if math.isfinite(bench(tuner, *tuner.nargs.values(), config=config, **kwargs)[0]):
                return [config]
        return configs

    cache = property(lambda tuner: choices.setdefault(tuner, {}), set_choices)
    yield mock.patch.object(Autotuner, "cache", cache, create=True)
    yield mock.patch.object(Autotuner, "do_bench", property(lambda _: run_once, set_benchmark))
    yield mock.patch.object(Autotuner, "check_disk_cache", _without_disk_cache)
    yield mock.patch.multiple(Autotuner, run=run, _bench=bench, prune_configs=prune)


def note_on(config: Any) -> str | None:
    if config is None:
        return None
    settings = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
    return f"the autotuner's config is {settings}"


def _without_disk_cache(_: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
    benchmark()
    return False
