"""Under JAX 0.11, XLA calls back on threads that flush subnormals, which a kernel must not do."""

import contextlib
import ctypes
from collections.abc import Iterator

_C = ctypes.CDLL(None)
# Room for an `fenv_t`, which takes 32 bytes at most.
_Environment = ctypes.c_uint64 * 16

_AT_IMPORT = _Environment()
_C.fegetenv(_AT_IMPORT)


@contextlib.contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Uses the importing thread's float environment. Threads started meanwhile inherit it."""
    callers = _Environment()
    _C.fegetenv(callers)
    _C.fesetenv(_AT_IMPORT)
    try:
        yield
    finally:
        _C.fesetenv(callers)
