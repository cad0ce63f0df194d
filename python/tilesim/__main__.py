"""`python -m tilesim --target b200 script.py`: runs a script inside `emulate`."""

import argparse
import json
import os
import runpy
import sys
import threading
from collections.abc import Sequence

import tilesim
from tilesim._launch import Site
from tilesim._options import block_of, new_parser
from tilesim._status import Status
from tilesim._tally import TALLY, closing_line

_RUNNERS_FILES = __file__, runpy.run_path.__code__.co_filename
_EXTRAS = {"jax": "jax", "absl": "jax", "torch": "torch", "triton": "torch"}


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "python -m tilesim",
        "Run a Python script, and check its Pallas and Triton kernels on an emulated chip.",
        "python -m tilesim --target b200 --checks warn train.py --steps 2",
    )
    parser.add_argument("script", help="the Python file to run; - reads it from standard input")
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    rest.required = False
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    block, review = block_of(parser, options)
    try:
        if options.script != "-":
            open(options.script, "rb").close()
    except OSError as error:
        cause = f"cannot read {options.script}: {error.strerror}"
        parser.exit(Status.BAD_USAGE, f"{parser.prog}: {cause}\n")

    review.origin = Site(os.path.abspath(options.script), 1)
    status, cause = _run(block, options.script, options.args, review.has_files)
    if options.json:
        findings = [json.loads(finding.to_json()) for finding in block.findings]
        answer = {"ok": not cause, "error": cause or None, "findings": findings}
        print(json.dumps(answer | {"launches": [_summary(one) for one in block.launches]}))
    sys.stdout.flush()
    lines = review.close(has_passed=not status and bool(TALLY["checked"]))
    print(*lines, closing_line(TALLY), sep="\n", file=sys.stderr)
    if isinstance(status, KeyboardInterrupt):
        raise status
    return status or (Status.BAD_USAGE if review.has_failed else Status.OK)


def _summary(launch: tilesim.Launch) -> dict[str, object]:
    site, verdict = launch.call_site, launch.verdict and json.loads(launch.verdict.to_json())
    return {"name": launch.name, "file": site.file, "line": site.line, "verdict": verdict}


def _run(
    block: tilesim.Run, script: str, arguments: Sequence[str], awaits_children: bool
) -> tuple[int | KeyboardInterrupt, str]:
    """Returns how the process is to end, and why if it has failed. Errors are shown here."""
    status, cause = 0, ""
    try:
        with block:
            try:
                _run_script(script, arguments)
            except SystemExit as asked:
                status, cause = _status_of(asked), repr(asked) if asked.code else ""
            # As Python does before it exits: a thread's kernels belong in the block too.
            vars(threading)["_shutdown"]()
            if awaits_children and (children := sys.modules.get("multiprocessing.util")):
                children._exit_function()
    except (tilesim.KernelError, tilesim.Unsupported) as error:
        print(cause := "\n".join([str(error), *getattr(error, "__notes__", ())]), file=sys.stderr)
        is_fault = isinstance(error, tilesim.KernelError) or block._device.first_fault
        return Status.KERNEL_FAULT if is_fault else Status.UNSUPPORTED, cause
    except KeyboardInterrupt as interrupt:
        return interrupt, repr(interrupt)
    except Exception as error:
        _show(error)
        return Status.KERNEL_FAULT, repr(error)
    if block._device.first_fault:
        print(block._device.first_fault, file=sys.stderr)
        return Status.KERNEL_FAULT, block._device.first_fault
    return status, cause


def _show(error: Exception) -> None:
    """As Python would: the traceback starts in the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _RUNNERS_FILES:
        frames = frames.tb_next
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        error.add_note(f"To get it: pip install 'tilesim[{_EXTRAS[error.name]}]'")
    sys.excepthook(type(error), error.with_traceback(frames), frames)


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
