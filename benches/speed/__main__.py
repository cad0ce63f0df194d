"""Prints the tables of docs/performance.md. Each measurement has a process of its own."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import measure
from cases import GROWN, WORKLOADS

Row = tuple[str, ...]


def _apart(function: Callable[..., Any], *args: object, timeout: float | None = None) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(function, args).get(timeout)
        pool.close()
        pool.join()
        return result


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def _peer(name: str, ours: float, timeout: float) -> Row:
    if not timeout:
        return "not run", ""
    try:
        seconds = _apart(measure.interpreted, name, timeout=timeout)
    except multiprocessing.TimeoutError:
        return f"over {timeout:.0f} s", ""
    return ("fails", "") if seconds is None else (f"{seconds:.1f} s", f"{seconds / ours:.0f}")


def workloads(options: argparse.Namespace) -> Iterator[Row]:
    yield "Workload", "tilesim", "Yardstick", "÷ yardstick", "÷ unchecked", "Peer", "Peer ÷ tilesim"
    for name in options.workload or WORKLOADS:
        checked, unchecked, plain = _apart(measure.beside_yardstick, name)
        times = _milliseconds(checked), _milliseconds(plain)
        ratios = f"{checked / plain:.1f}", f"{checked / unchecked:.1f}"
        yield f"`{name}`", *times, *ratios, *_peer(name, checked, options.peer_timeout)


def growth(_: argparse.Namespace) -> Iterator[Row]:
    yield "Case", "Time", "Per unit of work, ÷ the small case", "Memory", "Operands"
    for name in GROWN:
        seconds, ratio, memory, operands = _apart(measure.grown, name)
        sizes = (f"{size / 1e6:.0f} MB" for size in (memory, operands))
        yield name, f"{seconds:.2f} s", f"{ratio:.2f}", *sizes


def threads(_: argparse.Namespace) -> Iterator[Row]:
    yield "Case", "One thread", "Two threads", "Gain"
    for name in (name for name, case in GROWN.items() if case.has_wide_grid):
        times = []
        for count in "12":
            with mock.patch.dict(os.environ, RAYON_NUM_THREADS=count):
                times.append(_apart(measure.grown, name)[0])
        yield name, *(f"{seconds:.2f} s" for seconds in times), f"{times[0] / times[1]:.2f}"


def start(_: argparse.Namespace) -> Iterator[Row]:
    yield "Step", "Time"
    for name in ("hopper_matmul", "blackwell_matmul", "hopper_attention"):
        lines, seconds = _apart(measure.lowering, name)
        yield f"Reading and lowering `{name}`, {lines:,} lines", _milliseconds(seconds)
    script = "import jax, timeit; print(timeit.timeit('import tilesim', number=1))"
    runs = (float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    yield "`import tilesim`, after JAX", _milliseconds(statistics.median(runs))


def main() -> None:
    tables = {table.__name__: table for table in (workloads, growth, threads, start)}
    parser = argparse.ArgumentParser(prog="python benches/speed", description=__doc__)
    parser.add_argument("--table", action="append", choices=tables, help="print only this one")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, metavar="NAME", help="time only this one"
    )
    parser.add_argument(
        "--peer-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long JAX's interpreter gets for a workload; 0 leaves it out (default: 120)",
    )
    options = parser.parse_args()
    for name in options.table or tables:
        for number, row in enumerate(tables[name](options)):
            print("|", " | ".join(row), "|", flush=True)
            if number == 0:
                print("| --- " * len(row) + "|")
        print()


if __name__ == "__main__":
    main()
