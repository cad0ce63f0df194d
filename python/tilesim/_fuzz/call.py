"""`tilesim.fuzz`: checks its arguments, and starts a campaign or a replay."""

import concurrent.futures
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilesim._arguments import whole_number
from tilesim._fuzz.report import FuzzError, FuzzReport
from tilesim._fuzz.space import Product, Space, label
from tilesim._fuzz.trial import Job
from tilesim._native import show_status
from tilesim._run import emulate

_USUAL_CASES = 100
_TIMED_STRATEGY_CASES = 2000


def fuzz(
    build: Callable[[Any], tuple[Callable[..., Any], Sequence[Any]]],
    space: Any,
    reference: Callable[..., Any],
    target: str,
    *,
    cases: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    compare: Callable[[Any, Any], object] | None = None,
    executor: concurrent.futures.Executor | None = None,
    workers: int | None = None,
    timeout: float = 120,
    check: bool = True,
    directory: str | os.PathLike[str] = "tilesim-fuzz",
    name: str | None = None,
    replay: str | os.PathLike[str] | None = None,
    **options: Any,
) -> FuzzReport:
    """Runs a kernel under many configs, compares it with a reference, and minimizes failures.

    Args:
      build: Takes a config, which is a dict, and returns a kernel and a tuple of its inputs.
      space: A list of values or a Hypothesis strategy for each field, or one strategy of dicts.
      reference: Computes the expected result from the inputs, and from `config` if it has such a
        parameter. Any kernels that it launches are not checked.
      target: A chip, as for `emulate`.
      cases: How many configs to try. By default 100, or all of a smaller space.
      seconds: Starts no new case after this long. By default there is no limit.
      seed: The random seed for the configs and their schedules.
      tolerance: The error that a float result may have, as a share of its reference's largest
        magnitude. By default each result's follows from its own type and those of the inputs.
      compare: Replaces that rule. It gets the result and the reference's, and fails by returning
        `False` or raising `AssertionError`.
      executor: Where the cases run; by default, in local processes.
      workers: How many run at once; by default, one for each local core.
      timeout: The seconds after which a case counts as crashed.
      check: Whether failures raise `FuzzError`. A run that tests nothing raises it anyway.
      directory: The folder for failing cases, and for the state that resumes an interrupted run.
      name: Keeps this run's files apart from those of another with the same `build` and `target`.
      replay: A saved case to run alone, in this process. Its error is raised as it is.
      **options: `strict`, `ignore`, `resident_clusters` and `checks`, as for `emulate`.
    """
    __tracebackhide__ = True
    # Only now, so that the package's names can be listed without an extra.
    if importlib.util.find_spec("cloudpickle") is None:
        raise ImportError("tilesim.fuzz needs cloudpickle: `pip install cloudpickle`")
    from tilesim._fuzz import campaign, sandbox
    from tilesim._fuzz.store import REPLAY_VARIABLE, Store, current_test

    target = emulate(target, seed=seed, **options).target
    if not (callable(build) and callable(reference)):
        raise TypeError(
            "expected two functions; the order is fuzz(build, space, reference, target)"
        )
    for key, value in {"cases": cases, "workers": workers}.items():
        whole_number(key, 1 if value is None else value, range(1, 2**32))
    for key, amount in {"seconds": seconds, "timeout": timeout}.items():
        if amount is not None and not 0 < amount < 2**31:
            raise ValueError(f"{key} must be a positive number, not {amount!r}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance!r}")
    configs = _space(space, seed, cases or (_TIMED_STRATEGY_CASES if seconds else _USUAL_CASES))
    job = Job(build, reference, target, tolerance, compare, options)
    own_name = name or getattr(build, "__qualname__", None) or label(build)
    name = " ".join(filter(None, [current_test(), own_name, "on", target]))
    if path := replay or os.environ.get(REPLAY_VARIABLE):
        return campaign.replay(job, configs, path, name if replay is None else None)

    count = cases or min(configs.size, sys.maxsize if seconds else _USUAL_CASES)
    call = label((reference, compare, space, seed, tolerance, timeout, options))
    parcel = sandbox.Parcel.of(job, timeout)
    store = Store(directory, name, call, parcel.fingerprint)
    workers = workers or os.cpu_count() or 1
    with contextlib.ExitStack() as stack:
        executor = executor or stack.enter_context(concurrent.futures.ThreadPoolExecutor(workers))
        stack.callback(sandbox.release, parcel)
        stack.callback(show_status, lambda: "")
        start = lambda config, seed: executor.submit(sandbox.run_case, parcel, config, seed)
        report = campaign.Campaign(configs, store, start, workers, seed).run(int(count), seconds)
    if report.failures and check:
        raise FuzzError(f"{own_name} fails on {target}", report)
    if not report.failures and not report.counts["passed"]:
        raise FuzzError("every config was refused or unsupported, so nothing was tested", report)
    return report


def _space(space: Any, seed: int, count: int) -> Space:
    hypothesis = sys.modules.get("hypothesis.strategies")
    parts = space.values() if isinstance(space, Mapping) else [space]
    if hypothesis and any(isinstance(part, hypothesis.SearchStrategy) for part in parts):
        from tilesim._fuzz.strategies import Strategies

        return Strategies(space, seed, count)
    if not isinstance(space, Mapping):
        raise TypeError(f"space must map each field to its values, not be a {type(space).__name__}")
    if not space:
        raise ValueError("the space is empty: it has no fields")
    return Product(space, seed)
