"""The options that `python -m tilesim` and `tilesim exec` share."""

import argparse
import pathlib
from typing import get_args

from tilesim._ci import project
from tilesim._ci.review import Review
from tilesim._device import Autotune
from tilesim._help import HELP
from tilesim._run import Checks, Require, Run, emulate
from tilesim._status import Status

_EPILOG = """\
[tool.tilesim] in pyproject.toml can set other defaults, and the target.

Exit status:
  0  success
  1  a kernel has an error, or the program fails
  2  bad usage or unreadable input
  3  tilesim does not support something that a kernel uses"""


def new_parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command,
        description=description,
        # Or a program's own `--c=32` would be refused as ambiguous.
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=f"Example:\n  {example}\n\n{_EPILOG}",
    )
    try:
        settings = project.settings(emulate)
    except ValueError as error:
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {error}\n")
    add = parser.add_argument
    add(
        "--target",
        required="target" not in settings,
        help="the chip to emulate, such as h100, b200 or tpu-v5e",
    )
    add("--checks", choices=get_args(Checks), default="raise", help=HELP["checks"])
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the seed that picks one of the legal schedules (default: 0)",
    )
    add(
        "--strict",
        action="store_true",
        help="also report patterns that break the vendor's documented rules but work on real chips",
    )
    add(
        "--ignore",
        nargs=2,
        action="append",
        default=[],
        metavar=("KIND", "FILE:LINE"),
        help="drop the findings of this kind at this line, as in `race a.py:12`; may be repeated",
    )
    add(
        "--resident-clusters",
        type=int,
        metavar="N",
        help="how many clusters of blocks a GPU runs at once (default: as many as fit)",
    )
    add(
        "--step-limit",
        type=int,
        metavar="N",
        help="fail if a GPU cluster or a TPU grid step runs more than N instructions "
        "(default: 250000000)",
    )
    add("--require", choices=get_args(Require), help=HELP["require"])
    add("--schedules", type=int, metavar="N", help=HELP["schedules"])
    add("--devices", type=int, metavar="N", help=HELP["devices"])
    add("--autotune", choices=get_args(Autotune), default="all", help=HELP["autotune"])
    add(
        "--json",
        action="store_true",
        help="print the findings and verdicts as JSON, on the last line of standard output",
    )
    add("--baseline", type=pathlib.Path, metavar="FILE", help=HELP["baseline"])
    add("--update-baseline", action="store_true", help=HELP["update-baseline"])
    add("--prune-baseline", action="store_true", help=HELP["prune-baseline"])
    add("--sarif", type=pathlib.Path, metavar="FILE", help=HELP["sarif"])
    parser.set_defaults(**settings)
    return parser


def block_of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[Run, Review]:
    try:
        block = emulate(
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
        review = Review(
            options.baseline, options.update_baseline, options.sarif, options.prune_baseline
        )
        block._device.submit_to(review)
    except (ValueError, TypeError) as error:
        parser.error(str(error))
    return block, review
