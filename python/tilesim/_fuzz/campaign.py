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
from collections.abc import Callable, Generator, Iterable
from typing import Any, cast

from tilesim._fuzz import sandbox
from tilesim._fuzz.pickling import pack
from tilesim._fuzz.report import FAILING, FuzzCase, FuzzError, FuzzFailure, FuzzReport, Outcome
from tilesim._fuzz.space import Config, Space
from tilesim._fuzz.store import Store, read_case
from tilesim._fuzz.trial import BROKEN, End, Job
from tilesim._native import show_status
from tilesim._run import emulate

_COSTLY_SHRINKS = 3
"""Shrinking gives up after this many cases that ran into the time limit."""


def replay(job: Job, space: Space, path: str | os.PathLike[str], name: str | None) -> FuzzReport:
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


class Campaign:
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
