"""`tilesim exec`: runs a program on tilesim's CUDA runtime library, and reads its log."""

import argparse
import collections
import ctypes
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from tilesim import _native
from tilesim._ci.review import Review
from tilesim._cuda import nvcc, toolkit
from tilesim._cuda.toolkit import Refusal
from tilesim._findings import read_finding
from tilesim._launch import Site, Target
from tilesim._options import block_of, new_parser
from tilesim._status import Status
from tilesim._tally import Item, closing_line

_FAILURES = {"finding": Status.KERNEL_FAULT, "unsupported": Status.UNSUPPORTED}
_PR_SET_PDEATHSIG = 1


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "tilesim exec",
        "Run a CUDA program built with `tilesim nvcc`, and check it on an emulated GPU.",
        "tilesim exec --target b200 ./gemm --m=256",
    )
    parser.add_argument(
        "--captures",
        type=pathlib.Path,
        metavar="FOLDER",
        help="save each kernel's first launch, and each launch with a new finding, in this folder; "
        "`tilesim run` replays them (default: save none)",
    )
    parser.add_argument("program", help="a CUDA program, or a command that starts CUDA programs")
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="the program's own arguments")
    rest.required = False
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    block, review = block_of(parser, options)
    settings, target = block._device.settings, nvcc.gpu_named(options.target)
    _refuse_obstacles(options.program, target)
    with tempfile.TemporaryDirectory(prefix="tilesim-") as name:
        folder, nvidia = pathlib.Path(name), toolkit.installed()
        (log := folder / "log").touch()
        orders = {
            "target": target.name,
            "devices": options.devices or 1,
            "settings": settings,
            "ptxas": nvidia and str(nvidia / "bin/ptxas"),
            "log": str(log),
            "has_baseline": review.has_baseline,
            "captures": options.captures and str(_made(options.captures)),
        }
        ended = _run([options.program, *options.args], _environment(folder, nvidia, orders))
        account = _Account(options, review)
        with log.open(encoding="utf-8") as lines:
            # The last may have been cut short with its process.
            for line in filter(lambda line: line.endswith("\n"), lines):
                account.add(json.loads(line))
    return account.close(ended)


def _made(folder: pathlib.Path) -> pathlib.Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(Status.BAD_USAGE, f"cannot make {folder}: {error.strerror}") from None
    return folder.absolute()


def _refuse_obstacles(program: str, target: Target) -> None:
    if (path := shutil.which(program)) is None:
        hint = f"; try ./{program}" if "/" not in program and os.access(program, os.X_OK) else ""
        raise Refusal(Status.BAD_USAGE, f"{program} is not a program that can be run{hint}")
    flags = " ".join([*nvcc.required_flags(target), "-lineinfo"])
    rebuild = f"Rebuild it with `tilesim nvcc --target {target.name}`, or give nvcc 13 `{flags}`"
    match _native.obstacle(path):
        case "static", _:
            cause = f"{program} has a static CUDA runtime, which tilesim cannot replace"
            raise Refusal(Status.BAD_USAGE, f"{cause}. {rebuild}")
        case "runtime", name:
            cause = f"{program} needs {name}, and tilesim provides only the runtime of CUDA 13"
            raise Refusal(Status.BAD_USAGE, f"{cause}. {rebuild}")
        case "library", name:
            raise nvcc.needs_library(name)
        case "driver", names:
            cause = f"{program} needs the driver library, for {names}"
            raise Refusal(
                Status.UNSUPPORTED,
                f"{cause}. tilesim has little of that API: use the runtime API instead",
            )


def _environment(
    folder: pathlib.Path, nvidia: pathlib.Path | None, orders: Mapping[str, Any]
) -> dict[str, str]:
    """Under the driver's name too, it keeps any process of the run from a real GPU."""
    for name in (toolkit.STAND_IN.name, "libcuda.so.1"):
        (folder / name).symlink_to(toolkit.STAND_IN)
    lists: dict[str, list[object]] = {
        "LD_PRELOAD": [os.environ.get("LD_PRELOAD"), toolkit.STAND_IN.name],
        "LD_LIBRARY_PATH": [folder, os.environ.get("LD_LIBRARY_PATH"), nvidia and nvidia / "lib"],
        # It refuses to start unless it is the first library.
        "ASAN_OPTIONS": ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")],
    }
    joined = {name: ":".join(map(str, filter(None, parts))) for name, parts in lists.items()}
    return {**os.environ, **joined, "TILESIM_EXEC": json.dumps(orders)}


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    libc = ctypes.CDLL(None)
    try:
        # A program must not outlive a `tilesim exec` that is killed.
        process = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        raise Refusal(Status.BAD_USAGE, f"cannot run {command[0]}: {error.strerror}") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: process.send_signal(number))
    return process.wait()


class _Account:
    """What the log says, one record after the other."""

    def __init__(self, options: argparse.Namespace, review: Review) -> None:
        self._options, self._review = options, review
        self._tally = collections.Counter[Item]()
        self._findings: list[Any] = []
        self._launches: list[Any] = []
        self._failures: dict[Status, str] = {}

    def add(self, record: Mapping[str, Any]) -> None:
        failure, verdict = record["failure"], record["verdict"]
        site = Site(launch["file"], launch["line"]) if (launch := record.get("launch")) else None
        findings = [one for one in record["findings"] if not self._accepts(one, site, False)]
        # With a baseline, the library leaves the printing of these to us.
        for finding in findings if self._review.has_baseline else ():
            print(_native.visible(finding["report"]), end="\n\n", file=sys.stderr)
            if finding["severity"] == "error":
                self._failures.setdefault(Status.KERNEL_FAULT, finding["report"])
        if failure:
            if (last := failure.get("finding")) and not self._accepts(last, site, True):
                findings.append(last)
            status = _FAILURES.get(failure["type"], Status.BAD_USAGE)
            self._failures.setdefault(status, failure.get("text") or failure["finding"]["report"])
            self._tally["unsupported"] += status == Status.UNSUPPORTED
        self._findings += findings
        self._tally.update(finding["severity"] for finding in findings)
        if launch:
            self._tally["unchecked" if self._options.checks == "off" else "checked"] += 1
            self._tally["proved"] += bool(verdict and verdict["deterministic"])
            self._tally["repeated"] += launch.pop("repeat")
            if self._options.json:
                self._launches.append(launch | {"verdict": verdict})
            if record.get("capture"):
                self._keep(pathlib.Path(record["capture"]), launch["name"])

    def _accepts(self, finding: Mapping[str, Any], site: Site | None, has_ended: bool) -> bool:
        return self._review.accepts(read_finding(finding), site, has_ended_launch=has_ended)

    def _keep(self, capture: pathlib.Path, kernel: str) -> None:
        stem = re.sub(r"\W", "_", kernel.partition("<")[0].rpartition("::")[2], flags=re.ASCII)[:64]
        paths = (
            self._options.captures / f"{stem}-{number}.tilesim" for number in range(1, sys.maxsize)
        )
        path = capture.rename(next(path for path in paths if not path.exists()))
        print(_native.visible(f"tilesim: wrote {path}"), file=sys.stderr)

    def close(self, ended: int) -> int:
        """`ended` is the program's own status, or minus its signal."""
        status, cause = ended, f"the program exited with {ended}" if ended else None
        if ended < 0:
            status, cause = (
                128 - ended,
                f"the program was ended by a signal: {signal.strsignal(-ended)}",
            )
            if -ended == signal.SIGSEGV:
                cause += ". Check that host code does not dereference a pointer from cudaMalloc"
            print(f"tilesim: {cause}", file=sys.stderr)
        if self._failures and ended != -signal.SIGINT:
            status, cause = min(self._failures.items())
        if self._options.json:
            answer = {"ok": not status, "error": cause, "findings": self._findings}
            print(json.dumps(answer | {"launches": self._launches}), flush=True)
        lines = self._review.close(has_passed=not status and bool(self._tally["checked"]))
        print(*lines, closing_line(self._tally), sep="\n", file=sys.stderr)
        return status or (Status.BAD_USAGE if self._review.has_failed else Status.OK)
