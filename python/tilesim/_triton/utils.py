"""What Triton's `CudaUtils` asks of `libcuda`."""

import dataclasses
import functools
import itertools
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import NoReturn

import triton

from tilesim._call import call_site
from tilesim._device import Device
from tilesim._findings import unsupported

_WARP = 32
_REGISTERS = 1 << 16
"""Of a multiprocessor. A warp takes its own from one of four parts, in multiples of 256."""
_RESERVED_SHARED_BYTES = 1024
_WITHOUT_A_KERNEL = ("fill_tma_descriptor", "launch", "build_signature_metadata")
"""How the names start of the functions that only Triton's own launcher needs."""


@dataclasses.dataclass(frozen=True)
class _Usage:
    """What `ptxas` has given each thread of a kernel."""

    registers: int
    local_bytes: int

    @property
    def resident_warps(self) -> int:
        granules = -(-self.registers * _WARP // 256)
        return 4 * (_REGISTERS // 4 // (256 * granules))


_functions: dict[int, _Usage] = {}
_handles = itertools.count(1)


@functools.lru_cache(maxsize=64)
def _usage(name: str, cubin: bytes) -> _Usage:
    """The figures of `ptxas -v`, which Triton's cache does not keep, but its binary does."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
    pattern = rf"Function {re.escape(name)}:\s+REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)"
    if (found := re.search(pattern, listing)) is None:
        raise unsupported(f"a binary in which `{command[0]}` does not find `{name}`", call_site())
    registers, stack, local = map(int, found.groups())
    return _Usage(max(registers, 1), stack + local)


class Utils:
    def __init__(self, device: Device) -> None:
        self._device, self._chip = device, device.target.device

    def get_current_device(self) -> int:
        return self._device.gpus.current

    def set_current_device(self, device: object) -> None:
        self._device.gpus.current = self._ordinal(device)

    def get_device_capability(self, device: object = None) -> tuple[int, ...]:
        self._ordinal(device)
        return tuple(map(int, self._chip["compute_capability"].split(".")))

    def get_device_properties(self, device: object) -> dict[str, int]:
        self._ordinal(device)
        return {
            "max_shared_mem": self._chip["shared_memory_per_block_optin"],
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": self._chip["core_count"],
            "warpSize": _WARP,
            "sm_clock_rate": self._chip["clock_khz"],
            "mem_clock_rate": self._chip["memory_clock_khz"],
            "mem_bus_width": self._chip["memory_bus_bits"],
        }

    def _ordinal(self, device: object) -> int:
        """Of a number, a `torch.device` or its name. Without a number it is the current one."""
        number = str(device).rpartition(":")[2]
        return self._device.gpus.checked(None if number in ("None", "cuda") else int(number))

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[int, ...]:
        """A module, a function, its registers, its words of local memory, and the most threads."""
        _functions[handle := next(_handles)] = usage = _usage(name, cubin)
        threads = min(usage.resident_warps * _WARP, self._chip["max_threads_per_block"])
        return handle, handle, usage.registers, usage.local_bytes // 4, threads

    def unload_module(self, module: int) -> None:
        _functions.pop(module, None)

    def cuOccupancyMaxActiveClusters(self, function: int, shared: int, cluster: int) -> int:
        """For blocks of four warps, as Triton asks. A chip's GPCs may hold a few less."""
        if shared > self._chip["shared_memory_per_block_optin"] or cluster < 1:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        blocks = min(
            self._chip["shared_memory_per_multiprocessor"] // (shared + _RESERVED_SHARED_BYTES),
            self._chip["max_threads_per_multiprocessor"] // (4 * _WARP),
            _functions[function].resident_warps // 4,
        )
        fits = cluster <= self._chip["max_blocks_per_cluster"]
        return int(blocks * self._chip["core_count"] // cluster) if fits else 0

    def get_default_stream(self, device: int) -> int:
        return 0

    def is_stream_capturing(self, stream: int) -> bool:
        return False

    def set_printf_fifo_size(self, size: int) -> None:
        """tilesim's own limit on what a launch prints stays."""
        if size < 0:
            raise ValueError("fifo size must be non-negative")

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if not name.startswith(_WITHOUT_A_KERNEL):
            raise AttributeError(f"Triton's driver has no `utils.{name}`")

        def refuse(*_: object) -> NoReturn:
            raise unsupported(f"a direct call of Triton's `utils.{name}`", call_site())

        return self._device.errors.raised_at_once()(refuse)
