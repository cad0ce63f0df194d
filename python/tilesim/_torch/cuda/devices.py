"""How many GPUs there are, which is current, and what they are like."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._gpus import Gpus
from tilesim._launch import Target
from tilesim._torch.cuda.answers import Patches, always, answering, nothing, own

_CUDA_VERSION = "12.8"
"""What a CPU build claims, unless only a later release knows the architecture."""
_LATER_CUDA_VERSIONS = {"103": "12.9"}


@dataclasses.dataclass(frozen=True, repr=False)
class Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_block: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    gcnArchName: str
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    regs_per_multiprocessor: int = 1 << 16
    shared_memory_per_block: int = 48 << 10
    warp_size: int = 32

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB, "
            f"multi_processor_count={self.multi_processor_count}, uuid={self.uuid}, "
            f"pci_bus_id={self.pci_bus_id}, pci_device_id=0, pci_domain_id=0, "
            f"L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def _properties(target: Target, index: int) -> Properties:
    row = target.device
    major, minor = map(int, row["compute_capability"].split("."))
    return Properties(
        name=row["device_kind"],
        major=major,
        minor=minor,
        total_memory=row["memory_bytes"],
        multi_processor_count=row["core_count"],
        max_threads_per_block=row["max_threads_per_block"],
        max_threads_per_multi_processor=row["max_threads_per_multiprocessor"],
        shared_memory_per_block_optin=row["shared_memory_per_block_optin"],
        shared_memory_per_multiprocessor=row["shared_memory_per_multiprocessor"],
        L2_cache_size=row["l2_bytes"],
        clock_rate=row["clock_khz"],
        memory_clock_rate=row["memory_clock_khz"],
        memory_bus_width=row["memory_bus_bits"],
        gcnArchName=row["device_kind"],
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"tilesim.{target.name}.{index}"),
        pci_bus_id=index,
    )


@contextlib.contextmanager
def _forgetting() -> Iterator[None]:
    """PyTorch remembers these answers."""

    def forget() -> None:
        for function in (torch.get_device_module, torch.accelerator.get_device_capability):
            getattr(function, "cache_clear", nothing)()

    forget()
    try:
        yield
    finally:
        forget()


def patches(target: Target, gpus: Gpus) -> Patches:
    def exchange(index: int) -> int:
        """A negative index changes nothing."""
        if index < 0:
            return -1
        previous, gpus.current = gpus.current, gpus.checked(index)
        return previous

    def select(index: int) -> None:
        exchange(index)

    def get_device_properties(device: Any = None) -> Any:
        """Naming a GPU may add it, which PyTorch's own check of the count would forestall."""
        index = torch.cuda._get_device_index(device, optional=True)
        try:
            gpus.checked(index)
        except (RuntimeError, ValueError):
            raise AssertionError("Invalid device id") from None
        return own(torch.cuda, "get_device_properties")(index)

    architecture = target.device["compute_capability"].replace(".", "")
    cuda_version = torch.version.cuda or _LATER_CUDA_VERSIONS.get(architecture, _CUDA_VERSION)
    major, minor = map(int, cuda_version.split(".")[:2])
    types = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    yield _forgetting()
    yield mock.patch.object(torch.version, "cuda", cuda_version)
    yield mock.patch.object(torch._C, "_has_cuda", True)
    yield mock.patch.multiple(torch.cuda, _initialized=True, _cached_device_count=None)
    yield answering(
        torch.cuda,
        device_count=lambda: gpus.count,
        get_device_properties=get_device_properties,
        _get_device_properties=lambda index: _properties(target, index),
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
        _is_in_bad_fork=always(False),
    )
    yield answering(
        torch._C,
        _cuda_init=nothing,
        _cuda_getDeviceCount=lambda: gpus.count,
        _cuda_getDevice=lambda: gpus.current,
        _cuda_setDevice=select,
        _cuda_exchangeDevice=exchange,
        _cuda_maybeExchangeDevice=exchange,
        _cuda_canDeviceAccessPeer=lambda index, peer: index != peer,
        _cuda_hasPrimaryContext=lambda index: index == gpus.current,
        _cuda_getArchFlags=always(f"sm_{architecture}"),
        _cuda_getCompiledVersion=always(1000 * major + 10 * minor),
        _get_accelerator=always(torch.device("cuda")),
        _accelerator_getAccelerator=always(torch.device("cuda")),
        _accelerator_getDeviceIndex=lambda: gpus.current,
        _accelerator_setDeviceIndex=select,
        _accelerator_exchangeDevice=exchange,
        _accelerator_maybeExchangeDevice=exchange,
        _accelerator_getDeviceCapability=always({"supported_dtypes": types}),
        _accelerator_getDefaultGenerator=lambda index: torch.cuda.default_generators[index],
        _accelerator_hooks_device_count=lambda: gpus.count,
        _accelerator_hooks_get_current_device=lambda: gpus.current,
        _accelerator_hooks_set_current_device=select,
        _accelerator_hooks_exchange_device=exchange,
        _accelerator_hooks_maybe_exchange_device=exchange,
    )
