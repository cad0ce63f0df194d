"""`torch.cuda.memory`: the statistics of each GPU's ledger, and an allocator with no cache."""

import itertools
from typing import Any
from unittest import mock

import torch

from tilesim._gpus import Gpus
from tilesim._torch.cuda.answers import Patches, always, answering, nothing, standing_for
from tilesim._torch.cuda.refusals import refuse, refusing
from tilesim._torch.ledger import Ledger, ledger_of
from tilesim._torch.placement import block

_pools = itertools.count(1)


def _ledger(index: int) -> Ledger:
    return ledger_of(block(), index)


def new_pool() -> tuple[int, int]:
    """Memory is never reused here, so a pool is only a name."""
    return 0, next(_pools)


class _MemPool:
    allocator_device = None

    def __init__(self, allocator: object = None, *_: object, **__: object) -> None:
        if allocator is not None:
            refuse("other allocators", "torch.cuda.MemPool")
        self.id = new_pool()


class _Runtime:
    """What `torch.cuda.cudart()` gives. `mem_get_info` and `torch.cuda.profiler` go through it."""

    class cudaError:
        success = 0
        __init__ = nothing

    cudaProfilerStart = cudaProfilerStop = staticmethod(always(cudaError.success))

    def cudaMemGetInfo(self, index: int) -> tuple[int, int]:
        return _ledger(index).free_and_total()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return refusing("this part of the CUDA runtime", f"torch.cuda.cudart().{name}")


def patches(gpus: Gpus) -> Patches:
    raw: dict[int, Any] = {}

    def allocate(size: int, _: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device="cuda")
        raw[memory.data_ptr()] = memory
        return int(memory.data_ptr())

    def free(address: int) -> None:
        if raw.pop(address, None) is None:
            raise RuntimeError(f"invalid device pointer: {address:#x}")

    def empty_cache() -> None:
        for index in range(gpus.count):
            _ledger(index).release()

    pools = ("beginAllocateToPool", "beginAllocateCurrentThreadToPool", "endAllocateToPool")
    in_pools = {f"_cuda_{name}": nothing for name in (*pools, "releasePool")}
    yield answering(torch.cuda.memory, **in_pools)
    yield standing_for(_MemPool, torch.cuda.MemPool)
    yield mock.patch.object(torch.cuda, "_cudart", _Runtime())
    yield answering(
        torch._C,
        **in_pools,
        _cuda_memoryStats=lambda index: _ledger(index).statistics(),
        _cuda_resetPeakMemoryStats=lambda index: _ledger(index).reset_peaks(),
        _cuda_resetAccumulatedMemoryStats=lambda index: _ledger(index).reset_totals(),
        _cuda_emptyCache=empty_cache,
        _cuda_getMemoryFraction=lambda index: _ledger(index).fraction,
        _cuda_setMemoryFraction=lambda fraction, index: setattr(
            _ledger(index), "fraction", fraction
        ),
        _cuda_getAllocatorBackend=always("native"),
        _cuda_cudaCachingAllocator_raw_alloc=allocate,
        _cuda_cudaCachingAllocator_raw_delete=free,
        _cuda_cudaCachingAllocator_enable=nothing,
        _cuda_cudaCachingAllocator_is_enabled=always(True),
        _cuda_isHistoryEnabled=always(False),
        _cuda_clearCublasWorkspaces=nothing,
        _cuda_ipc_collect=nothing,
        _host_emptyCache=nothing,
        _accelerator_isAllocatorInitialized=always(True),
        _accelerator_getDeviceStats=lambda index: _ledger(index).statistics(),
        _accelerator_getMemoryInfo=lambda index: _ledger(index).free_and_total(),
        _accelerator_resetPeakStats=lambda index: _ledger(index).reset_peaks(),
        _accelerator_resetAccumulatedStats=lambda index: _ledger(index).reset_totals(),
        _accelerator_emptyCache=empty_cache,
        _accelerator_emptyHostCache=nothing,
    )
