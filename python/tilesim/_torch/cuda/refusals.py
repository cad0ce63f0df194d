"""Whatever would reach NVIDIA's driver or libraries is `Unsupported`, under its public name."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from unittest import mock

import torch

from tilesim._torch.cuda.answers import Patches, always, answering, own
from tilesim._torch.refusals import refusal

_PUBLIC = ("torch.cuda", "torch.accelerator", "torch.backends")
_REASONS = {
    "_cuda_getCurrentBlasHandle": "cuBLAS handles",
    "_cuda_getCurrentSolverHandle": "cuSOLVER handles",
    "_cuda_jiterator": "CUDA C++ kernels",
    "_cuda_tunableop": "the tuning of cuBLAS",
    "_cuda_record_untuned": "the tuning of cuBLAS",
    "_nccl_": "NCCL",
    "_gds_": "GPUDirect Storage",
    "_cuda_": "this part of the CUDA runtime",
    "_accelerator_": "this part of the CUDA runtime",
}
"""By the start of a name in `torch._C`. The first that fits counts."""

_HOST_ONLY = ("_nccl_version", "_cuda_isInBadFork", "AllocatorSettings", "_benchmark_")
_IS_CUDA_BUILD = torch.backends.cuda.is_built()
_CLASSES = {
    "GreenContext": "green contexts",
    "SMPartition": "green contexts",
    "CUDAPluggableAllocator": "other allocators",
    "LocalizedAllocator": "other allocators",
    "HostMemPool": "pools of pinned memory",
}
_PLAN_CACHE = ("get_plan_cache_size", "get_plan_cache_max_size", "set_plan_cache_max_size")
_NVML = ("device_memory_used", "memory_usage", "utilization", "temperature", "power_draw")


def refuse(what: str, name: str) -> NoReturn:
    """`name` serves if the program did not come through a function of PyTorch."""
    frame: Any = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(
        ("tilesim", "torch")
    ):
        if module.startswith(_PUBLIC):
            name = f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    raise refusal(f"{what} ({name})")


def refusing(what: str, name: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what, name)


def patches() -> Patches:
    yield answering(torch._C, **_driver_functions())
    yield from _absences()
    plans = (f"_cufft_{name}" for name in (*_PLAN_CACHE, "clear_plan_cache"))
    yield answering(torch, **{name: refusing("cuFFT's plans", f"torch.{name}") for name in plans})
    nvml = {name: refusing("NVML", f"torch.cuda.{name}") for name in (*_NVML, "clock_rate")}
    yield answering(
        torch.cuda,
        **nvml,
        _get_pynvml_handler=refusing("NVML", "torch.cuda"),
        _get_nvml_device_index=refusing("NVML", "torch.cuda"),
        _compile_kernel=refusing("CUDA C++ kernels", "torch.cuda._compile_kernel"),
    )
    for module in (torch.cuda, torch.cuda.memory):
        yield answering(
            module, list_gpu_processes=refusing("NVML", "torch.cuda.list_gpu_processes")
        )
    for name, what in _CLASSES.items():
        if kind := getattr(torch.cuda, name, getattr(torch.cuda.green_contexts, name, None)):
            yield mock.patch.object(kind, "__init__", refusing(what, f"torch.cuda.{name}"))
    if torch.distributed.is_available():
        yield answering(torch.distributed.distributed_c10d, _new_process_group_helper=_new_group)


def for_a_cpu_build() -> Patches:
    """Refuses the functions that it lacks."""
    if not _IS_CUDA_BUILD:
        yield mock.patch.object(torch._C, "__getattr__", _absent, create=True)


def _absences() -> Patches:
    """Programs ask these before they use something that is refused."""
    yield mock.patch.object(torch._C, "_has_gds", False, create=True)
    no = always(False)
    yield answering(torch.backends.cudnn, is_acceptable=no)
    yield answering(torch._C, _cuda_tunableop_is_enabled=no, _cuda_record_untuned_is_enabled=no)
    yield answering(
        torch.cuda.green_contexts, is_localization_supported=no, get_num_locality_domains=always(1)
    )


def _reason(name: str) -> str | None:
    if _IS_CUDA_BUILD and any(part in name for part in _HOST_ONLY):
        return None
    return next((what for start, what in _REASONS.items() if name.startswith(start)), None)


def _driver_functions() -> dict[str, Callable[..., NoReturn]]:
    return {
        name: refusing(what, f"torch._C.{name}")
        for name, value in vars(torch._C).items()
        if (what := _reason(name)) and not isinstance(value, type)
    }


def _absent(name: str) -> Callable[..., NoReturn]:
    if (what := _reason(name)) is None:
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")
    return refusing(what, f"torch._C.{name}")


def _new_group(*args: Any, **kwargs: Any) -> Any:
    groups = torch.distributed.distributed_c10d
    create = own(groups, "_new_process_group_helper")
    backend = inspect.signature(create).bind(*args, **kwargs).arguments["backend"]
    if "nccl" in str(groups.BackendConfig(groups.Backend(backend))):
        refuse("NCCL", 'a process group of torch.distributed; the backend "gloo" works')
    return create(*args, **kwargs)
