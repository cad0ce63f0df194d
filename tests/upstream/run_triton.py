"""Runs a sample of Triton's own language tests on an emulated GPU, and lists the findings.

It prints a JSON line for each case that launched a kernel, and then the findings and the counts.
docs/upstream.md is its manual.
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import random
import re
import signal
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any, TextIO

import pytest
import triton_guards

import tilesim
from tilesim._launch import Target

LEFT_OUT = ("test_subprocess.py", "test_line_info.py", "test_reproducer.py")
"""They start other processes, or read what a disassembler prints."""
DRAWS_PER_CASE = 20
"""Many combinations of parameters skip themselves."""


class Sampler:
    """A pytest plugin that takes a case of each test function in turn, until it has enough."""

    def __init__(self, options: argparse.Namespace, results: TextIO) -> None:
        self.options, self.results = options, results
        self.totals = collections.Counter[str]()
        self.functions: set[str] = set()
        self.findings: list[tuple[str, tilesim.Finding]] = []
        self._failure: str | None = None
        self._is_skipped = False

    def emulate(self) -> tilesim.Run:
        return tilesim.emulate(self.options.target.name, checks="warn", keep_inputs=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        # The tests' decorators ask for the device.
        with self.emulate():
            triton_guards.report_as_device(self.options.target)
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._is_skipped |= report.skipped
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._failure = crash.message if crash else report.longreprtext

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("a test file does not import")
        groups = collections.defaultdict(list)
        for item in session.items:
            if self.options.k.search(item.nodeid):
                groups[item.nodeid.partition("[")[0]].append(item)
        for name, items in groups.items():
            random.Random(f"{self.options.seed} {name}").shuffle(items)
        names = sorted(groups)
        random.Random(self.options.seed).shuffle(names)
        turns, end = collections.deque(names), time.monotonic() + 60 * self.options.minutes
        while turns and self.totals["launched"] < self.options.cases and time.monotonic() < end:
            if self._draw(groups[name := turns.popleft()]):
                self.functions.add(name)
                # Its other cases would mostly fail alike, and some only at the time limit.
                if not self._failure:
                    turns.append(name)
        return True

    def _draw(self, items: list[pytest.Item]) -> bool:
        """Runs cases up to the first that does not skip itself. Whether that launched a kernel."""
        for _ in range(min(DRAWS_PER_CASE, len(items))):
            if self._launches(items.pop()):
                return True
            if not self._is_skipped:
                break
        return False

    def _launches(self, item: pytest.Item) -> bool:
        self._failure, self._is_skipped, start = None, False, time.perf_counter()
        # An error that the test expected is raised again as the block ends, so it fails nothing.
        expected = contextlib.suppress(tilesim.KernelError, tilesim.Unsupported, TimeoutError)
        with expected, self.emulate() as run, time_limit(self.options.timeout):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        self.findings += [(item.nodeid, finding) for finding in run.findings]
        errors = sorted({it.kind for it in run.findings if it.severity == "error"})
        status = "failed" if self._failure else "skipped" if self._is_skipped else "passed"
        has_launched = bool(run.launches or run.findings)
        if has_launched:
            self.totals.update(["launched", status, *["with errors"] * bool(errors)])
        else:
            self.totals[f"{status} with no launch"] += 1
        if has_launched or self._failure:
            row = {
                "case": item.nodeid,
                "status": status,
                "detail": (self._failure or "").strip().partition("\n")[0][:300],
                "launches": len(run.launches),
                "errors": errors,
                "seconds": round(time.perf_counter() - start, 2),
            }
            print(json.dumps(row), file=self.results)
        return has_launched

    def summarize(self) -> None:
        for case, finding in self.findings:
            print(f"\n{case}\n{finding}", file=self.results)
        totals = self.totals
        idle = ", ".join(f"{totals[it]} {it}" for it in sorted(totals) if it.endswith("no launch"))
        print(
            f"\n{totals['launched']} cases of {len(self.functions)} functions launched a kernel: "
            f"{totals['passed']} passed, {totals['with errors']} with an error finding"
            + (f" (not counted: {idle})" if idle else ""),
            file=self.results,
        )


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise TimeoutError(f"no end in {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="Triton's python/test/unit/language")
    parser.add_argument("target", type=Target.named)
    parser.add_argument("-k", type=re.compile, default="", help="only the cases that match")
    parser.add_argument("--cases", type=int, default=300, help="how many must launch a kernel")
    parser.add_argument("--seed", type=int, default=21, help="decides which")
    parser.add_argument("--cache", type=pathlib.Path, help="for Triton's compiled kernels")
    parser.add_argument("--timeout", type=int, default=20, help="seconds for one case")
    parser.add_argument("--minutes", type=float, default=60, help="after which no case starts")
    options = parser.parse_args()
    if not (options.folder / "test_core.py").is_file():
        parser.error(f"{options.folder} has no file test_core.py")
    return options


def main() -> None:
    options = parse_arguments()
    if options.cache:
        os.environ["TRITON_CACHE_DIR"] = str(options.cache.resolve())
    sys.dont_write_bytecode = True
    # pytest and the tests write to descriptor 1, so results leave by a copy of it.
    sampler = Sampler(options, os.fdopen(os.dup(1), "w", buffering=1))
    os.dup2(2, 1)
    folder = options.folder.resolve()
    arguments = [
        *(str(folder), f"--rootdir={folder}", f"--confcutdir={folder.parents[1]}", "--device=cpu"),
        *("-q", "--tb=line", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:warnings"),
        *(f"--ignore={folder / name}" for name in LEFT_OUT),
    ]
    pytest.main(arguments, plugins=[sampler])
    sampler.summarize()
    if not sampler.totals["launched"]:
        sys.exit("no case launched a kernel")


if __name__ == "__main__":
    main()
