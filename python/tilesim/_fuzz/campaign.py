"""Draws cases, has them run, and shrinks those that fail.

Results are taken in the order of their cases, so the executor and its size change nothing.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, cast

from tilesim._arguments import whole_number
from tilesim._fuzz import sandbox
from tilesim._fuzz.pickling import pack
from tilesim._fuzz.report import FAILING, FuzzCase, FuzzError, FuzzFailure, FuzzReport, Outcome
from tilesim._fuzz.space import Config, Product, Space, label
from tilesim._fuzz.store import REPLAY_VARIABLE, Store, current_test, read_case
from tilesim._fuzz.trial import BROKEN, End, Job
from tilesim._native import show_status
from tilesim._run import emulate

_USUAL_CASES = 100
_TIMED_STRATEGY_CASES = 2000
_COSTLY_SHRINKS = 3
"""Shrinking gives up after this many cases that ran into the time limit."""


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
        return _replay(job, configs, path, name if replay is None else None)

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
        report = _Campaign(configs, store, start, workers, seed).run(int(count), seconds)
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


def _replay(job: Job, space: Space, path: str | os.PathLike[str], name: str | None) -> FuzzReport:
    owner, labels, seed = read_case(path)
    if name not in (None, owner):
        print(f"tilesim: skipping {name}, since {path} is a case of {owner!r}", file=sys.stderr)
        return FuzzReport(seed, (), ())
    config, run = space.restore(labels), emulate(job.target, seed=seed, **job.options)
    end = job.judge(run, config, job.run_kernel(run, config))
    if end.outcome == BROKEN:
        raise FuzzError(f"{end.cause}\n{end.detail}".rstrip(), FuzzReport(seed, (), ()))
    case = FuzzCase(config, seed, cast(Outcome, end.outcome), end.cause, end.detail)
    if case.outcome != "passed":
        raise FuzzError(end.cause, FuzzReport(seed, (case,), (FuzzFailure(case, 1, None),)))
    return FuzzReport(seed, (case,), ())


class _Campaign:
    def __init__(
        self,
        space: Space,
        store: Store,
        start: Callable[[bytes, int], concurrent.futures.Future[End]],
        workers: int,
        seed: int,
    ) -> None:
        self._space, self._store, self._start = space, store, start
        self._workers, self._seed = workers, seed
        self._cases: list[FuzzCase] = []
        self._smallest: dict[str, FuzzCase] = {}

    def run(self, count: int, seconds: float | None) -> FuzzReport:
        if known := len(self._store.known):
            print(f"tilesim: resuming after {known} cases", file=sys.stderr)
        try:
            self._draw(count, seconds)
            for case in list(self._smallest.values()):
                show_status(functools.partial("shrinking {}".format, case.cause))
                self._shrink(case)
        except KeyboardInterrupt:
            show_status(lambda: "")
            print(
                f"{self._report()}\ninterrupted: make the same call again to resume",
                file=sys.stderr,
            )
            raise
        except FuzzError:
            self._store.finish()
            raise
        report = self._report()
        self._store.finish()
        return report

    def _draw(self, count: int, seconds: float | None) -> None:
        rng, begun = random.Random(f"schedules {self._seed}"), time.monotonic()
        drawn = ((config, rng.randrange(1, 2**16)) for config in self._space.draw())
        # A slow case holds the later ones back only once the workers have got this far ahead.
        with contextlib.closing(
            self._each(itertools.islice(drawn, count), 4 * self._workers)
        ) as cases:
            for case in cases:
                self._cases.append(case)
                if case.outcome in FAILING:
                    self._smallest.setdefault(case.cause, case)
                elapsed = time.monotonic() - begun
                show_status(lambda: FuzzReport(self._seed, tuple(self._cases), ())._headline())
                if seconds is not None and elapsed >= seconds:
                    return

    def _shrink(self, failure: FuzzCase) -> None:
        timeouts = 0

        def first_failing(configs: Iterable[Config], seed: int = failure.seed) -> Config | None:
            nonlocal timeouts
            pairs = ((config, seed) for config in configs if timeouts < _COSTLY_SHRINKS)
            with contextlib.closing(self._each(pairs, self._workers)) as cases:
                for case in cases:
                    if timeouts >= _COSTLY_SHRINKS:
                        break
                    timeouts += case.cause.startswith(sandbox.ENDLESS)
                    if (case.outcome, case.cause) == (failure.outcome, failure.cause):
                        self._smallest[case.cause] = case
                        return case.config
            return None

        smallest = self._space.shrink(failure.config, first_failing)
        first_failing([smallest])
        first_failing([smallest], seed=0)

    def _each(
        self, pairs: Iterable[tuple[Config, int]], ahead: int
    ) -> Generator[FuzzCase, None, None]:
        def begin(config: Config, seed: int) -> tuple[Config, int, str, Any]:
            key = Store.key(config, seed)
            is_known = key in self._store.known
            return config, seed, key, None if is_known else self._start(pack(config), seed)

        waiting = itertools.starmap(begin, pairs)
        running = collections.deque(itertools.islice(waiting, ahead))
        try:
            while running:
                config, seed, key, future = running.popleft()
                end = self._store.known[key] if future is None else future.result()
                if end.outcome == BROKEN:
                    message = f"{end.cause}, for the config {dict(config)}\n{end.detail}"
                    raise FuzzError(message.rstrip(), self._report())
                if future is not None:
                    self._store.note(key, end)
                yield FuzzCase(config, seed, cast(Outcome, end.outcome), end.cause, end.detail)
                running.extend(itertools.islice(waiting, 1))
        finally:
            for *_, future in running:
                if future is not None:
                    future.cancel()

    def _report(self) -> FuzzReport:
        counts = collections.Counter(it.cause for it in self._cases if it.outcome in FAILING)

        def failure(case: FuzzCase) -> FuzzFailure:
            replay = self._store.save(self._space.labels(case.config), case.seed, case.cause)
            return FuzzFailure(case, counts[case.cause], replay)

        failures = tuple(map(failure, self._smallest.values()))
        return FuzzReport(self._seed, tuple(self._cases), failures)
