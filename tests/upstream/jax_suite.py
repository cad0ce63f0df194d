"""A pytest plugin with which JAX's checkout tests its wheel. See docs/evidence/suites.md."""

import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Generator
from typing import Any

import jax
import pytest

import tilesim

LEFT_OUT = (
    # They look at what a device's compiler or runtime made, not at what the kernel computes.
    r"MOSAIC_GPU_DUMP_(PTX|SASS|HOST)|as_text\(|cost_analysis|memory_analysis|compiler_ir",
    r"[Cc]upti|profiler\.measure|export\.export|test_lower_with_abstract_mesh",
    # On the 0.11.1 wheel they fail before any kernel runs.
    "manual_ready_barriers|test_errors_when_closing_over_array|test_multi_device_core_local_kernel",
    # Its input takes more than 20 GB.
    "test_large_array_indexing",
)
"""Patterns for the source of a test function."""


def pytest_configure(config: pytest.Config) -> None:
    # The wheel leaves out the modules that only tests use.
    for name in ("jax._src", "jax._src.pallas", "jax.experimental.mosaic.gpu"):
        importlib.import_module(name).__path__.append(str(config.rootpath / name.replace(".", "/")))
    # Tests wait for a kernel's prints through the CUDA plugin.
    runtime = types.ModuleType("jax._src.lib.mosaic_gpu")
    vars(runtime)["_mosaic_gpu_ext"] = types.SimpleNamespace(_sync_all_devices=jax.effects_barrier)
    sys.modules[runtime.__name__] = vars(sys.modules["jax._src.lib"])["mosaic_gpu"] = runtime
    # JAX makes errors of all warnings.
    config.addinivalue_line("filterwarnings", "default::tilesim.KernelWarning")
    config.addinivalue_line(
        "filterwarnings", "ignore:jax.experimental.pallas.core_map is deprecated"
    )


def pytest_collection_modifyitems(items: list[Any]) -> None:
    # The classes that use JAX's interpreter never reach tilesim.
    items[:] = [
        item
        for item in items
        if "Interpret" not in item.parent.name and not _is_left_out(inspect.unwrap(item.function))
    ]


@functools.cache
def _is_left_out(function: Callable[..., Any]) -> bool:
    source = inspect.getsource(function)
    return any(re.search(pattern, source) for pattern in LEFT_OUT)


@pytest.fixture(autouse=True)
def _unaware_of_pytest(monkeypatch: pytest.MonkeyPatch) -> None:
    """Or the tests that capture output skip themselves."""
    monkeypatch.delitem(sys.modules, "pytest")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: Any) -> Generator[None]:
    """tilesim raises a kernel's error again after the test, even if the test has asked for it."""
    try:
        yield
    except tilesim.KernelError:
        source = inspect.getsource(inspect.unwrap(item.function))
        if not re.search(r"assertRaises(Regex)?\(\s*jax.errors.JaxRuntimeError", source):
            raise
