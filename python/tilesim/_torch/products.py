"""Sends a GPU's half-precision matmuls through the tensor core, as cuBLAS does.

Tests compare a kernel with `a @ b` bit for bit, or with a tolerance below one last place.
"""

from typing import Any

import torch

from tilesim._product import product
from tilesim._torch.placement import THREAD, block

NAMES = frozenset({"mm", "bmm", "addmm", "baddbmm"})


def on_tensor_cores(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """In float32. `None` for what the CPU is to compute, or to refuse."""
    *addends, a, b = (one for one in args if isinstance(one, torch.Tensor))
    rank = 3 if name.startswith("b") else 2
    is_plain = all(one.layout == torch.strided and one.dtype == a.dtype for one in (*addends, a, b))
    if THREAD.destination is None or not is_plain or a.dtype not in (torch.float16, torch.bfloat16):
        return None
    if a.is_nested or b.is_nested or (a.dim(), b.dim()) != (rank, rank):
        return None
    fits = a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    # cuBLAS multiplies by a vector without the tensor core.
    if not fits or not a.numel() or min(a.shape[-2], b.shape[-1]) < 2:
        return None
    sums = _multiplied(a, b.mT)
    if (alpha := kwargs.get("alpha", 1)) != 1:
        sums *= alpha
    if addends and (beta := kwargs.get("beta", 1)):
        sums.add_(addends[0].expand_as(sums), alpha=beta)
    return sums


def _multiplied(a: Any, b: Any) -> Any:
    if a.dim() == 3:
        return torch.stack([_multiplied(*pair) for pair in zip(a, b, strict=True)])
    rows = (side.detach().flatten().contiguous().view(torch.uint8) for side in (a, b))
    sides = [one.numpy().reshape(-1, 2 * a.shape[1]) for one in rows]
    sums = product(block().target, str(a.dtype).removeprefix("torch."), *sides)
    # A storage that NumPy owns could not be resized.
    return torch.from_numpy(sums).clone()
