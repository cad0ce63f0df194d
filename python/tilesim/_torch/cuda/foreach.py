"""Optimizers and `clip_grad_norm_` group tensors by device in C++, to which all are on the CPU."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from tilesim._torch.cuda.answers import Patches, answering, own


def _grouped(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """The first list decides. Others may be empty."""
    group = own(torch._C, "_group_tensors_by_device_and_dtype")
    if not lists or not any(tensor is not None and tensor.is_cuda for tensor in lists[0]):
        return group(lists, with_indices)  # type: ignore[no-any-return]
    groups = {}
    for (_, dtype), (alike, indices) in group(lists, True).items():
        places = collections.defaultdict(list)
        for at, tensor in enumerate(alike[0]):
            places[tensor.device].append(at)
        for device, chosen in places.items():
            parts = [[part[at] for at in chosen] if part else [] for part in alike]
            groups[device, dtype] = parts, [indices[at] for at in chosen] if with_indices else []
    return groups


def patches() -> Patches:
    yield answering(torch._C, _group_tensors_by_device_and_dtype=_grouped)
