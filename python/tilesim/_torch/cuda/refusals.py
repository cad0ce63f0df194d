"""Whatever would reach NVIDIA's driver or libraries is `Unsupported`, under its public name."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from unittest import mock

import torch

from tilesim._imports import when_imported
from tilesim._torch.cuda.answers import Patches, answering, own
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

_HOST_ONLY = ("_nccl_version", "_cuda_isInBadFork", "AllocatorSettings", "_conv_benchmark")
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
    for name, what in {
        "GreenContext": "green contexts",
        "CUDAPluggableAllocator": "other allocators",
        "LocalizedAllocator": "other allocators",
    }.items():
        if hasattr(torch.cuda, name):
            refused = refusing(what, f"torch.cuda.{name}")
            yield mock.patch.object(getattr(torch.cuda, name), "__init__", refused)
    if torch.distributed.is_available():
        yield answering(torch.distributed.distributed_c10d, _new_process_group_helper=_new_group)
    yield (stack := contextlib.ExitStack())
    when_imported("torch.utils.cpp_extension", lambda: _refuse_extensions(stack), stack)


def _driver_functions() -> dict[str, Callable[..., NoReturn]]:
    # A CPU build lacks most of them, so the commonest are named.
    common = ("_cuda_getCurrentBlasHandle", "_cuda_getCurrentSolverHandle")
    refused = {}
    for name in (*common, *vars(torch._C)):
        what = next((what for start, what in _REASONS.items() if name.startswith(start)), None)
        is_class = isinstance(getattr(torch._C, name, None), type)
        if what and not is_class and not any(part in name for part in _HOST_ONLY):
            refused[name] = refusing(what, f"torch._C.{name}")
    return refused


def _new_group(*args: Any, **kwargs: Any) -> Any:
    groups = torch.distributed.distributed_c10d
    create = own(groups, "_new_process_group_helper")
    backend = inspect.signature(create).bind(*args, **kwargs).arguments["backend"]
    if "nccl" in str(groups.BackendConfig(groups.Backend(backend))):
        refuse("NCCL", 'a process group of torch.distributed; the backend "gloo" works')
    return create(*args, **kwargs)


def _refuse_extensions(stack: contextlib.ExitStack) -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    build = own(extensions, "_jit_compile")

    def build_for_host(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        if given.get("with_cuda") or any(map(extensions._is_cuda_file, given["sources"])):
            refuse("CUDA C++ extensions", f"torch.utils.cpp_extension, for {given['name']}")
        return build(*args, **kwargs)

    stack.enter_context(answering(extensions, _jit_compile=build_for_host))
