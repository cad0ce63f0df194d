"""Runs pytest once for each of several targets, since modules ask about the device as they load."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import pytest

from tilesim._ci import files, junit
from tilesim._ci.review import Review
from tilesim._tally import TALLY, closing_line


def results(review: Review) -> dict[str, Any]:
    """What a target's process, or a worker of xdist, passes to its parent."""
    return {"tally": dict(TALLY), "findings": review.records()}


def add_results(theirs: dict[str, Any], review: Review) -> None:
    TALLY.update(theirs["tally"])
    review.absorb(theirs["findings"])


def run_each(targets: Sequence[str], config: pytest.Config, review: Review) -> int:
    statuses: dict[str, int] = {}
    reports: dict[str, pathlib.Path] = {}
    if xml := config.getoption("xmlpath", None):
        try:
            xml = files.absolute(pathlib.Path(os.path.expandvars(xml)).expanduser())
            files.check_writable(xml)
        except ValueError as error:
            raise pytest.UsageError(error) from None
    with tempfile.TemporaryDirectory(prefix="tilesim-") as folder:
        for number, target in enumerate(targets):
            theirs = pathlib.Path(folder, f"{number}.json")
            reports[target] = theirs.with_suffix(".xml")
            options = [f"--emulate={target}", f"--emulate-results={theirs}"]
            options += [f"--junitxml={reports[target]}"] if xml else []
            statuses[target], is_interrupted = _run(config, options)
            if theirs.exists():
                add_results(json.loads(theirs.read_text()), review)
            if is_interrupted:
                break
        if xml:
            files.replace(xml, junit.joined(reports))
    status = next(filter(None, statuses.values()), 0)
    lines = review.close(has_passed=not status and bool(TALLY["checked"]))
    words = {None: "not run", 0: "passed"}
    ends = ", ".join(f"{name} {words.get(statuses.get(name), 'FAILED')}" for name in targets)
    print(*lines, f"tilesim: {ends}", closing_line(TALLY), sep="\n")
    return status or (pytest.ExitCode.USAGE_ERROR if review.has_failed else 0)


def _run(config: pytest.Config, options: list[str]) -> tuple[int, bool]:
    """Returns the exit status, and whether Ctrl-C came. The last value of an option counts."""
    arguments = list(config.invocation_params.args)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = options
    with subprocess.Popen([sys.executable, "-m", "pytest", *arguments]) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            # The terminal has interrupted the child too, which now writes its results.
            process.wait()
            return pytest.ExitCode.INTERRUPTED, True
    return (status if status >= 0 else 128 - status), False
