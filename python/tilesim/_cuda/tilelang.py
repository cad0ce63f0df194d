"""The adapter for TileLang. Its `cython` backend builds a library with nvcc, and calls the CUDA runtime."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tilesim._cuda import guest


@contextlib.contextmanager
def installed() -> Iterator[None]:
    home, modules = guest.innermost().home(), sys.modules
    cache = os.path.join(modules["tilelang"].env.TILELANG_CACHE_DIR, f"tilesim-{home.name}")
    settings = {
        "TILELANG_EXECUTION_BACKEND": "cython",
        "TILELANG_CACHE_DIR": cache,
        # Findings then name the lines of Python.
        "TILELANG_EMIT_LINE_DIRECTIVES": os.environ.get("TILELANG_EMIT_LINE_DIRECTIVES", "1"),
    }
    adapter = modules["tilelang.jit.adapter.cython.adapter"].CythonKernelAdapter
    convert: Callable[[Any], Callable[..., Any]] = adapter._convert_torch_func
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(modules["tilelang.contrib.nvcc"], "CUDA_HOME", str(home)),
        mock.patch.object(adapter, "_convert_torch_func", lambda self: guest.raising(convert(self))),
    ):
        yield
