"""The options that `python -m tilesim` and `tilesim exec` share."""

import argparse
import pathlib
from typing import get_args

from tilesim._ci import project
from tilesim._ci.review import Review
from tilesim._device import Autotune
from tilesim._run import Checks, Require, Run, emulate
from tilesim._status import Status


def new_parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command,
        description=description,
        # Or a program's own `--c=32` would be refused as ambiguous.
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=f"Example:\n  {example}\n\n"
        "Exit status: 0 all is well, 1 a kernel or the program is at fault,\n"
        "2 bad usage or unreadable input, 3 unsupported.",
    )
    try:
        settings = project.settings(emulate)
    except ValueError as error:
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {error}\n")
    parser.add_argument(
        "--target", required="target" not in settings, help="a chip, such as h100, b200 or tpu-v5e"
    )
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
    parser.add_argument(
        "--baseline",
        type=pathlib.Path,
        metavar="FILE",
        help="accepts the findings in it, and no others",
    )
    parser.add_argument(
        "--update-baseline", action="store_true", help="writes this run's findings to that file"
    )
    parser.add_argument(
        "--sarif", type=pathlib.Path, metavar="FILE", help="writes the new findings as SARIF"
    )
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
        review = Review(options.baseline, options.update_baseline, options.sarif)
        block._device.submit_to(review)
    except (ValueError, TypeError) as error:
        parser.error(str(error))
    return block, review
