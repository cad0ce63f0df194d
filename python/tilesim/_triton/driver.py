"""What Triton takes for a CUDA driver. Its own compiler, `ptxas` included, runs as ever."""

import contextlib
import functools
import hashlib
import math
import os
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, CompiledKernel

from tilesim._call import Call
from tilesim._launch import Launch, Share, Target
from tilesim._triton.arguments import flatten

KNOWN_VERSIONS = ("3.6", "3.9")
_FIRST_DEVICE = 1000
"""Triton keeps compiled kernels by device number, so each target has one that no GPU has."""
_HOOK_ARGUMENTS = 6
"""What comes between a launch's grid and its kernel's arguments."""

_hash_source = ASTSource.hash


class _Driver:
    def __init__(self, target: Target) -> None:
        self._capability = tuple(map(int, target.device["compute_capability"].split(".")))
        self._architecture = 10 * self._capability[0] + self._capability[1]
        properties = {
            "max_shared_mem": target.device["shared_memory_per_block_optin"],
            "multiprocessor_count": target.device["core_count"],
            "max_num_regs": 1 << 16,
            "warpSize": 32,
        }
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda _: dict(properties),
            # A module, a function, registers, spills and the most threads. Only a chip knows more.
            load_binary=lambda *_: (None, None, 1, 0, 1024),
        )

    def launcher_cls(self, *_: object) -> None:
        return None

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self) -> int:
        return _FIRST_DEVICE + self._architecture

    def get_device_capability(self, _: object = None) -> tuple[int, ...]:
        return self._capability

    def get_current_stream(self, _: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Sequence[float]]:
        return _run_once


def _run_once(launch: Callable[[], object], quantiles: Sequence[float], **_: object) -> list[float]:
    """An autotuner gets to check every config, and finds them all equally fast."""
    launch()
    return [1.0] * len(quantiles)


@contextlib.contextmanager
def active(target: Target, launch_now: Callable[[Launch, Share], None]) -> Iterator[None]:
    if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        known = " and ".join(KNOWN_VERSIONS)
        warnings.warn(
            f"tilesim is tested with Triton {known}, not {triton.__version__}", stacklevel=2
        )

    def launcher(kernel: Any) -> Callable[..., None]:
        kernel._init_handles()
        return functools.partial(_launch, kernel, target, launch_now)

    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(target)),
        mock.patch.object(CompiledKernel, "run", property(launcher)),
        mock.patch.object(ASTSource, "hash", _hash_with_file),
    ):
        yield


def _hash_with_file(source: Any) -> str:
    """Triton's cache would hand a copied kernel the PTX, and so the lines, of its original."""
    key = _hash_source(source) + source.fn.fn.__code__.co_filename
    return hashlib.sha256(os.fsencode(key)).hexdigest()


def _launch(
    kernel: Any, target: Target, launch_now: Callable[[Launch, Share], None], *given: Any
) -> None:
    metadata, call = kernel.metadata, Call()
    grid = [int(given[0]) * metadata.num_ctas, int(given[1]), int(given[2])]
    if 0 in grid:
        return
    params = flatten(call, kernel, given[3 + _HOOK_ARGUMENTS :])
    for size in (metadata.global_scratch_size, metadata.profile_scratch_size):
        params.append({"scratch_bytes": size * math.prod(grid)})
    record = {
        "entry": metadata.name,
        "grid": grid,
        "block": [32 * metadata.num_warps],
        "cluster": [metadata.num_ctas],
        "shared_bytes": metadata.shared,
        "params": params,
    }
    call.run(target.name, kernel.asm["ptx"], record, launch_now)
