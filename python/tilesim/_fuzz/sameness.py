"""Tells whether a case would run as it did before, so that its stored end may be reused.

A case runs in a fresh process. So its end follows from what is sent there, which `fingerprint`
covers, and from the files and variables that the process reads, which `Reads` notes.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import io
import marshal
import os
import stat
import sys
import tempfile
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle

from tilesim._fuzz.pickling import Pickler
from tilesim._fuzz.trial import Read

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_READ_BY_NATIVE_CODE = ("JAX_", "XLA_", "TRITON_", "TORCH", "PYTORCH_", "TILESIM_", "PYTHON", "LD_")


def digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).hexdigest()


def is_users_file(path: str | None) -> bool:
    libraries = os.path.join(sys.prefix, ""), os.path.join(sys.base_prefix, ""), _PACKAGE
    return bool(path) and not str(path).startswith(libraries)


class _SteadyPickler(Pickler):
    """Leaves out what differs from one process to the next. Its output cannot be loaded."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, types.CodeType):
            return marshal.dumps(value, 2)  # Later formats depend on reference counts.
        if type(value) in (set, frozenset) and isinstance(value, set | frozenset):
            is_plain = all(isinstance(it, str | bytes | int) for it in value)
            return [type(value), *sorted(value, key=repr)] if is_plain else None
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            # It would be pickled with its address.
            storage = getattr(value, "_untyped_storage", value)
            return digest(ctypes.string_at(storage.data_ptr(), storage.nbytes()))
        random_ids = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", ())
        return 0 if type(value) is str and value in random_ids else None


def fingerprint(value: object) -> str:
    """Covers code, closures, globals and data, as far as they are pickled by value."""
    with io.BytesIO() as file:
        _SteadyPickler(file).dump(value)
        return digest(file.getvalue())


def _file_digest(path: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return None
        # These are gigabytes, and their package's version is in its Python files.
        if path.endswith(".so") and not is_users_file(path) and not path.startswith(_PACKAGE):
            return f"{status.st_size} bytes"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _variable_digest(name: str, environment: Mapping[str, str]) -> str | None:
    return digest(environment[name]) if name in environment else None


def native_variables(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    """Those that may be read where `Reads` cannot see it."""
    return sorted(it for it in environment.items() if it[0].startswith(_READ_BY_NATIVE_CODE))


def still_holds(read: Read, environment: Mapping[str, str]) -> bool:
    kind, name, then = read
    return then == (_file_digest(name) if kind == "file" else _variable_digest(name, environment))


def _was_temporary(read: Read) -> bool:
    """Such as what Triton has `ptxas` write, reads and deletes."""
    kind, name, then = read
    is_gone = kind == "file" and then is not None and not os.path.exists(name)
    return is_gone and name.startswith(os.path.join(tempfile.gettempdir(), ""))


class Reads:
    """Watches this process for the rest of its life."""

    def __init__(self) -> None:
        self._reads: set[Read] = set()
        self._told: frozenset[Read] = frozenset()
        self._versions: dict[str, object] = {}
        self._created: set[str] = set()
        reads, at_start = self._reads, dict(os.environ)

        class Watched(os._Environ[str]):
            def __getitem__(self, name: str) -> str:
                reads.add(("variable", name, _variable_digest(name, at_start)))
                return super().__getitem__(name)

        os.environ.__class__ = Watched
        sys.addaudithook(self._on_event)
        self.so_far()

    def so_far(self) -> frozenset[Read]:
        # Extensions, and modules that came before the hook, were loaded with no `open`.
        for module in list(sys.modules.values()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and (path := os.path.abspath(path)) not in self._versions:
                self._note(path)
        self._reads -= {read for read in self._reads - self._told if _was_temporary(read)}
        self._told = frozenset(self._reads)
        return self._told

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        with contextlib.suppress(OSError, ValueError):
            path, flags = os.path.abspath(os.fsdecode(arguments[0])), arguments[2]
            if flags & (os.O_TRUNC | os.O_EXCL):
                self._created.add(path)
            elif not flags & os.O_WRONLY and path not in self._created:
                is_cache = path.endswith(".pyc") and "__pycache__" in path
                self._note(importlib.util.source_from_cache(path) if is_cache else path)

    def _note(self, path: str) -> None:
        version = None
        with contextlib.suppress(OSError):
            status = os.stat(path)
            version = status.st_ino, status.st_size, status.st_ctime_ns
        is_new = path not in self._versions or self._versions[path] != version
        if is_new and not path.startswith(("/proc/", "/sys/", "/dev/")):
            self._versions[path] = version  # First, since the digest opens the file too.
            self._reads.add(("file", path, _file_digest(path)))
