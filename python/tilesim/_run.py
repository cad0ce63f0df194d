"""The `emulate` block: runs the kernels that JAX lowers, and keeps what they report."""

import contextlib
import dataclasses
import functools
import json
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Literal, Self, get_args

from tilesim import _native
from tilesim._arguments import file_and_line, whole_number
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
from tilesim._keeper import Keeper
from tilesim._launch import Execute, Launch, Share, Target
from tilesim._stops import Stops, Watch
from tilesim._world import Meeting, World

Checks = Literal["raise", "warn", "off"]
_IGNORE_EXAMPLE = ("race", "kernel.py:12")
_open_targets: list[str] = []


def emulate(
    target: str,
    *,
    checks: Checks = "raise",
    seed: int = 0,
    strict: bool = False,
    ignore: Iterable[tuple[str, str]] = (),
    resident_clusters: int | None = None,
    stops: Iterable[Watch] = (),
    stop_at_nan: bool = False,
    keep_inputs: bool | None = None,
    step_limit: int | None = None,
) -> "Run":
    """Returns a context manager in which Mosaic and Triton kernels run on an emulated `target`.

    Args:
      target: A chip, such as "h100", "b200" or "tpu-v5e", in any letter case.
      checks: What a finding does to a kernel that could go on. One that cannot always raises.
      seed: Picks among the legal schedules.
      strict: Holds kernels to the letter of the manual, even where working kernels depart from it.
      ignore: Findings to drop, such as `[("race", "kernel.py:12")]`: a kind, and the line of
        either side. The file is a whole path or its last components.
      resident_clusters: How many clusters a GPU holds at once; by default, as many as fit.
      stops: Callbacks, from `at_line` and `on_write`.
      stop_at_nan: Makes a finding of the first NaN or infinity that comes from finite inputs.
      keep_inputs: Whether launches keep their inputs, for `save` and `inspect`. By default the
        first 64 MiB are kept, and those of launches with findings.
      step_limit: How many instructions a cluster or a grid step may run; by default, 250 million.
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
    if step_limit is not None:
        step_limit = whole_number("step_limit", step_limit, range(1, 2**64))
    switches = {"strict": strict, "stop_at_nan": stop_at_nan}
    for name, value in (switches | {"keep_inputs": keep_inputs is None or keep_inputs}).items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list such as [{_IGNORE_EXAMPLE}], not {ignore!r}")
    settings = {
        "checks": checks,
        "ignore": [_ignored(entry) for entry in ignore],
        "seed": seed,
        "resident_clusters": resident_clusters,
        "step_limit": step_limit,
    }
    return Run(chip, json.dumps(settings | switches), Stops(stops, chip), keep_inputs)


def current_target() -> str | None:
    """The target of the innermost open `emulate` block, such as "b200", or None outside of one."""
    return next(reversed(_open_targets), None)


def _ignored(entry: object) -> dict[str, object]:
    match entry:
        case (str(kind), str(place)):
            file, line = file_and_line("ignore", place)
            _native.check_kind(kind)
            return {"kind": kind, "file": file, "line": line}
    raise TypeError(f"ignore must be a list of pairs such as {_IGNORE_EXAMPLE}, not of {entry!r}")


class Run:
    """One `emulate` block. JAX runs asynchronously, so its lists are complete once it has ended."""

    def __init__(self, target: Target, settings: str, stops: Stops, keeps: bool | None) -> None:
        self.target = target.name
        """The chip's name in lower case, such as "h100"."""
        self.findings: list[Finding] = []
        """Warnings and errors, those that ended a launch included."""
        self.launches: list[Launch] = []
        """One entry for each time that a kernel ran."""
        self._target = target
        self._options = _native.Options(settings, stops.to_json())
        self._stops = stops
        self._keeper = Keeper(keeps, settings)
        self._kernels: dict[str, _native.Kernel] = {}
        self._errors: list[Exception] = []
        self._world = World(has_failed=lambda: bool(self._errors))
        self._unannounced: list[Finding] = []
        self._state: Literal["new", "open", "ended"] = "new"

    def __enter__(self) -> Self:
        if self._state != "new":
            raise RuntimeError("this block has been entered before; call tilesim.emulate again")
        from tilesim import _jax, _triton

        self._hook = _jax.Hook(self._target, self._prepare)
        with contextlib.ExitStack() as stack:
            stack.enter_context(CTRL_C.listening())
            stack.enter_context(self._hook.installed())
            stack.enter_context(_triton.installed(self._target, self._launch_at_once))
            _open_targets.append(self.target)
            stack.callback(_open_targets.pop)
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
        if raised is None:
            for complaint in self._stops.complaints():
                warnings.warn(complaint, stacklevel=2)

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

    def _launch_alone(self, launch: Launch, share: Share) -> None:
        """The whole of a block that has one launch, and needs no hooks."""
        self._state = "open"
        try:
            with CTRL_C.listening():
                self._launch_at_once(launch, share)
        finally:
            self._state = "ended"
        self._report(None)

    def _launch_at_once(self, launch: Launch, share: Share) -> None:
        """With no XLA in between, an error reaches the caller itself, and so only once."""
        try:
            self._prepare(launch)(None, share)
        except Exception as error:
            self._errors = [other for other in self._errors if other is not error]
            raise

    def _prepare(self, launch: Launch) -> Execute:
        for array in launch.inputs + launch.outputs:
            if not _native.is_known_dtype(array.dtype):
                raise unsupported(f"arrays of {array.dtype}", launch.call_site)
        record = launch.to_json()
        if (kernel := self._kernels.get(record)) is None:
            try:
                kernel = _native.Kernel(record)
            except _native.Failure as failure:
                raise self._read_failure(json.loads(str(failure))) from None
        # A PTX launch holds its arguments' values, so there is no end to how many there are.
        if launch.ptx is None:
            self._kernels[record] = kernel
        try:
            kernel.check(self._options)
        except _native.Failure as failure:
            from tilesim._jax import refusal

            error = self._read_failure(json.loads(str(failure)))
            raise (refusal(error.finding) if isinstance(error, KernelError) else error) from None
        run = functools.partial(self._run, kernel, launch)
        meeting = Meeting(launch.devices, run, functools.partial(self._give_up, kernel))

        def execute(device: int | None, share: Share) -> None:
            if self._state != "open":
                raise RuntimeError(
                    f"{launch.name} was compiled in a tilesim.emulate block that ended"
                )
            kept = self._keeper.new(None if launch.communicates else device)
            share = dataclasses.replace(share, kept=kept)
            self.launches.append(dataclasses.replace(launch, _kept=kept))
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
        launch: Launch,
        shares: Sequence[Share],
        device: int | None = None,
    ) -> None:
        inputs = [buffer for share in shares for buffer in share.inputs]
        outputs = [buffer for share in shares for buffer in share.outputs]
        raised: list[Exception] = []

        def on_hit(hit: str, snapshot: _native.Snapshot) -> bool:
            try:
                self._stops.call(hit, snapshot, device)
            except Exception as error:
                raised.append(error)
            return not raised

        self._keeper.before_run(launch, shares)
        interrupt, known = CTRL_C.interrupt, len(self.findings)
        outcome = json.loads(kernel.run(inputs, outputs, self._options, interrupt, device, on_hit))
        if outcome["printed"]:
            # A device's runtime writes to the file descriptor, whatever `sys.stdout` is.
            sys.stdout.flush()
            with open(1, "wb", closefd=False) as stdout:
                stdout.write(outcome["printed"].encode())
        for finding in map(read_finding, outcome["findings"]):
            if not any(repeats(finding, earlier) for earlier in self.findings):
                self.findings.append(finding)
                self._unannounced.append(finding)
        failure = outcome["failure"]
        error = raised[0] if raised else failure and self._read_failure(failure)
        if len(self.findings) > known:
            self._keeper.after_finding(launch, shares)
        if isinstance(error, KernelError):
            error.launch = dataclasses.replace(launch, _kept=shares[0].kept)
        if error is not None:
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
