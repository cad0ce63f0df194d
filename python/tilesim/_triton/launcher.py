"""Launches a compiled kernel as `CudaLauncher` and `launchKernel` of Triton's NVIDIA backend do."""

import ctypes
import math
import operator
import warnings
from typing import Any

from triton.runtime import _allocation

from tilesim._call import Call, Param
from tilesim._device import Device
from tilesim._findings import DeviceAssertionError, KernelError
from tilesim._triton.arguments import allocations, flatten, is_cpu_tensor, pointer

_C_INTS = range(-(2**31), 2**31)


def launch(kernel: Any, device: Device, *given: Any) -> None:
    x, y, z, stream, _, _, for_hooks, enter_hook, exit_hook, *values = given
    call = Call("gluon" if kernel.src.language.name == "GLUON" else "triton")
    metadata, grid = kernel.metadata, [_c_int(size) for size in (x, y, z)]
    blocks = math.prod(grid) * metadata.num_ctas
    scratch = None
    if size := metadata.global_scratch_size:
        allocate = _allocation._allocator.get()
        scratch = allocate(max(size * blocks, 0), metadata.global_scratch_align, stream)
    if enter_hook is not None:
        enter_hook(for_hooks)
    params = flatten(call, kernel, values)
    params.append(_scratch(call, scratch, size * blocks))
    params.append({"scratch_bytes": metadata.profile_scratch_size * blocks})
    if _starts(grid):
        record = {
            "entry": metadata.name,
            "grid": [grid[0] * metadata.num_ctas, *grid[1:]],
            "block": [32 * metadata.num_warps],
            "cluster": [metadata.num_ctas],
            "shared_bytes": metadata.shared,
            "cooperative": metadata.launch_cooperative_grid,
            "registers": kernel.n_regs,
            "params": params,
        }
        try:
            call.run(device, (kernel.asm["ptx"], None), record, lambda: allocations(device))
        except KernelError as error:
            if error.kind == "assertion":
                error.__class__ = DeviceAssertionError
            raise
    if exit_hook is not None:
        exit_hook(for_hooks)


def _c_int(size: Any) -> int:
    if (number := operator.index(size)) not in _C_INTS:
        raise OverflowError(f"a grid's size must fit a signed 32-bit integer, not be {number}")
    return number


def _starts(grid: list[int]) -> bool:
    """Triton skips a launch unless the product of the sizes, in a C `int`, is positive."""
    blocks = math.prod(grid)
    if ctypes.c_int(blocks).value <= 0:
        if blocks:
            warnings.warn(f"Triton launches nothing on a grid of {tuple(grid)}", stacklevel=2)
        return False
    if min(grid) < 0:
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument: the grid is {tuple(grid)}")
    return True


def _scratch(call: Call, buffer: Any, size: int) -> Param:
    """Memory that is out of our reach is replaced by as much of our own."""
    if buffer is not None and is_cpu_tensor(buffer):
        return pointer(call, "the scratch memory", buffer)
    return {"scratch_bytes": 0 if buffer is None else size}
