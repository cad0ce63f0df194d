"""What a fuzzing run returns, and how it reads."""

import collections
import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, get_args

Outcome = Literal["passed", "refused", "unsupported", "finding", "wrong", "crashed"]
FAILING: tuple[Outcome, ...] = ("finding", "wrong", "crashed")
_SHOWN_CAUSES = 5


@dataclasses.dataclass(frozen=True)
class FuzzCase:
    """One config under one schedule, and how it ended."""

    config: Mapping[str, Any]
    """The value drawn for each field of the space, as `build` got it."""
    seed: int
    """The seed of its schedule, as `emulate` takes it."""
    outcome: Outcome
    """Only "finding", "wrong" and "crashed" count as failures."""
    cause: str
    """The same for cases that ended for the same reason. If it passed, its first warning or ""."""
    detail: str = dataclasses.field(repr=False)
    """The finding's report, the traceback, or how the result differs. It may be empty."""


@dataclasses.dataclass(frozen=True)
class FuzzFailure:
    """The cases that failed for one cause."""

    smallest: FuzzCase
    """The minimized case. It need not be one of those that were generated."""
    count: int
    """How many of the generated cases failed for this cause."""
    replay: str | None
    """A shell command that runs `smallest` alone, if it could be saved."""

    def __str__(self) -> str:
        case = self.smallest
        config = ", ".join(f"{name}={value!r}" for name, value in case.config.items())
        lines = [f"smallest: {config} (seed {case.seed})", case.detail.rstrip()]
        lines += [f"replay: {self.replay}"] if self.replay else []
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{case.outcome} ({self.count}): {case.cause}\n{body}"


@dataclasses.dataclass(frozen=True)
class FuzzReport:
    """The result of `tilesim.fuzz`. `str()` gives the whole report."""

    seed: int
    """The seed of the whole run. The same seed gives the same cases."""
    cases: tuple[FuzzCase, ...] = dataclasses.field(repr=False)
    """The cases that were generated, in order. Shrinking tries others."""
    failures: tuple[FuzzFailure, ...]
    """One for each cause; empty if no case failed."""

    @property
    def counts(self) -> Mapping[Outcome, int]:
        """How many of `cases` had each outcome, with 0 for those that none had."""
        counts = collections.Counter(case.outcome for case in self.cases)
        return {outcome: counts[outcome] for outcome in get_args(Outcome)}

    def _headline(self) -> str:
        parts = (f"{n} {name}" for name, n in self.counts.items() if n or name == "passed")
        return f"{len(self.cases)} cases: {', '.join(parts)} (seed {self.seed})"

    def __str__(self) -> str:
        lines = []
        for outcome, title in [("refused",) * 2, ("unsupported",) * 2, ("passed", "warning")]:
            causes = [case.cause for case in self.cases if case.outcome == outcome and case.cause]
            ranked = collections.Counter(causes).most_common()
            lines += [f"{title} ({count}): {cause}" for cause, count in ranked[:_SHOWN_CAUSES]]
            if rest := ranked[_SHOWN_CAUSES:]:
                lines.append(f"{title} ({sum(n for _, n in rest)}): for {len(rest)} other causes")
        parts = ["\n".join(lines), *map(str, self.failures), self._headline()]
        return "\n\n".join(filter(None, parts))


class FuzzError(AssertionError):
    """A config failed, or nothing could be tested. `report` has what ran."""

    def __init__(self, message: str, report: FuzzReport) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.report}"
