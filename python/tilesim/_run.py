"""The `emulate` block: installs the adapters of the frameworks in use, and reports at its end."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Literal, Self, get_args

from tilesim import _native, _triton
from tilesim._arguments import file_and_line, whole_number
from tilesim._ctrl_c import CTRL_C, shield
from tilesim._device import Autotune, Device
from tilesim._findings import Finding, KernelError, KernelWarning
from tilesim._gpus import Gpus
from tilesim._imports import when_imported
from tilesim._launch import Launch, Target
from tilesim._stops import Stops, Watch

Checks = Literal["raise", "warn", "off"]
Require = Literal["deterministic"]
_IGNORE_EXAMPLE = ("race", "kernel.py:12")
_open_targets: list[str] = []
_patching = threading.RLock()
"""Adapters patch the whole process, so blocks must nest, which only one thread can promise."""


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
    require: Require | None = None,
    schedules: int | None = None,
    devices: int | None = None,
    autotune: Autotune = "all",
) -> "Run":
    """Returns a context manager in which Pallas, Triton and CUDA kernels run on an emulated chip.

    Each launch is checked. An error in a kernel raises `KernelError`, at the latest when the `with`
    block ends, and a feature that tilesim lacks raises `Unsupported`.

    Args:
      target: A chip, such as "h100", "b200" or "tpu-v5e", in any letter case.
      checks: "raise" stops a kernel at its first error, "warn" reports errors as warnings and goes
        on, and "off" skips the checks. A kernel that cannot go on, as in a deadlock, always raises.
      seed: Picks the schedule: one of the legal orders in which warps, copies and cores run.
      strict: Also reports patterns that break the vendor's documented rules but work on real chips.
      ignore: Findings to drop, such as `[("race", "kernel.py:12")]`: a kind, and the line of
        either side. The file is a whole path or its last components.
      resident_clusters: How many clusters of blocks a GPU runs at once; by default, as many as fit.
      stops: Breakpoints and watchpoints, made by `at_line` and `on_write`.
      stop_at_nan: Stops at the first NaN or infinity that is computed from finite inputs.
      keep_inputs: Whether launches keep their inputs, for `save` and `inspect`. By default the
        first 64 MiB are kept, and those of launches with findings.
      step_limit: How many instructions a GPU cluster or a TPU grid step may run; by default,
        250 million.
      require: With "deterministic", a launch fails unless its run proves that every schedule gives
        the same result. `checks` and `ignore` do not change that.
      schedules: Reruns a launch that is not proved deterministic under this many other schedules,
        and reports their findings, or else the first element that differs. The program gets the
        results of the first run.
      devices: How many devices the program sees. By default JAX has as many as it is configured
        for, and PyTorch one, or as many as the program has named.
      autotune: Whether an autotuner checks "all" of its configs, or the "first" that compiles.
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
    if require is not None and require not in get_args(Require):
        raise ValueError(f"require must be 'deterministic' or None, not {require!r}")
    if schedules is not None:
        schedules = whole_number("schedules", schedules, range(1, 10**9 + 1))
    if devices is not None:
        devices = whole_number("devices", devices, range(1, 65))
    if autotune not in get_args(Autotune):
        raise ValueError(f"autotune must be 'all' or 'first', not {autotune!r}")
    switches = {"strict": strict, "stop_at_nan": stop_at_nan}
    for name, value in (switches | {"keep_inputs": keep_inputs is None or keep_inputs}).items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list such as [{_IGNORE_EXAMPLE}], not {ignore!r}")
    ignored = [_ignored(entry) for entry in ignore]
    settings = {
        "checks": checks,
        "ignore": ignored,
        "seed": seed,
        "resident_clusters": resident_clusters,
        "step_limit": step_limit,
        "require": require,
        "schedules": schedules,
    }
    device = Device(chip, settings | switches, Stops(stops, chip), keep_inputs, Gpus(devices))
    device.autotune = autotune
    places = [(one["kind"], f"{one['file']}:{one['line']}") for one in ignored]
    options = {"target": chip.name, "ignore": places, "devices": devices, "autotune": autotune}
    return Run(device, settings | switches | options)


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

    def __init__(self, device: Device, inherited: dict[str, Any]) -> None:
        self.target = device.target.name
        """The chip's name in lower case, such as "h100"."""
        self.findings: list[Finding] = device.findings
        """Warnings and errors, those that ended a launch included."""
        self.launches: list[Launch] = device.launches
        """One entry for each time that a kernel ran."""
        self._device = device
        self._inherited = inherited
        """The arguments of `emulate` for a child process."""
        self._undo = contextlib.ExitStack()
        self._wait_for_launches: Callable[[], None] = lambda: None
        self._is_new = True

    def __enter__(self) -> Self:
        if not self._is_new:
            raise RuntimeError("this block has been entered before; call tilesim.emulate again")
        if not _patching.acquire(blocking=False):
            raise RuntimeError(
                "another thread has a tilesim.emulate block open; open one block around all threads"
            )
        with contextlib.ExitStack() as unless_entered:
            undo = unless_entered.enter_context(self._undo)
            undo.callback(_patching.release)
            undo.enter_context(CTRL_C.listening())
            when_imported("multiprocessing", self._install_multiprocessing, undo)
            when_imported("jax", self._install_jax, undo)
            if self._device.target.family == "GPU":
                when_imported("torch", self._install_torch, undo)
                when_imported("triton", self._install_triton, undo, _triton.without_interpreter)
                when_imported("tilelang", self._install_tilelang, undo)
            _open_targets.append(self.target)
            undo.callback(_open_targets.pop)
            unless_entered.pop_all()
        self._is_new = False
        return self

    def _install_multiprocessing(self) -> None:
        from tilesim import _children

        self._undo.enter_context(_children.inheriting(self._inherited, self._device.review))

    def _install_jax(self) -> None:
        from tilesim._jax import Hook

        self._undo.enter_context((hook := Hook(self._device)).installed())
        self._wait_for_launches = hook.wait_for_launches

    def _install_torch(self) -> None:
        from tilesim import _torch
        from tilesim._cuda.guest import Guest

        self._undo.enter_context(_torch.installed(self._device))
        self._undo.enter_context(Guest(self._device))

    def _install_tilelang(self) -> None:
        from tilesim._cuda import tilelang

        self._undo.enter_context(tilelang.installed())

    def _install_triton(self) -> None:
        from tilesim._triton import driver

        self._undo.enter_context(driver.active(self._device))

    @shield
    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with CTRL_C.draining(raised), self._undo:
            self._wait_for_launches()
        self._report(raised)
        if raised is None:
            for complaint in self._device.stops.complaints():
                warnings.warn(complaint, stacklevel=2)

    @shield
    def _settle(self, raised: BaseException | None) -> None:
        """Reports as the block's end would, and leaves the block open."""
        with CTRL_C.draining(raised):
            self._wait_for_launches()
        self._report(raised)

    def _report(self, raised: BaseException | None) -> None:
        if raised is None and self._device.target.family == "TPU":
            self._device.end_program()
        for finding in self._device.review.errors_of_children() if self._device.review else ():
            self._device.errors.owe(KernelError(finding))
        findings, self._device.unannounced = self._device.unannounced, []
        try:
            for finding in [] if isinstance(raised, KeyboardInterrupt) else findings:
                warnings.warn_explicit(str(finding), KernelWarning, finding.file, finding.line)
        finally:
            self._device.errors.settle(raised)

    def _alone(self, launch: Callable[[Device], None]) -> Self:
        """The whole of a block that has one launch, and needs no adapter."""
        self._is_new = False
        with CTRL_C.listening():
            launch(self._device)
        self._report(None)
        return self
