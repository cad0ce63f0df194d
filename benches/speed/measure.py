"""The measurements of JAX's kernels."""

import contextlib
import functools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from cases import GROWN, WORKLOADS
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from timing import ROUNDS, best, once, peak_bytes

import tilesim
from tilesim import _native
from tilesim._jax.kernels import Kernels

warnings.simplefilter("ignore", tilesim.KernelWarning)


def _once(call: Callable[[], object]) -> float:
    return once(lambda: jax.block_until_ready(call()))


def _best(call: Callable[[], object]) -> float:
    return best(lambda: jax.block_until_ready(call()))


def _load(name: str) -> tuple[Any, tuple[np.ndarray, ...], list[jax.Array]]:
    workload = WORKLOADS[name]
    jax.config.update("jax_num_cpu_devices", workload.num_devices)
    inputs = workload.inputs()
    return workload, inputs, [jax.device_put(array) for array in inputs]


def beside_yardstick(name: str) -> tuple[float, float, float]:
    """A workload with checks, without them, and its reference. They take turns, against noise."""
    workload, inputs, arrays = _load(name)
    expected = workload.reference(*inputs)

    @jax.jit
    def reference(*arrays: jax.Array) -> Any:
        # The references branch on their integer arguments.
        pairs = zip(inputs, arrays, strict=True)
        return workload.reference(*(x if x.dtype == np.int32 else array for x, array in pairs))

    def emulated(checks: Any) -> float:
        with tilesim.emulate(workload.target, checks=checks):
            call = functools.partial(jax.jit(workload.fn), *arrays)
            if not (error := workload.error(call(), expected)) <= workload.tolerance:
                raise AssertionError(f"{name} is wrong: its error is {error:.1e}")
            return _best(call)

    rounds = [
        (emulated("raise"), emulated("off"), _best(lambda: reference(*arrays)))
        for _ in range(ROUNDS)
    ]
    checked, unchecked, plain = map(min, zip(*rounds, strict=True))
    return checked, unchecked, plain


def interpreted(name: str) -> float | None:
    """One compiled call in JAX's race-checking interpreter, or None if that goes wrong."""
    workload, inputs, arrays = _load(name)
    expected = workload.reference(*inputs)
    logging.disable()
    mode: contextlib.AbstractContextManager[Any]
    if workload.target.startswith("tpu"):
        mode = pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
    else:
        params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
        mode = plgpu.force_gpu_interpret_mode(params)
    # `emulate` only answers the kernels' questions about the device here.
    with (
        contextlib.suppress(Exception),
        contextlib.redirect_stdout(None),
        tilesim.emulate(workload.target) as run,
        mode,
    ):
        compiled = jax.jit(workload.fn).lower(*arrays).compile()
        start = time.perf_counter()
        out = jax.block_until_ready(compiled(*arrays))
        seconds = time.perf_counter() - start
        if not run.launches and workload.error(out, expected) <= workload.tolerance:
            return seconds
    return None


def grown(name: str) -> tuple[float, float, int, int]:
    """The large case's time, its cost per unit over the small one's, its memory, and its operands'.

    Memory is how far the peak grows after JAX has run the program with a kernel that does nothing.
    """
    case = GROWN[name]
    small, large = (
        functools.partial(jax.jit(case.kernel), *case.inputs(shapes))
        for shapes in (case.small, case.large)
    )
    with (
        mock.patch.object(Kernels, "prepare", return_value=lambda *_: None),
        tilesim.emulate(case.target),
    ):
        operands = sum(array.nbytes for array in (*large.args, large()))
    jax_alone = peak_bytes()
    with tilesim.emulate(case.target):
        _once(large)
        memory = peak_bytes() - jax_alone
        seconds = _best(large)
        return seconds, seconds / _best(small) / case.work, memory, operands


def lowering(name: str) -> tuple[int, float]:
    """The lines of a workload's module, and the time from their text to a program."""
    workload, _, arrays = _load(name)
    with tilesim.emulate(workload.target) as run:
        jax.jit(workload.fn)(*arrays)
    launch = run.launches[0]
    return launch.module.count("\n"), _best(functools.partial(_native.Kernel, launch.to_json()))
