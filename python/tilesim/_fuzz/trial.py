"""Runs one config, and says how it ended."""

import dataclasses
import inspect
import os
import re
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilesim._findings import Finding, KernelError, KernelWarning, Unsupported
from tilesim._fuzz.sameness import Read
from tilesim._fuzz.space import Config
from tilesim._run import Run, emulate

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
    """All that its process had read by then. Empty if the process did not live to tell."""


BROKEN = "broken"
"""The run cannot go on, since it is not the kernel that fails."""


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
            inputs, actual = self.run_kernel(run, config)
        except Exception as error:
            return _end_of(error, has_launched=bool(run.launches))
        return self.judge(run, config, inputs, actual)

    def run_kernel(self, run: Run, config: Config) -> tuple[Sequence[Any], Any]:
        import jax
        import numpy as np

        with warnings.catch_warnings(action="ignore", category=KernelWarning), run:
            built: Any = self.build(dict(config))
            match built:
                case (kernel, [*inputs]) if callable(kernel):
                    return inputs, jax.tree.map(np.asarray, jax.jit(kernel)(*inputs))
        raise _BadBuild(
            f"`build` must return a kernel and a tuple of its inputs, not {built!r:.200}"
        )

    def judge(self, run: Run, config: Config, inputs: Sequence[Any], actual: Any) -> End:
        if not run.launches:
            return End(BROKEN, "no kernel ran: is it called with `interpret=`?")
        if errors := [finding for finding in run.findings if finding.severity == "error"]:
            return End("finding", _cause_of(errors[0]), str(errors[0]))
        try:
            extra = {"config": dict(config)} if _takes_config(self.reference) else {}
            expected = self.reference(*inputs, **extra)
        except Exception as error:
            return End(BROKEN, f"the reference raised {error!r}", traceback.format_exc())
        try:
            wrong = self._difference(run, inputs, actual, expected)
        except Exception as error:
            return End(BROKEN, f"the comparison raised {error!r}", traceback.format_exc())
        return wrong or End("passed", _cause_of(run.findings[0]) if run.findings else "")

    def _difference(self, run: Run, inputs: Any, actual: Any, expected: Any) -> End | None:
        import jax

        if self.compare is not None:
            try:
                verdict = self.compare(actual, expected)
            except AssertionError as error:
                return End("wrong", "`compare` fails", str(error).strip())
            holds = verdict is None or verdict
            return None if holds else End("wrong", "`compare` fails", f"it returned {verdict}")
        actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
        if len(actual) != len(expected) or not actual:
            raise ValueError(f"the kernel has {len(actual)} results, the reference {len(expected)}")
        for number, (result, right) in enumerate(zip(actual, expected, strict=True)):
            tolerance = self.tolerance
            if tolerance is None:
                tolerance = _usual_tolerance(run, jax.tree.leaves(inputs), result)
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
    import jax.numpy as jnp

    def step(array: Any) -> float:
        dtype = jnp.result_type(array)
        finfo: Any = jnp.finfo
        return float(finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0

    # Narrower inputs are exact in the reference too, so only a result of such a type counts.
    steps = [step(result), *(min(step(array), _BFLOAT16_EPSILON) for array in inputs)]
    has_matmul = any(_MATMUL.search(launch.module) for launch in run.launches)
    if has_matmul and max(steps) < _FLOAT32_TOLERANCE:
        steps.append(_BFLOAT16_EPSILON)
    return min(max(_FLOAT32_TOLERANCE, 2 * max(steps)), _MAX_TOLERANCE)


def _differs(number: int, actual: Any, expected: Any, tolerance: float) -> End | None:
    import jax.numpy as jnp
    import numpy as np

    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        detail = f"its shape is {actual.shape}, and the reference's {expected.shape}"
        return End("wrong", f"result {number} has another shape", detail)
    bound = 0.0
    if jnp.issubdtype(actual.dtype, jnp.floating):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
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
    from tilesim._jax.refusals import MosaicError

    if isinstance(error, _BadBuild):
        return End(BROKEN, str(error))
    if isinstance(error, KernelError):
        outcome = "refused" if isinstance(error, MosaicError) else "finding"
        return End(outcome, _cause_of(error.finding), str(error))
    cause = re.sub(r"(?<![\w.])\d+", "#", str(error).strip().partition("\n")[0])[:_MAX_CAUSE]
    if isinstance(error, Unsupported):
        return End("unsupported", cause, str(error))
    is_of_pallas = type(error).__module__.startswith("jax._src.pallas")
    is_check = (isinstance(error, _CHECKS) or is_of_pallas) and not has_launched
    detail = "".join(traceback.format_exception(error, chain=False))
    return End("refused" if is_check else "crashed", f"{type(error).__name__}: {cause}", detail)


def _cause_of(finding: Finding) -> str:
    sides = {(it.file, it.line) for it in (finding, finding.other) if it is not None}
    places = (f"{os.path.basename(file)}:{line}" for file, line in sorted(sides))
    return f"{finding.kind} at {' and '.join(places)}"
