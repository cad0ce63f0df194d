"""What `torch.cuda` and `torch.accelerator` say about the target.

PyTorch's Python code stays in place wherever it can, and the functions of `torch._C` under it are
replaced. So its own checks of arguments run, and names imported before the block answer too.
"""

from tilesim._device import Device
from tilesim._torch.cuda import (
    devices,
    events,
    foreach,
    graphs,
    legacy,
    memory,
    peers,
    profilers,
    refusals,
    streams,
)
from tilesim._torch.cuda.answers import Patches


def patches(device: Device) -> Patches:
    # First, so that whatever nobody answers below is refused.
    yield from refusals.patches()
    yield from devices.patches(device.target, device.gpus)
    yield from streams.patches(device.gpus)
    yield from events.patches()
    yield from memory.patches(device.gpus)
    yield from graphs.patches(device.gpus)
    yield from legacy.patches()
    yield from foreach.patches()
    yield from peers.patches()
    yield from profilers.patches()
    # Last, or a function that is answered above would seem to have been there before.
    yield from refusals.for_a_cpu_build()
