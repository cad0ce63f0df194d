"""The adapter for PyTorch. A "cuda" tensor is a CPU tensor whose storage bears a GPU's number.

PyTorch's C++ never sees a CUDA device, so no driver is needed and no real GPU is touched.
"""

import contextlib
from collections.abc import Iterator

from tilesim._device import Device
from tilesim._torch import (
    autocast,
    compile,
    cuda,
    extensions,
    modes,
    placement,
    random,
    storages,
    tensors,
    tracing,
)


@contextlib.contextmanager
def installed(device: Device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(placement.opened(device))
        for part in (
            tensors,
            tracing,
            storages,
            cuda,
            random,
            autocast,
            modes,
            compile,
            extensions,
        ):
            for patch in part.patches(device):
                stack.enter_context(patch)
        yield
