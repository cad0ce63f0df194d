"""CUDA C++ extensions from `load` and `load_inline`, built with `tilesim nvcc`.

To their C++ a "cuda" tensor is a CPU tensor, so `_cuda/include` comes before PyTorch's headers.
"""

import contextlib
import functools
import inspect
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tilesim._cuda import guest
from tilesim._imports import when_imported
from tilesim._torch import placement
from tilesim._torch.cuda.answers import Patch, answering, own
from tilesim._torch.refusals import refusal

_HEADERS = pathlib.Path(guest.__file__).with_name("include")


def patches(_: object) -> Iterator[Patch]:
    yield (stack := contextlib.ExitStack())
    when_imported("torch.utils.cpp_extension", lambda: _install(stack), stack)


def _install(stack: contextlib.ExitStack) -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    build = own(extensions, "_jit_compile")

    def build_for_block(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        if not (given["with_cuda"] or any(map(extensions._is_cuda_file, given["sources"]))):
            return build(*args, **kwargs)
        if not given["is_python_module"]:
            raise refusal(f"the CUDA C++ extension {given['name']}, which is not a Python module")
        home = guest.innermost().home()
        # What was built for a real GPU, or for another target, stays as it is.
        (folder := pathlib.Path(given["build_directory"], f"tilesim-{home.name}")).mkdir(
            exist_ok=True
        )
        given["build_directory"] = str(folder)
        given["extra_include_paths"] = [str(_HEADERS), *(given["extra_include_paths"] or ())]
        with (
            mock.patch.object(extensions, "CUDA_HOME", str(home)),
            mock.patch.dict(os.environ, PYTORCH_NVCC=str(home / "bin/nvcc")),
        ):
            module = build(**given)
        for name, member in list(vars(module).items()):
            if isinstance(member, types.BuiltinFunctionType):
                setattr(module, name, guest.raising(_on_gpu(member)))
        return module

    stack.enter_context(answering(extensions, _jit_compile=build_for_block))


def _on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """The tensors that it makes are on the GPU of its arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        gpu = placement.first_gpu(placement.tensors_in([*args, *kwargs.values()]))
        with placement.on_host(destination=placement.block().gpus.checked(gpu)):
            return function(*args, **kwargs)

    return call
