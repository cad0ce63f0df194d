"""`python -m tilesim --target b200 script.py`: runs a script inside `emulate`."""

import argparse
import enum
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
        epilog="Exit status: 0 all is well, 1 a kernel or the script is at fault, "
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
    parser.add_argument("script", help="a Python file")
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
        )
    except ValueError as error:
        parser.error(str(error))
    try:
        open(options.script, "rb").close()
    except OSError as error:
        print(f"{parser.prog}: cannot read {options.script}: {error.strerror}", file=sys.stderr)
        return Status.BAD_USAGE

    # What `python script.py` would have set.
    sys.argv = [options.script, *options.args]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    try:
        with block:
            runpy.run_path(os.path.abspath(options.script), run_name="__main__")
    except tilesim.KernelError as error:
        print(error, file=sys.stderr)
        return Status.KERNEL_FAULT
    except tilesim.Unsupported as error:
        print(error, file=sys.stderr)
        return Status.UNSUPPORTED
    return Status.OK


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
