"""`python -m tilesim --target b200 script.py`: runs a script inside `emulate`."""

import argparse
import enum
import importlib
import json
import os
import runpy
import sys
from collections.abc import Sequence
from typing import get_args

import tilesim
from tilesim._run import Checks


class Status(enum.IntEnum):
    OK = 0
    KERNEL_FAULT = 1
    BAD_USAGE = 2
    UNSUPPORTED = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tilesim",
        description="Runs a JAX script, with its Mosaic kernels on an emulated chip.",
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
        "--json", action="store_true", help="ends standard output with the findings, as one line"
    )
    parser.add_argument("script", help="a Python file; - is standard input")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    return parser


def main(argv: Sequence[str]) -> Status:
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
        )
    except ValueError as error:
        parser.error(str(error))
    try:
        importlib.import_module("tilesim._jax")
        if options.script != "-":
            open(options.script, "rb").close()
    except ImportError as error:
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {error}\n")
    except OSError as error:
        cause = f"cannot read {options.script}: {error.strerror}"
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {cause}\n")

    status, cause = Status.OK, ""
    try:
        with block:
            _run_script(options.script, options.args)
    except (tilesim.KernelError, tilesim.Unsupported) as error:
        print(cause := str(error), file=sys.stderr)
        is_fault = isinstance(error, tilesim.KernelError)
        status = Status.KERNEL_FAULT if is_fault else Status.UNSUPPORTED
    except BaseException as error:
        is_well = isinstance(error, SystemExit) and not error.code
        cause = "" if is_well else repr(error)
        raise
    finally:
        if options.json:
            findings = [json.loads(finding.to_json()) for finding in block.findings]
            print(json.dumps({"ok": not cause, "error": cause or None, "findings": findings}))
    return status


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
