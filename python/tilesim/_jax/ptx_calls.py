"""Describes a kernel that Triton has compiled as a `Launch` on XLA's buffers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax

from tilesim._call import Param
from tilesim._device import Device, noting
from tilesim._jax import callback
from tilesim._jax.lines import call_site
from tilesim._jax.private import ir, mlir
from tilesim._jax.world import Execute, Share, World
from tilesim._launch import Array, Launch, Producer


@dataclasses.dataclass(frozen=True)
class Kernel:
    ptx: str
    entry: str
    warps: int
    cluster: int
    shared_bytes: int
    scratch_bytes: int
    """Of global memory, for each block."""


class PtxCalls:
    def __init__(self, device: Device, prepare: Callable[[Launch], Execute], world: World) -> None:
        self.device, self._prepare, self._world = device, prepare, world

    @property
    def capability(self) -> int:
        return int(self.device.target.device["compute_capability"].replace(".", ""))

    @property
    def most_shared_bytes(self) -> int:
        return int(self.device.target.device["shared_memory_per_block_optin"])

    def describe(
        self,
        ctx: Any,
        kernel: Kernel,
        grid: Sequence[int],
        aliases: Sequence[tuple[int, int]],
        params: Callable[[Sequence[Param]], Sequence[Param]] = list,
        producer: Producer = "triton",
    ) -> Launch:
        """`params` gets a pointer to each operand and each result, and gives the kernel's own."""
        target, unpinned = self.device.target, ((), ())
        launch = callback.describe(
            ctx, target, kernel.entry, kernel.ptx, aliases, {}, communicates=False, pinned=unpinned
        )
        taken: set[str] = set()
        inputs = _named(launch.inputs, "input", taken)
        outputs = _named(launch.outputs, "output", taken)
        reached = list(inputs)
        for operand, result in aliases:
            reached[operand] = outputs[result]
        pointers = [
            {"buffer": array.name, "dtype": array.dtype, "shape": array.shape}
            for array in (*reached, *outputs)
        ]
        # Triton adds a parameter for its scratch memory, and one for its profiler's.
        scratch = kernel.scratch_bytes * math.prod(grid) * kernel.cluster
        record = {
            "entry": kernel.entry,
            "grid": [grid[0] * kernel.cluster, *grid[1:]],
            "block": [32 * kernel.warps],
            "cluster": [kernel.cluster],
            "shared_bytes": kernel.shared_bytes,
            "params": [*params(pointers), {"scratch_bytes": scratch}, {"scratch_bytes": 0}],
            "fresh_outputs": True,
        }
        return dataclasses.replace(
            launch, inputs=inputs, outputs=outputs, ptx=record, producer=producer
        )

    def emit(
        self,
        ctx: Any,
        operands: Sequence[Any],
        launch: Launch,
        note: str | None = None,
        *,
        runs_once: bool = False,
    ) -> Any:
        """`note` is for its findings."""
        if launch.ptx and 0 in launch.ptx["grid"]:
            return _unlaunched(ctx, operands, launch)
        execute, done = self._prepare(launch), set[int | None]()

        def noted(device: int | None, share: Share) -> None:
            if not (runs_once and device in done):
                with noting(lambda: note):
                    execute(device, share)
                done.add(device)

        return callback.emit(ctx, operands, launch, noted, self._world)


def _named(arrays: Sequence[Array], role: str, taken: set[str]) -> tuple[Array, ...]:
    """A parameter finds its array by name."""
    named = []
    for at, array in enumerate(arrays):
        name = array.name if array.name and array.name not in taken else f"{role} {at}"
        taken.add(name)
        named.append(dataclasses.replace(array, name=name))
    return tuple(named)


def _unlaunched(ctx: Any, operands: Sequence[Any], launch: Launch) -> Any:
    sources = {result: operand for operand, result in launch.aliases}

    def results(*arrays: Any) -> list[Any]:
        return [
            arrays[sources[at]] if at in sources else jax.lax.empty(aval.shape, aval.dtype)
            for at, aval in enumerate(ctx.avals_out)
        ]

    return mlir.lower_fun(results)(ctx, *operands)


@contextlib.contextmanager
def emitted_by(
    rule: Callable[..., Any], ctx: Any, operands: Sequence[Any], params: Mapping[str, Any]
) -> Iterator[list[Any]]:
    """Runs a lowering rule aside. Its operations last until the block ends."""
    scratch = ir.Module.create()
    try:
        with ir.InsertionPoint(scratch.body):
            rule(ctx, *operands, **params)
        yield list(scratch.body)
    finally:
        for op in reversed(list(scratch.body)):
            op.erase()


def refusal(status: str, cause: str) -> Exception:
    """What XLA would raise on a GPU."""
    message = f"{status}: {cause}, for the kernel called at {call_site()}"
    return cast(Exception, jax.errors.JaxRuntimeError(message))
