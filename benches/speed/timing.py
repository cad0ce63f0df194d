"""Clocks for the measurements. Each measurement expects a fresh process, and gives seconds."""

import resource
import sys
import time
from collections.abc import Callable

ROUNDS = 3
_SECONDS_PER_ROUND = 0.3


def once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best(call: Callable[[], object]) -> float:
    times = [once(call), once(call)]
    total = times[1]
    while total < _SECONDS_PER_ROUND:
        times.append(once(call))
        total += times[-1]
    return min(times)


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)
