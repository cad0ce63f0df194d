"""What Triton takes for a CUDA driver. Its own compiler, `ptxas` included, runs as ever."""

import contextlib
import hashlib
import os
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.runtime.interpreter import InterpretedFunction

from tilesim._call import call_site
from tilesim._device import Device
from tilesim._findings import unsupported
from tilesim._launch import Target
from tilesim._triton import autotuner, launcher

KNOWN_VERSIONS = ("3.6", "3.9")
_FIRST_DEVICE = 1000
"""Triton keeps compiled kernels by device number, so each target has one that no GPU has."""

_OFF = property(lambda _: False, lambda _, value: None, lambda _: None)
"""A knob that neither the environment nor the program can turn on."""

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
        return autotuner.run_once


@contextlib.contextmanager
def active(device: Device) -> Iterator[None]:
    if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        known = " and ".join(KNOWN_VERSIONS)
        warnings.warn(
            f"tilesim is tested with Triton {known}, not {triton.__version__}", stacklevel=2
        )

    def launcher_of(kernel: Any) -> Callable[..., None]:
        kernel._init_handles()
        return device.errors.raised_at_once()(
            lambda *given: launcher.launch(kernel, device, *given)
        )

    @device.errors.raised_at_once()
    def refuse_to_interpret(*_: Any, **__: Any) -> None:
        what = "a kernel that was defined under TRITON_INTERPRET=1, where nothing is checked"
        raise unsupported(f"{what} (unset it before Triton is imported)", call_site())

    with contextlib.ExitStack() as stack:
        patches: list[contextlib.AbstractContextManager[Any]] = [
            mock.patch.object(triton.runtime.driver, "_active", _Driver(device.target)),
            mock.patch.object(CompiledKernel, "run", property(launcher_of)),
            mock.patch.object(ASTSource, "hash", _hash_with_file),
            mock.patch.object(InterpretedFunction, "run", refuse_to_interpret),
            *autotuner.patches(),
        ]
        for patch in patches:
            stack.enter_context(patch)
        # Nothing can be compiled once Triton's own library has been defined for its interpreter.
        if not isinstance(triton.language.sum, InterpretedFunction):
            stack.enter_context(mock.patch.object(type(triton.knobs.runtime), "interpret", _OFF))
        yield


def _hash_with_file(source: Any) -> str:
    """Triton's cache would hand a copied kernel the PTX, and so the lines, of its original."""
    key = _hash_source(source) + source.fn.fn.__code__.co_filename
    return hashlib.sha256(os.fsencode(key)).hexdigest()
