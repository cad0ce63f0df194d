"""The `emulate` block: runs the kernels that JAX lowers, and keeps what they report."""

import contextlib
import functools
import json
import operator
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Literal, Self, SupportsIndex, get_args

from tilesim import _native
from tilesim._ctrl_c import CTRL_C, shield
from tilesim._findings import (
    Finding,
    KernelError,
    KernelWarning,
    read_failure,
    read_finding,
    repeats,
    unsupported,
)
from tilesim._float_mode import keeping_subnormals
from tilesim._launch import Execute, Launch, Share, Target
from tilesim._world import Meeting, World

Checks = Literal["raise", "warn", "off"]
_IGNORE_EXAMPLE = ("race", "kernel.py:12")


def emulate(
    target: str,
    *,
    checks: Checks = "raise",
    seed: int = 0,
    strict: bool = False,
    ignore: Iterable[tuple[str, str]] = (),
    resident_clusters: int | None = None,
) -> "Run":
    """Returns a context manager in which JAX's Mosaic kernels run on an emulated `target`.

    Args:
      target: A chip, such as "h100", "b200" or "tpu-v5e", in any letter case.
      checks: What a finding does to a kernel that could go on. One that cannot always raises.
      seed: Picks among the legal schedules.
      strict: Holds kernels to the letter of the manual, even where working kernels depart from it.
      ignore: Findings to drop, such as `[("race", "kernel.py:12")]`: a kind, and the line of
        either side. The file is a whole path or its last components.
      resident_clusters: How many clusters a GPU holds at once; by default, as many as fit.
    """
    if not isinstance(target, str):
        raise TypeError(f"target must be a name such as 'b200', not {target!r}")
    chip = Target.named(target)
    if checks not in get_args(Checks):
        raise ValueError(f"checks must be 'raise', 'warn' or 'off', not {checks!r}")
    seed = whole_number("seed", seed, range(2**64))
    if resident_clusters is not None:
        resident_clusters = whole_number("resident_clusters", resident_clusters, range(1, 2**32))
        if chip.family != "GPU":
            raise ValueError(f"resident_clusters is for GPUs, and {chip.name} is a {chip.family}")
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list such as [{_IGNORE_EXAMPLE}], not {ignore!r}")
    ignored = [_ignored(entry) for entry in ignore]
    return Run(chip, _native.Options(checks, strict, ignored, seed, resident_clusters))


def _ignored(entry: object) -> tuple[str, str, int]:
    match entry:
        case (str(kind), str(place)):
            if not (parts := re.fullmatch(r"(.+):([1-9][0-9]{0,8})", place)):
                raise ValueError(f"ignore needs a place such as 'kernel.py:12', not {place!r}")
            file = os.path.normpath(parts[1])
            return kind, os.path.abspath(file) if file.startswith("..") else file, int(parts[2])
    raise TypeError(f"ignore must be a list of pairs such as {_IGNORE_EXAMPLE}, not of {entry!r}")


def whole_number(name: str, value: object, allowed: range) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


class Run:
    """One `emulate` block. JAX runs asynchronously, so its lists are complete once it has ended."""

    def __init__(self, target: Target, options: _native.Options) -> None:
        self.target = target.name
        self.findings: list[Finding] = []
        self.launches: list[Launch] = []
        """One entry for each time that a kernel ran."""
        self._target = target
        self._options = options
        self._kernels: dict[str, _native.Kernel] = {}
        self._errors: list[Exception] = []
        self._world = World(has_failed=lambda: bool(self._errors))
        self._unannounced: list[Finding] = []
        self._state: Literal["new", "open", "ended"] = "new"

    def __enter__(self) -> Self:
        if self._state != "new":
            raise RuntimeError("this block has been entered before; call tilesim.emulate again")
        from tilesim import _jax

        self._hook = _jax.Hook(self._target, self._prepare)
        with contextlib.ExitStack() as stack:
            stack.enter_context(CTRL_C.listening())
            stack.enter_context(self._hook.installed())
            self._undo = stack.pop_all()
        self._state = "open"
        return self

    @shield
    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            with CTRL_C.draining(raised), self._undo:
                self._hook.wait_for_launches()
        finally:
            self._state = "ended"
            self._kernels.clear()
        self._report(raised)

    @shield
    def _settle(self, raised: BaseException | None) -> None:
        """Reports as the block's end would, and leaves the block open."""
        with CTRL_C.draining(raised):
            self._hook.wait_for_launches()
        self._report(raised)

    def _report(self, raised: BaseException | None) -> None:
        errors, self._errors = self._errors, []
        findings, self._unannounced = self._unannounced, []
        if isinstance(raised, KeyboardInterrupt):
            return
        for finding in findings:
            warnings.warn_explicit(str(finding), KernelWarning, finding.file, finding.line)
        for error in errors:
            # XLA keeps only the text of a callback's exception.
            if raised is not None and str(error) in str(raised):
                raise error.with_traceback(raised.__traceback__) from None
        if errors:
            raise errors[0].with_traceback(None)

    def _prepare(self, launch: Launch) -> Execute:
        for array in launch.inputs + launch.outputs:
            if not _native.is_known_dtype(array.dtype):
                raise unsupported(f"arrays of {array.dtype}", launch.call_site)
        record = launch.to_json()
        if (kernel := self._kernels.get(record)) is None:
            try:
                kernel = self._kernels[record] = _native.Kernel(record)
            except _native.Failure as failure:
                raise self._read_failure(json.loads(str(failure))) from None
        try:
            kernel.check(self._options)
        except _native.Failure as failure:
            from tilesim._jax import refusal

            error = self._read_failure(json.loads(str(failure)))
            raise (refusal(error.finding) if isinstance(error, KernelError) else error) from None
        run = functools.partial(self._run, kernel)
        meeting = Meeting(launch.devices, run, functools.partial(self._give_up, kernel))

        def execute(device: int | None, share: Share) -> None:
            if self._state != "open":
                raise RuntimeError(
                    f"{launch.name} was compiled in a tilesim.emulate block that ended"
                )
            self.launches.append(launch)
            if device is None or not launch.communicates:
                run([share], device)
            else:
                share = self._world.with_lasting_outputs(launch, device, share)
                self._world.attend(meeting, device, share)

        return execute

    @keeping_subnormals()
    def _run(
        self,
        kernel: _native.Kernel,
        shares: Sequence[Share],
        device: int | None = None,
    ) -> None:
        inputs = [buffer for share in shares for buffer in share.inputs]
        outputs = [buffer for share in shares for buffer in share.outputs]
        outcome = json.loads(kernel.run(inputs, outputs, self._options, CTRL_C.interrupt, device))
        if outcome["printed"]:
            # A device's runtime writes to the file descriptor, whatever `sys.stdout` is.
            sys.stdout.flush()
            with open(1, "wb", closefd=False) as stdout:
                stdout.write(outcome["printed"].encode())
        for finding in map(read_finding, outcome["findings"]):
            if not any(repeats(finding, earlier) for earlier in self.findings):
                self.findings.append(finding)
                self._unannounced.append(finding)
        if outcome["failure"] is not None:
            error = self._read_failure(outcome["failure"])
            if not isinstance(error, InterruptedError):
                self._errors.append(error)
            raise error

    def _give_up(self, kernel: _native.Kernel, present: Sequence[int]) -> None:
        """A device that has failed earlier never comes, and its error is the one to report."""
        if not self._errors:
            record = json.loads(kernel.absence(present, self._options))
            self._errors.append(self._read_failure(record))
        raise self._errors[-1]

    def _read_failure(self, record: dict[str, object]) -> Exception:
        error = read_failure(record)
        if isinstance(error, KernelError):
            self.findings.append(error.finding)
        return error
