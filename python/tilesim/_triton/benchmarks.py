"""`triton.testing`'s benchmarks, which check their function once and measure nothing."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from triton import testing

from tilesim._device import Device
from tilesim._timing import say_once, stand_in_milliseconds

_sweep = testing.Mark._run


def patches(_: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    stand_ins: dict[str, Any] = {"do_bench": _do_bench, "do_bench_cudagraph": _do_bench_cudagraph}
    for name, stand_in in stand_ins.items():
        for relative in (name, f"{name}_proton"):
            if hasattr(testing, relative):
                yield _with_code(getattr(testing, relative), stand_in)
    yield mock.patch.object(testing.Mark, "_run", _sweep_first_size)


@contextlib.contextmanager
def _with_code(function: Any, stand_in: Any) -> Iterator[None]:
    """Reaches the modules that have imported the function by name. It keeps its own globals."""
    code, function.__code__ = function.__code__, stand_in.__code__
    try:
        yield
    finally:
        function.__code__ = code


def _do_bench(
    fn: Any, warmup: Any, rep: Any, grad_to_none: Any, quantiles: Any, return_mode: Any
) -> Any:
    from tilesim._triton.benchmarks import run_once

    return run_once(fn, grad_to_none, quantiles, return_mode)


def _do_bench_cudagraph(
    fn: Any, rep: Any, grad_to_none: Any, quantiles: Any, return_mode: Any
) -> Any:
    from tilesim._triton.benchmarks import run_once

    return run_once(fn, grad_to_none, quantiles, return_mode)


def run_once(
    function: Callable[[], object],
    grad_to_none: Sequence[Any] | None,
    quantiles: Sequence[float] | None,
    return_mode: str,
) -> Any:
    if return_mode not in ("min", "max", "mean", "median", "all"):
        raise AssertionError(f"there is no return_mode {return_mode!r}")
    for tensor in grad_to_none or ():
        tensor.grad = None
    function()
    return testing._summarize_statistics([stand_in_milliseconds()], quantiles, return_mode)


def _sweep_first_size(mark: Any, bench: Any, *args: Any, **kwargs: Any) -> Any:
    """A sweep grows until it fills a GPU, which would take a CPU days."""
    sizes = list(itertools.islice(bench.x_vals, 2))
    if len(sizes) > 1:
        say_once("tilesim runs only the first size of each `perf_report` sweep")
    short = copy.copy(bench)
    short.x_vals = sizes[:1]
    return _sweep(mark, short, *args, **kwargs)
