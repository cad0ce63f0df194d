"""The files of a run: a journal until it has finished, and a record of each failure."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import pathlib
import shlex
import sys
import warnings
from typing import Any

from tilesim._fuzz.sandbox import is_users_file
from tilesim._fuzz.space import Labels
from tilesim._fuzz.trial import End

REPLAY_VARIABLE = "TILESIM_REPLAY"
_VERSION = 1


def _digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()


def _file_digest(path: str) -> str | None:
    try:
        return _digest(pathlib.Path(path).read_bytes())
    except OSError:
        return None


def current_test() -> str | None:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or None


class Store:
    """A run goes on without its files if they cannot be written."""

    def __init__(self, folder: str | os.PathLike[str], name: str, settings: object) -> None:
        """`settings` is whatever decides how a case ends, apart from source files."""
        self._folder, self._name, self._has_failed = pathlib.Path(folder), name, False
        versions = [importlib.metadata.version(it) for it in ("tilesim", "jax")]
        self._journal = (
            self._folder / f"unfinished-{_digest((name, settings, versions))[:16]}.jsonl"
        )
        self.known = self._resume()
        """How each case has ended, by `key`."""
        files = {getattr(it, "__dict__", {}).get("__file__") for it in list(sys.modules.values())}
        sources = {path: _file_digest(path) for path in files if path and is_users_file(path)}
        lines = [{"version": _VERSION, "sources": sources}, *self.known.items()]
        self._write(self._journal, "".join(f"{json.dumps(line)}\n" for line in lines))

    def _resume(self) -> dict[str, End]:
        """What an earlier run has learnt holds only while none of the user's files has changed."""
        known = {}
        # The last line may have been cut short.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            first, *rest = self._journal.read_text().splitlines()
            header = json.loads(first)
            if header["version"] == _VERSION and all(
                _file_digest(path) == digest for path, digest in header["sources"].items()
            ):
                for key, end in map(json.loads, rest):
                    known[key] = End(*end)
        return known

    @staticmethod
    def key(labels: Labels, seed: int) -> str:
        return json.dumps([labels, seed])

    def note(self, key: str, end: End) -> None:
        self.known[key] = end
        with contextlib.suppress(OSError), self._journal.open("a") as journal:
            journal.write(f"{json.dumps([key, end])}\n")

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._journal.unlink()
            self._folder.rmdir()

    def save(self, labels: Labels, seed: int, cause: str) -> str | None:
        """Returns the command that replays the case."""
        record = {"version": _VERSION, "name": self._name, "config": labels, "seed": seed}
        path = self._folder / f"case-{_digest(record)[:8]}.json"
        if not self._write(path, f"{json.dumps({**record, 'cause': cause})}\n"):
            return None
        if test := current_test():
            command = ["pytest", test]
        elif getattr(sys.modules["__main__"], "__file__", None):
            command = sys.orig_argv
        else:
            return f"tilesim.fuzz(..., replay={str(path)!r})"
        return f"{REPLAY_VARIABLE}={shlex.quote(str(path))} {shlex.join(command)}"

    def _write(self, path: pathlib.Path, text: str) -> bool:
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(text)
            partial.replace(path)
        except OSError as error:
            if not self._has_failed:
                warnings.warn(f"tilesim.fuzz cannot keep its results: {error}", stacklevel=1)
            self._has_failed = True
            return False
        return True


def read_case(path: str | os.PathLike[str]) -> tuple[str, Labels, int]:
    """The name of a saved case's run, its config and its seed."""
    record: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(pathlib.Path(path).read_bytes())
    match record:
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(f"{path} has version {version}, which needs a newer tilesim")
        case {"version": 1, "name": str(name), "config": dict(labels), "seed": int(seed)}:
            return name, labels, seed
    raise ValueError(f"{path} is not a case that tilesim.fuzz has saved")
