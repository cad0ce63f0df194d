"""Under JAX 0.11, XLA calls back on threads that flush subnormals, which a kernel must not do."""

import ctypes

_C = ctypes.PyDLL(None)
# Room for an `fenv_t`, which takes 32 bytes at most.
_Environment = ctypes.c_uint64 * 16

_AT_IMPORT = _Environment()
_C.fegetenv(_AT_IMPORT)


class keeping_subnormals:
    """Uses the importing thread's float environment. Threads started meanwhile inherit it."""

    def __enter__(self) -> None:
        self._callers = _Environment()
        _C.fegetenv(self._callers)
        _C.fesetenv(_AT_IMPORT)

    def __exit__(self, *_: object) -> None:
        _C.fesetenv(self._callers)
