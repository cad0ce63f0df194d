"""Triton's NVIDIA driver, with tilesim where `libcuda` was. Its compiler runs as ever."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.interpreter import InterpretedFunction

from tilesim._call import call_site
from tilesim._device import Device
from tilesim._findings import unsupported
from tilesim._imports import when_imported
from tilesim._triton import autotuner, benchmarks, caches, cublas, launcher, proton
from tilesim._triton.utils import Utils

KNOWN_VERSIONS = ("3.6", "3.9")

_OFF = property(lambda _: False, lambda _, value: None, lambda _: None)
"""A knob that neither the environment nor the program can turn on."""

_open: list[Device] = []


@contextlib.contextmanager
def active(device: Device) -> Iterator[None]:
    if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        known = " and ".join(KNOWN_VERSIONS)
        warnings.warn(
            f"tilesim is tested with Triton {known}, not {triton.__version__}", stacklevel=2
        )
    with contextlib.ExitStack() as stack:
        _open.append(device)
        stack.callback(_open.pop)

        def install(patches: Callable[[Device], Iterator[Any]]) -> None:
            for patch in patches(device):
                stack.enter_context(patch)

        # The driver outlasts our handles, which a kernel that is freed would give to a real one.
        install(_patches)
        for part in (caches, autotuner, benchmarks, cublas):
            install(part.patches)
        when_imported("triton.profiler", lambda: install(proton.patches), stack)
        yield


def _patches(device: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    utils = Utils(device)

    def initialise(driver: Any) -> None:
        """Its other methods are built on these."""
        driver.utils = utils
        # `_launcher_of` makes the launcher, which needs the kernel's PTX.
        driver.launcher_cls = lambda *_: None
        driver.get_current_device = utils.get_current_device
        driver.set_current_device = utils.set_current_device
        driver.get_device_capability = utils.get_device_capability
        driver.get_current_stream = _current_stream

    @device.errors.raised_at_once()
    def refuse_to_interpret(*_: Any, **__: Any) -> None:
        what = "a kernel that was defined under TRITON_INTERPRET=1, where nothing is checked"
        raise unsupported(f"{what} (unset it before Triton is imported)", call_site())

    yield mock.patch.object(nvidia, "CudaUtils", lambda: utils)
    yield mock.patch.object(nvidia.CudaDriver, "__init__", initialise)
    yield mock.patch.object(nvidia.CudaDriver, "is_active", staticmethod(lambda: True))
    driver = nvidia.CudaDriver()
    yield mock.patch.multiple(triton.runtime.driver, _active=driver, _default=driver)
    yield mock.patch.object(triton.compiler.CompiledKernel, "run", property(_launcher_of))
    yield mock.patch.object(InterpretedFunction, "run", refuse_to_interpret)
    yield mock.patch.object(type(triton.knobs.compilation), "store_binary_only", _OFF)
    # Nothing can be compiled once Triton's own library has been defined for its interpreter.
    if not isinstance(triton.language.sum, InterpretedFunction):
        yield mock.patch.object(type(triton.knobs.runtime), "interpret", _OFF)


def _current_stream(index: int | None = None) -> int:
    torch = sys.modules.get("torch")
    return 0 if torch is None else int(torch._C._cuda_getCurrentRawStream(index))


def _launcher_of(kernel: Any) -> Callable[..., None]:
    """If the kernel does not fit the chip, Triton has left a function that says so."""
    kernel._init_handles()
    return kernel._run or functools.partial(_launch, kernel)


def _launch(kernel: Any, *given: Any) -> None:
    """A program may keep a launcher for longer than the block that it came from."""
    if not _open:
        raise RuntimeError(f"`{kernel.name}` was loaded by tilesim, and needs an `emulate` block")
    try:
        if not autotuner.is_rehearsing():
            launcher.launch(kernel, _open[-1], *given)
    except Exception:
        with _open[-1].errors.raised_at_once():
            raise
