"""`python -m tilesim --target b200 script.py`: runs a script inside `emulate`."""

import argparse
import enum
import json
import os
import runpy
import sys
import threading
from collections.abc import Sequence
from typing import get_args

import tilesim
from tilesim._device import Autotune
from tilesim._run import Checks, Require
from tilesim._tally import TALLY, closing_line


class Status(enum.IntEnum):
    OK = 0
    KERNEL_FAULT = 1
    BAD_USAGE = 2
    UNSUPPORTED = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tilesim",
        description="Runs a script, with its Pallas and Triton kernels on an emulated chip.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Example:\n  python -m tilesim --target b200 --checks warn train.py --steps 2\n\n"
        "Exit status: 0 all is well, 1 a kernel or the script is at fault,\n"
        "2 bad usage or unreadable input, 3 unsupported.",
    )
    parser.add_argument("--target", required=True, help="a chip, such as h100, b200 or tpu-v5e")
    parser.add_argument(
        "--checks",
        choices=get_args(Checks),
        default="raise",
        help="what a finding does to a kernel that could go on (default: raise)",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks among the legal schedules")
    parser.add_argument(
        "--strict", action="store_true", help="holds kernels to the letter of the manual"
    )
    parser.add_argument(
        "--ignore",
        nargs=2,
        action="append",
        default=[],
        metavar=("KIND", "FILE:LINE"),
        help="drops the findings of a kind at a line; may be repeated",
    )
    parser.add_argument(
        "--resident-clusters", type=int, metavar="N", help="how many clusters a GPU holds at once"
    )
    parser.add_argument(
        "--step-limit", type=int, metavar="N", help="instructions for a cluster or a grid step"
    )
    parser.add_argument(
        "--require", choices=get_args(Require), help="fails a launch that lacks this verdict"
    )
    parser.add_argument(
        "--schedules", type=int, metavar="N", help="reruns an unproved launch under N schedules"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="how many the program sees")
    parser.add_argument(
        "--autotune",
        choices=get_args(Autotune),
        default="all",
        help="which of an autotuner's configs are checked (default: all)",
    )
    parser.add_argument(
        "--json", action="store_true", help="ends standard output with the findings and verdicts"
    )
    parser.add_argument("script", help="a Python file; - is standard input")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        block = tilesim.emulate(
            options.target,
            checks=options.checks,
            seed=options.seed,
            strict=options.strict,
            ignore=options.ignore,
            resident_clusters=options.resident_clusters,
            step_limit=options.step_limit,
            require=options.require,
            schedules=options.schedules,
            autotune=options.autotune,
            devices=options.devices,
        )
    except ValueError as error:
        parser.error(str(error))
    try:
        if options.script != "-":
            open(options.script, "rb").close()
    except OSError as error:
        cause = f"cannot read {options.script}: {error.strerror}"
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {cause}\n")

    status, cause = _run(block, options.script, options.args)
    if options.json:
        findings = [json.loads(finding.to_json()) for finding in block.findings]
        answer = {"ok": not cause, "error": cause or None, "findings": findings}
        print(json.dumps(answer | {"launches": [_summary(one) for one in block.launches]}))
    sys.stdout.flush()
    print(closing_line(TALLY), file=sys.stderr)
    if isinstance(status, KeyboardInterrupt):
        raise status
    return status


def _summary(launch: tilesim.Launch) -> dict[str, object]:
    site, verdict = launch.call_site, launch.verdict and json.loads(launch.verdict.to_json())
    return {"name": launch.name, "file": site.file, "line": site.line, "verdict": verdict}


def _run(
    block: tilesim.Run, script: str, arguments: Sequence[str]
) -> tuple[int | KeyboardInterrupt, str]:
    """Returns how the process is to end, and why if that is not well. Errors are shown here."""
    status, cause = 0, ""
    try:
        with block:
            try:
                _run_script(script, arguments)
            except SystemExit as asked:
                status, cause = _status_of(asked), repr(asked) if asked.code else ""
            # As Python does before it exits: a thread's kernels belong in the block too.
            vars(threading)["_shutdown"]()
    except (tilesim.KernelError, tilesim.Unsupported) as error:
        print(cause := "\n".join([str(error), *getattr(error, "__notes__", ())]), file=sys.stderr)
        is_fault = isinstance(error, tilesim.KernelError) or block._device.first_fault
        return Status.KERNEL_FAULT if is_fault else Status.UNSUPPORTED, cause
    except KeyboardInterrupt as interrupt:
        return interrupt, repr(interrupt)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return Status.KERNEL_FAULT, repr(error)
    if block._device.first_fault:
        print(block._device.first_fault, file=sys.stderr)
        return Status.KERNEL_FAULT, block._device.first_fault
    return status, cause


def _status_of(asked: SystemExit) -> int:
    if asked.code is None or isinstance(asked.code, int):
        return asked.code or 0
    print(asked.code, file=sys.stderr)
    return Status.KERNEL_FAULT


def _run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script.py` would."""
    sys.argv = [script, *arguments]
    if script == "-":
        exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), {"__name__": "__main__"})
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
