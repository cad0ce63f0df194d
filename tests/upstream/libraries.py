"""A pytest plugin for the kernel tests of tokamax and tpu-inference. See docs/evidence/suites.md.

It leaves out the cases that are too large for a CPU, or run no kernel.
"""

import collections
import importlib.util
import inspect
import logging
import signal
import sys
import types
from collections.abc import Generator, Iterator
from typing import Any

import jax
import pytest
from jax._src.interpreters import mlir

from tilesim._tally import TALLY

MAX_ELEMENTS = 2**22
MAX_CPU_SECONDS = 120
MAX_LEFT_OUT = 2
"""Of one function's cases. To find that out takes seconds each time, so the rest are not tried."""

_left_out = collections.Counter[object]()
_CHECKED_BEFORE = pytest.StashKey[int]()


class _Logger(logging.Logger):
    info_once, warning_once = logging.Logger.info, logging.Logger.warning


def _module(name: str, **attributes: object) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _device_name(num_devices: int | None = None) -> str:
    kind = jax.devices()[0].device_kind
    name = {"TPU v5 lite": "TPU v5e", "TPU v6 lite": "TPU v6e", "TPU7x": "TPU v7"}.get(kind, kind)
    return f"{name}-{num_devices}" if num_devices else name


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    """Stands in for what is no kernel: vLLM, a profiler, and `tpu_inference/__init__.py`.

    That file and `tpu_info.py` must never run: they query a cloud's metadata server.
    """
    if (spec := importlib.util.find_spec("tpu_inference")) is not None:
        _module("tpu_inference", __path__=spec.submodule_search_locations)
        _module("tpu_inference.tpu_info")
        _module("tpu_inference.logger", init_logger=lambda name: _Logger(name, logging.ERROR))
        _module(
            "tpu_inference.utils",
            TPU_HEAD_SIZE_ALIGNMENT=128,
            align_to=lambda size, unit: (size + unit - 1) // unit * unit,
            get_dtype_packing=lambda dtype: 32 // jax.dtypes.itemsize_bits(dtype),
            get_device_name=_device_name,
            make_optimized_mesh=lambda shape, names: jax.make_mesh(
                shape, names, (jax.sharding.AxisType.Auto,) * len(shape)
            ),
        )
    for name in ("xprof", "xprof.cli", "xprof.cli.tools"):
        _module(name, get_kernel_stats_tool=None)


@pytest.fixture(autouse=True)
def _limits(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    lower = mlir.lower_jaxpr_to_module

    def lower_if_small(*args: Any, **options: Any) -> Any:
        arrays = [*options["in_avals"], *options["out_avals"]]
        if any(getattr(array, "size", 0) > MAX_ELEMENTS for array in arrays):
            pytest.skip("left out: too large")
        return lower(*args, **options)

    monkeypatch.setattr(mlir, "lower_jaxpr_to_module", lower_if_small)
    signal.signal(signal.SIGPROF, lambda *_: pytest.fail("the time limit", pytrace=False))
    # It repeats, because Python drops what is raised in a finalizer.
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS, 5)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Function) -> None:
    if _left_out[inspect.unwrap(item.function)] >= MAX_LEFT_OUT:
        pytest.skip("left out: like the function's cases before")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "setup":
        item.stash[_CHECKED_BEFORE] = TALLY["checked"]
    elif call.when == "call":
        signal.setitimer(signal.ITIMER_PROF, 0)
        if report.passed and TALLY["checked"] == item.stash[_CHECKED_BEFORE]:
            _leave_out(report, "no kernel")
        if report.skipped and "left out" in str(report.longrepr):
            _left_out[inspect.unwrap(item.function)] += 1
    return report


def _leave_out(report: pytest.TestReport, reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (report.location[0], 0, f"left out: {reason}")
