"""`torch.compile` and Helion. Each module is patched when the program imports it, and no sooner."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilesim._device import Device
from tilesim._imports import when_imported
from tilesim._torch.compile import caches, dynamo, helion, inductor, tuning
from tilesim._torch.placement import Patch

type Patcher = Callable[[Any, Device], Iterator[Patch]]

_PATCHERS: list[tuple[str, Patcher]] = [
    ("torch.fx.experimental.proxy_tensor", dynamo.constants),
    ("torch._dynamo", caches.of_dynamo),
    ("torch._dynamo", dynamo.patches),
    ("torch._inductor.config", inductor.settings),
    ("torch._inductor.compile_fx", inductor.compiler),
    ("torch._inductor.codecache", caches.of_timings),
    ("torch._inductor.codegen.cpp_wrapper_gpu", inductor.cpp_wrapper),
    ("torch._inductor.cudagraph_trees", inductor.cuda_graphs),
    ("torch._inductor.runtime.benchmarking", tuning.benchmarks),
    ("torch._inductor.runtime.triton_helpers", inductor.driver),
    ("torch._inductor.runtime.triton_heuristics", tuning.kernels),
    ("torch._inductor.select_algorithm", tuning.templates),
    ("helion", helion.patches),
]


def patches(device: Device) -> Iterator[Patch]:
    yield caches.apart()
    yield inductor.allocator()
    yield (stack := contextlib.ExitStack())
    for name, patcher in _PATCHERS:
        when_imported(name, functools.partial(_install, name, patcher, device, stack), stack)


def _install(name: str, patcher: Patcher, device: Device, stack: contextlib.ExitStack) -> None:
    try:
        for patch in patcher(sys.modules[name], device):
            stack.enter_context(patch)
    except AttributeError as error:
        versions = f"with PyTorch {torch.__version__}"
        raise ImportError(f"tilesim cannot hook into {name} {versions}: {error}") from error
