"""Helion compiles to Triton. Its autotuner would search for minutes, among equally fast configs."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree

from tilesim._device import Device, noting
from tilesim._timing import say_once, stand_in_milliseconds
from tilesim._torch.placement import Patch
from tilesim._torch.refusals import refusal

_DRIVER_CALLS = {
    "helion.runtime.triton.launcher": "_cuda_driver",
    "helion.runtime.triton.tensor_maps": "_libcuda",
}
"""What loads the driver, in the versions that have it."""


def patches(helion: Any, device: Device) -> Iterator[Patch]:
    def autotune(bound: Any, args: Sequence[object], *, force: bool = True, **_: object) -> Any:
        """It asks no cache, and tells none."""
        configs = bound.configs
        if not configs:
            say_once("tilesim runs a Helion kernel that has no config with the default one")
            configs = [bound.config_spec.default_config()]
        stand_in_milliseconds()
        if device.autotune == "first":
            configs = configs[:1]
        fitting = [one for one in configs if len(configs) == 1 or _check(bound, one, args)]
        # If none fits, the launch says why.
        bound.set_config(chosen := (fitting or configs)[0])
        return chosen

    def refuse(*_: object, **__: object) -> None:
        raise refusal("a Helion kernel whose launch calls the CUDA driver itself")

    kernels = sys.modules["helion.runtime.kernel"]
    yield _afresh(helion.Kernel)
    yield mock.patch.object(kernels.BoundKernel, "autotune", autotune)
    for module, name in _DRIVER_CALLS.items():
        if hasattr(sys.modules.get(module), name):
            yield mock.patch.object(sys.modules[module], name, refuse)


def _check(bound: Any, config: Any, args: Sequence[object]) -> bool:
    """Runs a config on copies of the arguments, and says whether it fits the GPU."""
    copies = _pytree.tree_map_only(torch.Tensor, torch._prims_common.clone_preserve_strides, args)
    try:
        with noting(lambda: f"the autotuner's config is {config!r}"):
            bound.compile_config(config)(*copies)
    except sys.modules["triton"].OutOfResources:
        return False
    return True


@contextlib.contextmanager
def _afresh(kind: type) -> Iterator[None]:
    """A kernel remembers its config and its code for each shape, and nothing lists the kernels."""

    def reset() -> None:
        for one in gc.get_referrers(kind):
            if type(one) is kind:
                one.reset()  # type: ignore[attr-defined]

    reset()
    try:
        yield
    finally:
        reset()
