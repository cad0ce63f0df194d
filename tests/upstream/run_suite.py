"""Runs a sample of one of JAX's own hardware test files on an emulated target.

It prints a JSON line for each case, and then `passed N of M`. docs/upstream.md is its manual.
"""

import argparse
import collections
import functools
import importlib.util
import inspect
import json
import os
import pathlib
import random
import re
import sys
import time
import unittest
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import guards
import jax
from absl import flags

import tilesim
from tilesim._launch import Target

LEFT_OUT = (
    # They look at what a device's compiler or runtime made, not at what the kernel computes.
    r"MOSAIC_GPU_DUMP_(PTX|SASS|HOST)|as_text\(|cost_analysis|memory_analysis|compiler_ir",
    r"[Cc]upti|backend=.gpu|devices\(.gpu|profiler\.measure|export\.export",
    "test_lower_with_abstract_mesh",
    # On the 0.11.1 wheel they fail before any kernel runs.
    "manual_ready_barriers|test_errors_when_closing_over_array|test_multi_device_core_local_kernel",
    # Its input takes more than 20 GB.
    "test_large_array_indexing",
)
"""Patterns for the source of a test function."""
DRAWS_PER_CASE = 20
"""Many combinations of parameters skip themselves."""
ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception|Unsupported)\b.*", re.MULTILINE)

Row = dict[str, Any]


@functools.cache
def is_left_out(function: Callable[..., Any]) -> bool:
    source = inspect.getsource(function)
    return any(re.search(pattern, source) for pattern in LEFT_OUT)


def cases_in(tests: unittest.TestSuite | unittest.TestCase) -> Iterator[unittest.TestCase]:
    if isinstance(tests, unittest.TestCase):
        yield tests
    else:
        for part in tests:
            yield from cases_in(part)


def cases_by_function(path: pathlib.Path) -> dict[str, list[unittest.TestCase]]:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    groups = collections.defaultdict(list)
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        function = inspect.unwrap(getattr(type(case), case._testMethodName))
        # Those classes use JAX's interpreter, and never reach tilesim.
        if "Interpret" not in type(case).__name__ and not is_left_out(function):
            groups[f"{type(case).__name__}.{function.__name__}"].append(case)
    return groups


def run_case(case: unittest.TestCase, run: tilesim.Run) -> Row:
    result, start, late = unittest.TestResult(), time.perf_counter(), None
    try:
        with run:
            unittest.TestSuite([case]).run(result)
    except Exception as error:
        late = error
    failures = [trace for _, trace in result.errors + result.failures]
    # An error that the test expected is raised again as the block ends, so it fails nothing.
    status = "failed" if failures else "skipped" if result.skipped else "passed"
    detail = str(late or "").partition("\n")[0]
    if failures and not detail:
        detail = (ERROR_LINE.findall(failures[0]) or failures[0].strip().splitlines())[-1]
    return {
        "case": case.id(),
        "status": status,
        "detail": detail[:300],
        "errors": sorted({it.kind for it in run.findings if it.severity == "error"}),
        "seconds": round(time.perf_counter() - start, 2),
    }


def sample(rows: Iterable[Row], wanted: int) -> Iterator[Row]:
    for row in rows:
        yield row
        wanted -= row["status"] != "skipped"
        if not wanted:
            return


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=pathlib.Path, help="jax-ml/jax, at the installed version")
    parser.add_argument("target", type=Target.named)
    parser.add_argument("file", help="such as tests/pallas/indexing_test.py")
    parser.add_argument("-k", type=re.compile, default="", help="only the functions that match")
    parser.add_argument("--per-function", type=int, default=1, help="how many cases of each")
    parser.add_argument("--seed", type=int, default=21, help="decides which")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--checks", default="raise", choices=("raise", "warn", "off"))
    options = parser.parse_args()
    if not (options.checkout / options.file).is_file():
        parser.error(f"{options.checkout} has no file {options.file}")
    return options


def main() -> None:
    options = parse_arguments()
    del sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    # The tests capture descriptor 1, so results leave by a copy of it.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    guards.add_test_modules(options.checkout)
    guards.report_as_device(options.target)
    emulate = functools.partial(tilesim.emulate, options.target.name, checks=options.checks)
    with emulate():
        groups = cases_by_function(options.checkout / options.file)
    sys.modules.pop("pytest", None)  # Or the tests that capture output skip themselves.
    flags.FLAGS.mark_as_parsed()

    totals = collections.Counter[str]()
    for name in filter(options.k.search, sorted(groups)):
        random.Random(f"{options.seed} {name}").shuffle(groups[name])
        drawn = groups[name][: DRAWS_PER_CASE * options.per_function]
        for row in sample((run_case(case, emulate()) for case in drawn), options.per_function):
            totals[row["status"]] += 1
            if row["status"] != "skipped":
                totals["with errors"] += bool(row["errors"])
                print(json.dumps(row), file=results)
    ran = totals["passed"] + totals["failed"]
    rest = f"{totals['skipped']} skipped, {totals['with errors']} with an error finding"
    print(f"passed {totals['passed']} of {ran} ({rest})", file=results)
    if not ran:
        sys.exit("no case ran")


if __name__ == "__main__":
    main()
