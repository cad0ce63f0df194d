"""The files of a run: a journal until it has finished, and a record of each failure."""

import contextlib
import json
import os
import pathlib
import shlex
import sys
import uuid
import warnings
from typing import Any

from tilesim._fuzz.sameness import digest, fingerprint, still_holds
from tilesim._fuzz.sandbox import environment
from tilesim._fuzz.space import Config, Labels
from tilesim._fuzz.trial import End, Read

REPLAY_VARIABLE = "TILESIM_REPLAY"
_CASE_VERSION = 1
_JOURNAL_VERSION = 2


def current_test() -> str | None:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or None


class Store:
    """A run goes on without its files if they cannot be written."""

    def __init__(self, folder: str | os.PathLike[str], name: str, call: object, job: str) -> None:
        """`name` and `call` choose the journal. `job` is the fingerprint of its parcel."""
        self._folder, self._name, self._has_failed = pathlib.Path(folder), name, False
        self._journal = self._folder / f"unfinished-{digest((name, call))[:16]}.jsonl"
        self._reads: set[Read] = set()
        self.known: dict[str, End] = {}
        """How each case has ended, by `key`."""
        self._run = uuid.uuid4().hex[:8]
        """Marks its lines, since a run of an older kernel may still be adding its own."""
        lines = self._resume(job)
        header = json.dumps({"version": _JOURNAL_VERSION, "job": job, "run": self._run})
        self._write(self._journal, "".join(f"{line}\n" for line in [header, *lines]))

    def _resume(self, job: str) -> list[str]:
        """Takes over an earlier run's ends, if all is as it was. Returns their lines."""
        known, lines, reads = {}, [], set[Read]()
        # The last line may have been cut short.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            first, *rest = self._journal.read_text().splitlines()
            header = json.loads(first)
            if header["version"] != _JOURNAL_VERSION or header["job"] != job:
                return _afresh("the call, its code or tilesim")
            for line in rest:
                run, key, (outcome, cause, detail), more = json.loads(line)
                if run == header["run"]:
                    reads.update((str(kind), str(name), value) for kind, name, value in more)
                    known[key] = End(outcome, cause, detail)
                    lines.append(line)
        now = environment()
        if changed := sorted(read[1] for read in reads if not still_holds(read, now)):
            return _afresh(repr(changed[0]))
        if known:
            self.known, self._reads, self._run = known, reads, header["run"]
        return lines

    @staticmethod
    def key(config: Config, seed: int) -> str:
        """Values that print alike may differ, so labels would not do."""
        return digest([seed, *((name, fingerprint(value)) for name, value in config.items())])

    def note(self, key: str, end: End) -> None:
        self.known[key] = end._replace(reads=frozenset())
        if not end.reads:
            return
        line = json.dumps([self._run, key, end[:3], [*end.reads - self._reads]])
        with contextlib.suppress(OSError):
            with self._journal.open("a") as journal:
                journal.write(f"{line}\n")
            self._reads |= end.reads

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._journal.unlink()
            self._folder.rmdir()

    def save(self, labels: Labels, seed: int, cause: str) -> str | None:
        """Returns the command that replays the case."""
        record = {"version": _CASE_VERSION, "name": self._name, "config": labels, "seed": seed}
        path = self._folder / f"case-{digest(record)[:8]}.json"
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
        """In place, which keeps links and permissions."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        except OSError as error:
            if not self._has_failed:
                warnings.warn(f"tilesim.fuzz cannot keep its results: {error}", stacklevel=1)
            self._has_failed = True
            return False
        return True


def _afresh(cause: str) -> list[str]:
    print(f"tilesim: not resuming, since {cause} has changed", file=sys.stderr)
    return []


def read_case(path: str | os.PathLike[str]) -> tuple[str, Labels, int]:
    """The name of a saved case's run, its config and its seed."""
    record: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(pathlib.Path(path).read_bytes())
    match record:
        case {"version": int(version)} if version > _CASE_VERSION:
            raise ValueError(f"{path} has version {version}, which needs a newer tilesim")
        case {"version": 1, "name": str(name), "config": dict(labels), "seed": int(seed)}:
            return name, labels, seed
    raise ValueError(f"{path} is not a case that tilesim.fuzz has saved")
