"""Pickles the user's functions for another process, with the Triton kernels that they use."""

import inspect
import io
import linecache
import marshal
import os
import pkgutil
import sys
import types
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle would drop the code's file, which findings name.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        jit = sys.modules.get("triton.runtime.jit")
        if jit and isinstance(value, jit.JITCallable | jit.KernelInterface):
            return _reduce_kernel(value, jit)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def _reduce_kernel(kernel: Any, jit: Any) -> Any:
    """A kernel holds locks and compiled code, so it is found by its name, or else made anew."""
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    is_sent = module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()
    if not is_sent and getattr(sys.modules.get(module or ""), name, None) is kernel:
        return pkgutil.resolve_name, (f"{module}:{name}",)
    if not isinstance(kernel, jit.JITCallable):
        return NotImplemented
    names = [*inspect.signature(type(kernel).__init__).parameters][2:]
    state = vars(kernel)
    options = {name: state.get(name, state.get(f"_{name}")) for name in names}
    file = function.__code__.co_filename
    lines = [] if os.path.exists(file) else linecache.getlines(file)
    return _make_kernel, (type(kernel), kernel.fn, options, lines)


def _make_kernel(kind: type, function: Any, options: dict[str, Any], lines: list[str]) -> Any:
    """Triton reads a kernel's source. `lines` has it if no file does, as in a notebook."""
    if lines:
        file = function.__code__.co_filename
        linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return kind(function, **options)
