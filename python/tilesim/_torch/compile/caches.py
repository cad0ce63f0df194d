"""Keeps what compilers learn inside a block apart from what they know outside it.

Caches of results and timings are off, so each block compiles, tunes and checks afresh. Triton's own
cache stays on: it holds only what a compiler made of a source, for an architecture.
"""

import contextlib
import functools
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._torch.placement import Patch

INDUCTORS = dict.fromkeys(
    (
        "fx_graph_cache",
        "fx_graph_remote_cache",
        "autotune_local_cache",
        "autotune_remote_cache",
        "bundled_autotune_remote_cache",
        "remote_gemm_autotune_cache",
    ),
    False,
) | {"autoheuristic_collect": ""}
_DYNAMOS = ("automatic_dynamic_local_pgo", "automatic_dynamic_remote_pgo", "caching_precompile")
_AUTOGRADS = ("enable_autograd_cache", "enable_remote_autograd_cache")

_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
"""Inductor and Helion set these variables themselves, if the user has not."""

_LIBRARIES = ("torch._inductor", "torch._dynamo", "torch.utils._triton", "helion", "fla", "liger_")
_REGISTRIES = "torch._inductor.fx_passes"
"""Its cached functions register patterns, which must happen only once."""
_ABOUT_THE_GPU = frozenset({"cuda", "accelerator", "driver", "get_interface_for_device"})


def forced(config: Any, values: dict[str, Any]) -> Iterator[Patch]:
    """In every thread, and over the program's own options. A version may lack some of them."""
    for name in values.keys() & config._config.keys():
        entry = config._config[name]
        if entry.alias is None:
            yield mock.patch.object(entry, "env_value_force", values[name])


def of_dynamo(dynamo: Any, _: Device) -> Iterator[Patch]:
    yield from forced(dynamo.config, dict.fromkeys(_DYNAMOS, False))
    yield from forced(torch._functorch.config, dict.fromkeys(_AUTOGRADS, False))


def of_timings(codecache: Any, _: Device) -> Iterator[Patch]:
    """The times of templates and of padded matmuls have no switch."""
    timings: dict[str, Any] = {}
    yield mock.patch.multiple(
        codecache.CacheBase,
        get_local_cache=lambda _: timings,
        update_local_cache=lambda _, new: timings.update(new),
    )


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Generated sources get a folder of their own, and memory is cleared on entry and exit."""
    before = {name: os.environ.get(name) for name in _FOLDERS}
    os.environ[_FOLDERS[0]] = _own_folder(before[_FOLDERS[0]])
    _forget()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is not None:
                os.environ[name] = value
            else:
                os.environ.pop(name, None)
        _forget()


def _own_folder(theirs: str | None) -> str:
    if theirs is not None:
        return os.path.join(theirs, "tilesim")
    return os.path.join(tempfile.gettempdir(), f"torchinductor_tilesim_{os.getuid()}")


def _forget() -> None:
    if (dynamo := sys.modules.get("torch._dynamo")) is not None:
        dynamo.reset_code_caches()
        dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()
    if (utilities := sys.modules.get("torch._inductor.utils")) is not None:
        utilities.clear_caches()
    for name, module in list(sys.modules.items()):
        if name.startswith(_LIBRARIES) and not name.startswith(_REGISTRIES) and module is not None:
            for function in _cached_answers(module):
                function.cache_clear()


@functools.cache
def _cached_answers(module: types.ModuleType) -> list[Any]:
    """The module's functions and methods that remember something which depends on the GPU."""
    members = list(vars(module).values())
    for kind in [one for one in members if issubclass(type(one), type)]:
        members += vars(kind).values()
    plain = (one.__func__ if type(one) in (classmethod, staticmethod) else one for one in members)
    cached = [one for one in plain if type(one) is functools._lru_cache_wrapper]
    return [one for one in cached if _asks_the_gpu(one, set())]


def _asks_the_gpu(function: Callable[..., Any], seen: set[object]) -> bool:
    """Whether it names the GPU, or calls a global function that does."""
    while type(function) is functools._lru_cache_wrapper:
        function = function.__wrapped__
    if type(function) is not types.FunctionType or function in seen:
        return False
    seen.add(function)
    names = function.__code__.co_names
    return any(name in _ABOUT_THE_GPU or "device" in name.lower() for name in names) or any(
        _asks_the_gpu(function.__globals__[name], seen)
        for name in names
        if name in function.__globals__
    )
