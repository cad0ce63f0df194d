"""Makes the code that Inductor generates allocate and launch through Python, in this process."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._torch import modes
from tilesim._torch.compile import caches
from tilesim._torch.compile.dynamo import unwrapping_errors
from tilesim._torch.placement import Patch
from tilesim._torch.refusals import refusal

_SETTINGS = {
    # Other processes have no emulated GPU.
    "compile_threads": 1,
    "autotune_in_subproc": False,
    "pipeline_max_autotune_gemm": False,
    # These launch from C++.
    "use_static_cuda_launcher": False,
    "use_fast_triton_launcher": False,
    # Its kernels run one by one instead.
    "triton.cudagraphs": False,
}


def settings(config: Any, _: Device) -> Iterator[Patch]:
    yield from caches.forced(config, _SETTINGS | caches.INDUCTORS)


def allocator() -> Patch:
    def empty_strided(size: Any, stride: Any, dtype: Any) -> Any:
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    return mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", empty_strided)


def compiler(module: Any, _: Device) -> Iterator[Patch]:
    """A backward graph is compiled when it first runs, with no Dynamo around."""
    compile_graph = unwrapping_errors(module._compile_fx_inner)

    def compile_apart(*args: Any, **kwargs: Any) -> Any:
        with modes.as_compiler():
            return compile_graph(*args, **kwargs)

    yield mock.patch.object(module, "_compile_fx_inner", compile_apart)


def driver(helpers: Any, _: Device) -> Iterator[Patch]:
    """It would put Triton's own driver in the place of ours."""
    yield mock.patch.object(helpers, "set_driver_to_gpu", lambda: None)


def cuda_graphs(trees: Any, _: Device) -> Iterator[Patch]:
    """For the backend "cudagraphs", which asks for them whatever the settings say."""
    yield mock.patch.object(trees, "cudagraphify_impl", lambda model, *_, **__: model)


def cpp_wrapper(module: Any, _: Device) -> Iterator[Patch]:
    def refuse(*_: Any, **__: Any) -> None:
        raise refusal("Inductor's C++ wrapper (`cpp_wrapper`, AOTInductor), which calls the driver")

    yield mock.patch.object(module.CppWrapperGpu, "__init__", refuse)
