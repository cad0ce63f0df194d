"""Prints the tables of docs/evidence/speed.md. Each measurement has a process of its own."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

Row = tuple[str, ...]

_TRITON_GOALS = {
    "tiny_launch": "10 ahead",
    "small_view": "10 ahead",
    "add": "40",
    "softmax": "40",
    "column_sums": "30 ahead",
    "hopper_matmul": "8",
    "blackwell_matmul": "8",
}
"""At most so many times the yardstick, or at least so many times ahead of the interpreter."""
_JAX_GOALS = {
    "tpu_matmul": "1.4",
    "tpu_flash_attention": "1.4",
    "tpu_splash_attention": "1.5",
    "tpu_sparse_core_gather": "20",
    "hopper_matmul": "6",
    "hopper_mixed_matmul": "9",
    "hopper_attention": "6",
    "hopper_ragged_dot": "9",
    "blackwell_matmul": "6",
    "blackwell_matmul_collective": "6",
}
_GROWN_TRITON = ("add", "softmax", "column_sums", "hopper_matmul")
_HEADS = "tilesim", "Yardstick", "÷ yardstick", "÷ unchecked", "Interpreter", "Ahead", "Goal"


def _apart(function: str, *args: object, timeout: float | None = None, **variables: str) -> Any:
    """The process imports only the framework that it measures."""
    script = f"import json, {function.partition('.')[0]}; print(json.dumps({function}(*{args!r})))"
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=os.path.dirname(__file__),
        env=os.environ | variables,
        timeout=timeout,
    )
    return json.loads(output.splitlines()[-1])


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.0f} MB"


def _row(name: str, times: tuple[float, ...], peer: float | str, goal: str) -> Row:
    checked, unchecked, plain = times
    ratios = f"{checked / plain:.1f}", f"{checked / unchecked:.2f}"
    beside = (peer, "") if isinstance(peer, str) else (_time(peer), f"{peer / checked:.1f}")
    return f"`{name}`", _time(checked), _time(plain), *ratios, *beside, goal


def triton(options: argparse.Namespace) -> Iterator[Row]:
    yield "Triton", *_HEADS
    on_one_thread = functools.partial(_apart, RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    for name, goal in _TRITON_GOALS.items():
        if name in (options.workload or [name]):
            times, peer = on_one_thread("measure_triton.beside_yardstick", name), "not run"
            if options.peer_timeout:
                peer = on_one_thread("measure_triton.interpreted", name, TRITON_INTERPRET="1")
            yield _row(name, times, peer, goal)


def _jax_peer(name: str, timeout: float) -> float | str:
    if not timeout:
        return "not run"
    try:
        return _apart("measure.interpreted", name, timeout=timeout) or "fails"
    except subprocess.TimeoutExpired:
        return f"over {timeout:.0f} s"


def pallas(options: argparse.Namespace) -> Iterator[Row]:
    from cases import WORKLOADS

    yield "Pallas", *_HEADS
    for name in WORKLOADS:
        if name in (options.workload or [name]):
            times = _apart("measure.beside_yardstick", name)
            yield _row(name, times, _jax_peer(name, options.peer_timeout), _JAX_GOALS.get(name, ""))


def growth(_: argparse.Namespace) -> Iterator[Row]:
    from cases import GROWN

    yield "Case", "Two threads", "Per unit, ÷ small", "Memory", "Operands", "Gain over one thread"
    cases = [(f"Triton `{name}`", "measure_triton.grown", name) for name in _GROWN_TRITON]
    for title, function, name in cases + [(name, "measure.grown", name) for name in GROWN]:
        seconds, ratio, *sizes = _apart(function, name, RAYON_NUM_THREADS="2")
        gain = ""
        if name not in GROWN or GROWN[name].has_wide_grid:
            gain = f"{_apart(function, name, RAYON_NUM_THREADS='1')[0] / seconds:.2f}"
        yield title, _time(seconds), f"{ratio:.2f}", *map(_megabytes, sizes), gain


def serial(_: argparse.Namespace) -> Iterator[Row]:
    yield "Triton", "Serial share"
    for name in _GROWN_TRITON:
        share = _apart("measure_triton.serial_share", name, RAYON_NUM_THREADS="2")
        yield f"`{name}`", f"{share:.1%}"


def scalar(_: argparse.Namespace) -> Iterator[Row]:
    yield "Scalar code", "Time", "Warp instructions in a second"
    for threads, title in (("1", "One thread"), ("2", "Two threads")):
        seconds, rate = _apart("scalar.measure", 18_000, RAYON_NUM_THREADS=threads)
        yield title, _time(seconds), f"{rate / 1e6:.0f} million"


def lowering(_: argparse.Namespace) -> Iterator[Row]:
    from lowering import FORMS, measure

    yield "Module", "6.3 MB", "63 MB", "Memory at 63 MB"
    for form, title in FORMS.items():
        (small, _peak), (large, peak) = (measure(form, size) for size in (6_300_000, 63_000_000))
        yield title, _time(small), _time(large), _megabytes(peak)


def start(_: argparse.Namespace) -> Iterator[Row]:
    yield "Step", "Time"
    for name in ("hopper_matmul", "blackwell_matmul", "hopper_attention"):
        lines, seconds = _apart("measure.lowering", name)
        yield f"Reading and lowering `{name}`, {lines:,} lines", _time(seconds)
    script = "import jax, timeit; print(timeit.timeit('import tilesim', number=1))"
    runs = (float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    yield "`import tilesim`, after JAX", _time(statistics.median(runs))


def main() -> None:
    tables = {
        table.__name__: table for table in (triton, pallas, growth, serial, scalar, lowering, start)
    }
    parser = argparse.ArgumentParser(prog="python benches/speed", description=__doc__)
    parser.add_argument("--table", action="append", choices=tables, help="print only this one")
    parser.add_argument("--workload", action="append", metavar="NAME", help="time only this one")
    parser.add_argument(
        "--peer-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long JAX's interpreter gets for a workload; 0 leaves both out (default: 120)",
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
