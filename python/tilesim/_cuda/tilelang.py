"""The adapter for TileLang. Of its backends, only `cython` keeps to nvcc and the CUDA runtime."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tilesim._call import call_site
from tilesim._cuda import guest
from tilesim._findings import unsupported


@contextlib.contextmanager
def installed() -> Iterator[None]:
    home, modules = guest.innermost().home(), sys.modules
    backends = modules["tilelang.backend.module"].BackendModule
    adapter = modules["tilelang.jit.adapter.cython.adapter"].CythonKernelAdapter
    resolve, convert = backends.resolve_execution_backend, adapter._convert_torch_func

    def resolve_cython(self: Any, requested: str | None, target: Any) -> Any:
        if "cutedsl" in (requested, self.name):
            raise unsupported("TileLang's `cutedsl` backend", call_site())
        return resolve(self, "cython" if self.name == "cuda" else requested, target)

    cache = os.path.join(modules["tilelang"].env.TILELANG_CACHE_DIR, f"tilesim-{home.name}")
    with (
        _setting("TILELANG_CACHE_DIR", cache),
        # Findings then name the lines of Python.
        _setting("TILELANG_EMIT_LINE_DIRECTIVES", "2"),
        mock.patch.object(modules["tilelang.contrib.nvcc"], "CUDA_HOME", str(home)),
        mock.patch.object(backends, "resolve_execution_backend", resolve_cython),
        mock.patch.object(
            adapter, "_convert_torch_func", lambda self: guest.raising(convert(self))
        ),
    ):
        yield


def _setting(name: str, value: str) -> contextlib.AbstractContextManager[Any]:
    """Overrides one of TileLang's environment variables, and leaves the environment alone."""
    return mock.patch.object(vars(type(sys.modules["tilelang"].env))[name], "_forced_value", value)
