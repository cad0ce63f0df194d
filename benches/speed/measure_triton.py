"""The measurements of Triton's kernels."""

import time
import warnings
from typing import Any

import torch
from timing import ROUNDS, best, once, peak_bytes
from triton_cases import CASES, Case

import tilesim

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.manual_seed(0)


def _check(case: Case) -> None:
    torch.testing.assert_close(case.operands[-1], case.reference(), rtol=1e-3, atol=1e-2)


def _emulated(target: str, case: Case, checks: Any = "raise") -> float:
    with tilesim.emulate(target, checks=checks):
        seconds = best(case.launch)
    _check(case)
    return seconds


def beside_yardstick(name: str) -> tuple[float, float, float]:
    """A workload with checks, without them, and its reference. They take turns, against noise."""
    target, build = CASES[name]
    case = build(1)
    rounds = [
        (_emulated(target, case), _emulated(target, case, "off"), best(case.reference))
        for _ in range(ROUNDS)
    ]
    checked, unchecked, plain = map(min, zip(*rounds, strict=True))
    return checked, unchecked, plain


def interpreted(name: str) -> float:
    """In a process that was started with `TRITON_INTERPRET=1`."""
    case = CASES[name][1](1)
    seconds = best(case.launch)
    _check(case)
    return seconds


def grown(name: str) -> tuple[float, float, int, int]:
    """As `measure.grown`. Memory is how far the peak grows once the kernel has been compiled."""
    target, build = CASES[name]
    small, large = build(1), build(10)
    with tilesim.emulate(target):
        once(small.launch)
        before = peak_bytes()
        once(large.launch)
        memory = peak_bytes() - before
        seconds = best(large.launch)
        ratio = seconds / best(small.launch) / 10
    return seconds, ratio, memory, sum(one.nbytes for one in large.operands)


def serial_share(name: str) -> float:
    """The caller's share of the large case's CPU time. It sleeps while the others work."""
    target, build = CASES[name]
    case = build(10)
    with tilesim.emulate(target):
        case.launch()
        own, of_all = time.thread_time(), time.process_time()
        case.launch()
        return (time.thread_time() - own) / (time.process_time() - of_all)
