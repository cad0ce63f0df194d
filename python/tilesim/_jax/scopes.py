"""Marks where a GPU kernel enters a `run_scoped`, whose buffers then count as unwritten again."""

from collections.abc import Sequence
from typing import Any

from tilesim._jax.private import gpu_lowering, ir
from tilesim._names import Allocation


def mark_entry(module: Any, allocations: Sequence[Allocation]) -> None:
    """All the block's warps meet at the mark, so it goes only where JAX keeps them in step."""
    is_in_step = module.auto_barriers and module.primitive_semantics.name == "Warpgroup"
    if not (allocations and is_in_step):
        return
    if not (any(one.is_reused for one in allocations) or _is_in_loop()):
        return
    mark = gpu_lowering.llvm_dialect.InlineAsmOp(None, [], "", "", has_side_effects=True)
    mark.attributes["tilesim.scope"] = ir.DenseI64ArrayAttr.get(
        [*_extent(allocations, "shared"), *_extent(allocations, "tensor")]
    )


def _extent(allocations: Sequence[Allocation], memory: str) -> tuple[int, int]:
    """A scope's buffers follow one another."""
    own = [one for one in allocations if one.memory == memory]
    return (own[0].start, own[-1].start + own[-1].size) if own else (0, 0)


def _is_in_loop() -> bool:
    op = ir.InsertionPoint.current.block.owner.operation
    while op is not None and op.name not in ("scf.for", "scf.while"):
        op = op.parent
    return op is not None
