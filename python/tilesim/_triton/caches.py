"""Keeps what Triton remembers for one target from any other target, and from a real GPU."""

import collections
import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.compiler import compiler
from triton.runtime.jit import JITFunction

from tilesim._device import Device

_hash_source = compiler.ASTSource.hash


def patches(device: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    def apart(owner: type, name: str, initial: Callable[[Any], object]) -> Any:
        """The attribute gets another name, and a real GPU finds the first as it left it."""
        ours = f"_{name}_on_emulated_{device.target.name}"

        def read(instance: Any) -> Any:
            if ours not in vars(instance):
                vars(instance)[ours] = initial(instance)
            return vars(instance)[ours]

        def write(instance: Any, value: object) -> None:
            vars(instance).setdefault(name, initial(instance))
            vars(instance)[ours] = value

        return mock.patch.object(owner, name, property(read, write), create=True)

    yield apart(JITFunction, "device_caches", lambda fn: collections.defaultdict(fn.create_binder))
    for handle in ("module", "function", "_run", "_module_pid"):
        yield apart(compiler.CompiledKernel, handle, lambda _: None)
    yield mock.patch.object(compiler.ASTSource, "hash", _hash_with_file)
    yield _forgetting(compiler.max_shared_mem)


@contextlib.contextmanager
def _forgetting(cached: Any) -> Iterator[None]:
    cached.cache_clear()
    try:
        yield
    finally:
        cached.cache_clear()


def _hash_with_file(source: Any) -> str:
    """Triton's cache would hand a copied kernel the PTX, and so the lines, of its original."""
    key = _hash_source(source) + source.fn.fn.__code__.co_filename
    return hashlib.sha256(os.fsencode(key)).hexdigest()
