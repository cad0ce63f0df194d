"""Runs one config, and says how it ended."""

import contextlib
import dataclasses
import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilesim._findings import Finding, KernelError, KernelWarning, Unsupported
from tilesim._fuzz.frameworks import Jax, Torch, epsilon, framework_of, to_numpy
from tilesim._fuzz.space import Config
from tilesim._imports import when_imported
from tilesim._run import Run, emulate

Read = tuple[str, str, str | None]
"""Either "file" or "variable", its name, and a digest of its value, if it has one."""

_CHECKS = ValueError, NotImplementedError, AssertionError
_MATMUL = re.compile(r"tpu\.matmul|wgmma\.mma|tcgen05\.mma|mma\.sync")
_FLOAT32_TOLERANCE = 1e-4
_BFLOAT16_EPSILON = 2**-7
_MAX_TOLERANCE = 0.5
"""Two last places of a 4-bit float would let a result of zeros pass."""
_MAX_CAUSE = 160


class End(NamedTuple):
    outcome: str
    """An `Outcome`, or `BROKEN`."""
    cause: str = ""
    detail: str = ""
    reads: frozenset[Read] = frozenset()
    """All that its process had read by then. Empty if the process died first."""


BROKEN = "broken"
"""The run cannot go on, since it is not the kernel that fails."""


class Ran(NamedTuple):
    framework: Jax | Torch
    inputs: Sequence[Any]
    """As the kernel found them."""
    result: Any


@dataclasses.dataclass(frozen=True)
class Job:
    build: Callable[[Any], tuple[Callable[..., Any], Sequence[Any]]]
    reference: Callable[..., Any]
    target: str
    tolerance: float | None
    compare: Callable[[Any, Any], object] | None
    options: Mapping[str, Any]
    """Those of `emulate`."""

    def run(self, config: Config, seed: int) -> End:
        run = emulate(self.target, seed=seed, **self.options)
        try:
            ran = self.run_kernel(run, config)
        except Exception as error:
            return _end_of(error, has_launched=bool(run.launches))
        return self.judge(run, config, ran)

    def run_kernel(self, run: Run, config: Config) -> Ran:
        quiet = warnings.catch_warnings(action="ignore", category=KernelWarning)
        with quiet, run, contextlib.ExitStack() as undo:
            # Random inputs must not depend on the cases that this process has run before.
            when_imported("torch", lambda: sys.modules["torch"].manual_seed(0), undo)
            built: Any = self.build(dict(config))
            match built:
                case (kernel, [*inputs]) if callable(kernel):
                    framework = framework_of(inputs)
                    return Ran(framework, *framework.call(kernel, inputs))
        raise _BadBuild(
            f"`build` must return a kernel and a tuple of its inputs, not {built!r:.200}"
        )

    def judge(self, run: Run, config: Config, ran: Ran) -> End:
        if not run.launches:
            return End(BROKEN, "no kernel ran: is it called with `interpret=`?")
        if errors := [finding for finding in run.findings if finding.severity == "error"]:
            return End("finding", _cause_of(errors[0]), str(errors[0]))
        with ran.framework.judging(self.target):
            try:
                extra = {"config": dict(config)} if _takes_config(self.reference) else {}
                expected = self.reference(*ran.inputs, **extra)
            except Exception as error:
                return End(BROKEN, f"the reference raised {error!r}", traceback.format_exc())
            try:
                wrong = self._difference(run, ran, expected)
            except Exception as error:
                return End(BROKEN, f"the comparison raised {error!r}", traceback.format_exc())
        return wrong or End("passed", _cause_of(run.findings[0]) if run.findings else "")

    def _difference(self, run: Run, ran: Ran, expected: Any) -> End | None:
        if self.compare is not None:
            try:
                verdict = self.compare(ran.result, expected)
            except AssertionError as error:
                return End("wrong", "`compare` fails", str(error).strip())
            holds = verdict is None or verdict
            return None if holds else End("wrong", "`compare` fails", f"it returned {verdict}")
        actual, expected = ran.framework.leaves(ran.result), ran.framework.leaves(expected)
        if len(actual) != len(expected) or not actual:
            raise ValueError(f"the kernel has {len(actual)} results, the reference {len(expected)}")
        for number, (result, right) in enumerate(zip(actual, expected, strict=True)):
            tolerance = self.tolerance
            if tolerance is None:
                tolerance = _usual_tolerance(run, ran.framework.leaves(ran.inputs), result)
            if wrong := _differs(number, result, right, tolerance):
                return wrong
        return None


class _BadBuild(TypeError):
    pass


def _takes_config(reference: Callable[..., Any]) -> bool:
    try:
        return "config" in inspect.signature(reference).parameters
    except ValueError:  # A ufunc has no signature.
        return False


def _usual_tolerance(run: Run, inputs: Sequence[Any], result: Any) -> float:
    """Two last places of the coarsest float. A matrix unit may round float32 to bfloat16."""
    # Narrower inputs are exact in the reference too, so only a result of such a type counts.
    steps = [epsilon(result), *(min(epsilon(array), _BFLOAT16_EPSILON) for array in inputs)]
    has_matmul = any(_MATMUL.search(launch.module) for launch in run.launches)
    if has_matmul and max(steps) < _FLOAT32_TOLERANCE:
        steps.append(_BFLOAT16_EPSILON)
    return min(max(_FLOAT32_TOLERANCE, 2 * max(steps)), _MAX_TOLERANCE)


def _differs(number: int, actual: Any, expected: Any, tolerance: float) -> End | None:
    actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.shape != expected.shape:
        detail = f"its shape is {actual.shape}, and the reference's {expected.shape}"
        return End("wrong", f"result {number} has another shape", detail)
    bound = 0.0
    if epsilon(actual):
        wide = np.complex128 if actual.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        bound = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        is_wrong = ~np.isclose(actual, expected, rtol=0, atol=bound, equal_nan=True)
    else:
        is_wrong = actual != expected
    if not is_wrong.any():
        return None
    index = tuple(np.argwhere(is_wrong)[0].tolist())
    detail = (
        f"{is_wrong.sum()} of {actual.size} elements are off by more than {bound:.3g}; "
        f"the first is {list(index)}: {actual[index]:.7g}, not {expected[index]:.7g}"
    )
    return End("wrong", f"result {number} differs from the reference", detail)


def _end_of(error: Exception, *, has_launched: bool) -> End:
    if isinstance(error, _BadBuild):
        return End(BROKEN, str(error))
    if isinstance(error, KernelError):
        outcome = "refused" if _is_a(error, "tilesim._jax.refusals", "MosaicError") else "finding"
        return End(outcome, _cause_of(error.finding), str(error))
    is_of_triton, root = _is_a(error, "triton.errors", "TritonError"), error
    # Triton wraps the error of a function in one for each call that leads there.
    while is_of_triton and isinstance(root.__cause__, Exception):
        root = root.__cause__
    text = getattr(root, "error_message", None) or str(root)
    cause = re.sub(r"(?<![\w.])\d+", "#", text.strip().partition("\n")[0])[:_MAX_CAUSE]
    if isinstance(error, Unsupported):
        return End("unsupported", cause, str(error))
    is_of_pallas = type(error).__module__.startswith("jax._src.pallas")
    is_check = (isinstance(error, _CHECKS) or is_of_pallas) and not has_launched
    is_check |= is_of_triton and not re.search("NameError|AttributeError", f"{root!r} {text}")
    detail = "".join(traceback.format_exception(error, chain=is_of_triton))
    return End("refused" if is_check else "crashed", f"{type(error).__name__}: {cause}", detail)


def _is_a(error: Exception, module: str, kind: str) -> bool:
    return isinstance(error, getattr(sys.modules.get(module), kind, ()))


def _cause_of(finding: Finding) -> str:
    sides = {(it.file, it.line) for it in (finding, finding.other) if it is not None}
    places = (f"{os.path.basename(file)}:{line}" for file, line in sorted(sides))
    return f"{finding.kind} at {' and '.join(places)}"
