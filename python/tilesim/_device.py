"""The runtime's device, with its outcomes as findings and exceptions. Adapters launch on it."""

import contextlib
import contextvars
import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from tilesim import _native
from tilesim._ci.review import Review
from tilesim._ctrl_c import CTRL_C
from tilesim._errors import Errors
from tilesim._findings import (
    Finding,
    KernelError,
    Unsupported,
    read_failure,
    read_finding,
    with_note,
)
from tilesim._float_mode import keeping_subnormals
from tilesim._gpus import Gpus
from tilesim._launch import Kept, Launch, Target
from tilesim._stops import Stops
from tilesim._tally import count
from tilesim._verdict import LaunchVerdict, read_verdict

type OnHit = Callable[[str, _native.Snapshot], bool]
type Start = Callable[[_native.Interrupt, OnHit], tuple[str, _native.Kept | None]]
"""`run` or `launch` of the native device, with its first arguments."""

Autotune = Literal["all", "first"]

_note = contextvars.ContextVar[Callable[[], str | None]]("note", default=lambda: None)


@contextlib.contextmanager
def noting(note: Callable[[], str | None]) -> Iterator[None]:
    """The findings of this context's launches get that note, such as an autotuner's config."""
    outer = _note.set(note)
    try:
        yield
    finally:
        _note.reset(outer)


@functools.lru_cache(4)
def _read_outcome(record: str) -> tuple[Mapping[str, Any], LaunchVerdict | None]:
    """Most launches end as the last one did."""
    outcome = json.loads(record)
    return outcome, outcome["verdict"] and read_verdict(outcome["verdict"])


class Device:
    def __init__(
        self, target: Target, settings: Any, stops: Stops, keeps: bool | None, gpus: Gpus
    ) -> None:
        self.target, self.settings, self.stops, self.gpus = target, settings, stops, gpus
        self.native = _native.Device(json.dumps(settings), stops.to_json(), keeps)
        self.findings: list[Finding] = []
        self.unannounced: list[Finding] = []
        """Those that did not stop their kernel, until a warning reports them."""
        self.launches: list[Launch] = []
        self.described: dict[object, tuple[Launch, _native.Entry]] = {}
        """The latest calls of PTX entries."""
        self.autotune: Autotune = "all"
        """Which of an autotuner's configs are run."""
        self.errors = Errors()
        self.first_fault: str | None = None
        """The report of the first `KernelError`, whatever became of it."""
        self._checks_nothing, self._keeps = settings["checks"] == "off", keeps
        self.review: Review | None = None

    def submit_to(self, review: Review) -> None:
        """It must come before the block is entered."""
        self.review = review
        self.settings = self.settings | review.settings(self.settings["checks"])
        self.native = _native.Device(json.dumps(self.settings), self.stops.to_json(), self._keeps)

    def note(self, launch: Launch, kept: Kept) -> None:
        self.launches.append(launch._having(kept))
        count("unchecked" if self._checks_nothing else "checked")

    def execute(
        self, launch: Launch, start: Start, place: int | None = None
    ) -> tuple[Kept, Exception | None]:
        """Returns the error that ended the launch. One that kept it from starting is raised."""
        raised: list[Exception] = []

        def on_hit(hit: str, snapshot: _native.Snapshot) -> bool:
            try:
                self.stops.call(hit, snapshot, place)
            except Exception as error:
                raised.append(error)
            return not raised

        with keeping_subnormals():
            record, native = self.ask(start, CTRL_C.interrupt, on_hit)
        return self.conclude(launch, record, native, raised[0] if raised else None)

    def conclude(
        self,
        launch: Launch | None,
        record: str,
        native: _native.Kept | None,
        raised: Exception | None = None,
    ) -> tuple[Kept, Exception | None]:
        """Records the outcome of a launch or of a CUDA call. A stop may have `raised`."""
        outcome, verdict = _read_outcome(record)
        kept = Kept(native, verdict)
        if launch and verdict is not None and verdict.deterministic:
            count("proved", launch.devices)
        if outcome["printed"]:
            # A device's runtime writes to the file descriptor, whatever `sys.stdout` is.
            sys.stdout.flush()
            with open(1, "wb", closefd=False) as stdout:
                stdout.write(outcome["printed"].encode())
        self._list_findings(outcome, launch, kept)
        error = raised or (outcome["failure"] and self.error_of(outcome["failure"], launch))
        if launch and isinstance(error, KernelError):
            error.launch = launch._having(kept)
        return kept, error

    def end_program(self) -> None:
        """Reports the DMAs and signals that TPU kernels left pending, and none consumed."""
        outcome = json.loads(self.native.end_program())
        self._list_findings(outcome)
        if outcome["failure"]:
            self.errors.owe(self.error_of(outcome["failure"]))

    def _list_findings(
        self, outcome: Mapping[str, Any], launch: Launch | None = None, kept: Kept | None = None
    ) -> None:
        for finding in map(read_finding, outcome["findings"]):
            finding = with_note(finding, _note.get()())
            if self._is_accepted(finding, launch, has_ended_launch=False):
                continue
            self.findings.append(finding)
            count(finding.severity)
            if self.review and self.review.has_baseline and finding.severity == "error":
                self.errors.owe(error := KernelError(finding))
                error.launch = launch._having(kept) if launch and kept else None
            else:
                self.unannounced.append(finding)

    def _is_accepted(
        self, finding: Finding, launch: Launch | None, *, has_ended_launch: bool
    ) -> bool:
        site = launch.call_site if launch else None
        return self.review is not None and self.review.accepts(
            finding, site, has_ended_launch=has_ended_launch
        )

    def ask[T](self, native: Callable[..., T], *args: object) -> T:
        """Calls the runtime, and raises what that refuses as an error of its own class."""
        try:
            return native(*args)
        except _native.Failure as failure:
            raise self.error_of(json.loads(str(failure))) from None

    def error_of(self, record: dict[str, object], launch: Launch | None = None) -> Exception:
        error, note = read_failure(record), _note.get()()
        if isinstance(error, KernelError):
            error = KernelError(with_note(error.finding, note))
            self.findings.append(error.finding)
            self._is_accepted(error.finding, launch, has_ended_launch=True)
            self.first_fault = self.first_fault or str(error)
            count("error")
        elif isinstance(error, Unsupported):
            count("unsupported")
            if note:
                error.add_note(note)
        return error
