"""What tilesim reports, built from the records of the native module."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from tilesim._launch import Launch, Site, with_callers

if TYPE_CHECKING:
    from tilesim._memory import Memory


@dataclasses.dataclass(frozen=True)
class Party:
    """The second operation of a finding, such as the other access of a race."""

    file: str
    """Empty if the place is unknown."""
    line: int
    """Counted from 1; 0 if the place is unknown."""
    where: str
    """The warp or core, and its place in the grid."""
    action: str
    """What it does there, such as "writes". It may be empty."""
    column: int = 0
    """Counted from 0."""
    callers: tuple[Site, ...] = ()
    """The calls that lead to its line, from the nearest one to the kernel's own line."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something wrong with a kernel. `str()` gives the whole report."""

    kind: str
    """Such as "race" or "missing-fence". Each has a page in docs/findings."""
    severity: Literal["error", "warning"]
    """An error if it can go wrong on a real chip, and a warning if it is only suspicious."""
    message: str
    """One sentence, without the places."""
    file: str
    """The source file of the operation at which it was found. Empty if that is unknown."""
    line: int
    """Counted from 1; 0 if the place is unknown."""
    where: str
    """The warp or core, and its place in the grid."""
    action: str
    """What it does there, such as "reads". It may be empty."""
    other: Party | None
    """The second operation, if there is one, such as the other access of a race."""
    buffer: str | None
    """The kernel's own name for the memory concerned, or else a description of it."""
    index: tuple[int, ...] | None
    """The element of `buffer`."""
    notes: tuple[str, ...]
    """Further facts, a line each, such as the other waiters of a deadlock."""
    help: str | None
    """The likely fix."""
    seed: int | None
    """The seed that replays it; `None` if it was found before the kernel ran."""
    report: str = dataclasses.field(repr=False)
    """The whole report as it is printed, with the source lines."""
    column: int = 0
    """Counted from 0."""
    callers: tuple[Site, ...] = ()
    """The calls that lead to its line, from the nearest one to the kernel's own line."""

    def __str__(self) -> str:
        return self.report

    def to_json(self) -> str:
        """A JSON object with every field, `report` included."""
        return json.dumps(dataclasses.asdict(self))


class KernelError(Exception):
    """An error in a kernel, such as a race. `kind`, `file` and `line` come from its `finding`."""

    def __init__(self, finding: Finding) -> None:
        # Not `super()`: a subclass may also derive from an error of JAX that takes only text.
        Exception.__init__(self, finding)
        self.finding = finding
        self.kind = finding.kind
        self.file = finding.file
        self.line = finding.line
        self.launch: Launch | None = None
        """The launch that it ended; `None` if the kernel was refused before it ran."""

    @functools.cached_property
    def memory(self) -> "Memory":
        """The buffers and barriers where the kernel stopped. The launch runs again for this."""
        if self.launch is None:
            raise AttributeError("the kernel was refused before it ran, so it has no memory")
        return self.launch.inspect().memory


class DeviceAssertionError(KernelError, RuntimeError):
    """A kernel's failed assertion, of the class and with the words that PyTorch has for it."""

    def __str__(self) -> str:
        note = "on a GPU this is `CUDA error: device-side assert triggered`"
        return str(with_note(self.finding, note))


class KernelWarning(UserWarning):
    """A finding that did not stop its kernel."""


class Unsupported(Exception):
    """The kernel may be correct, but it uses a feature that tilesim lacks, at `file` and `line`."""

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file = file
        self.line = line


def unsupported(what: str, site: Site) -> Unsupported:
    return Unsupported(f"tilesim does not support {what}, used at {site}", site.file, site.line)


def read_finding(record: Mapping[str, Any]) -> Finding:
    fields = with_callers(record)
    fields["other"] = record["other"] and Party(**with_callers(record["other"]))
    return Finding(**fields)


def with_note(finding: Finding, note: str | None) -> Finding:
    if note is None:
        return finding
    margin = re.search(r"^ +(?=\||= )", finding.report, re.MULTILINE)
    report = f"{finding.report}\n{margin[0] if margin else '  '}= note: {note}"
    return dataclasses.replace(finding, notes=(*finding.notes, note), report=report)


def read_failure(record: Mapping[str, Any]) -> Exception:
    match record["type"]:
        case "finding":
            return KernelError(read_finding(record["finding"]))
        case "unsupported":
            return Unsupported(record["text"], record["site"]["file"], record["site"]["line"])
        case "invalid":
            return ValueError(record["text"])
        case "interrupted":
            return InterruptedError("the kernel was interrupted")
        case _:
            return RuntimeError(record["text"])
