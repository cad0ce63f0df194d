"""Copies between GPUs, on which `torch.cuda.comm` and `nn.DataParallel` rest."""

from collections.abc import Sequence
from typing import Any

import torch

from tilesim._torch.cuda.answers import Patches, always, answering


def _on(tensor: Any, gpu: int) -> Any:
    return tensor.to("cpu" if gpu < 0 else f"cuda:{gpu}")


def _broadcast(tensor: Any, gpus: Sequence[int]) -> list[Any]:
    return [_on(tensor, gpu) for gpu in gpus]


def _broadcast_coalesced(tensors: Sequence[Any], gpus: Sequence[int], _: int) -> list[list[Any]]:
    return [[_on(tensor, gpu) for tensor in tensors] for gpu in gpus]


def _scatter(tensor: Any, gpus: Sequence[int], sizes: Any, dim: int, _: object) -> list[Any]:
    chunks = tensor.chunk(len(gpus), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [_on(chunk, gpu) for chunk, gpu in zip(chunks, gpus, strict=False)]


def _scatter_out(tensor: Any, outs: Sequence[Any], dim: int, _: object) -> list[Any]:
    chunks = tensor.split([out.size(dim) for out in outs], dim)
    return [out.copy_(chunk) for out, chunk in zip(outs, chunks, strict=True)]


def _gather(tensors: Sequence[Any], dim: int, gpu: int) -> Any:
    return _on(torch.cat(list(tensors), dim), gpu)


def patches() -> Patches:
    # PyTorch then adds the gradients up by itself.
    yield answering(torch.cuda.nccl, is_available=always(False))
    yield answering(
        torch._C,
        _broadcast=_broadcast,
        _broadcast_out=lambda tensor, outs: [out.copy_(tensor) for out in outs],
        _broadcast_coalesced=_broadcast_coalesced,
        _scatter=_scatter,
        _scatter_out=_scatter_out,
        _gather=_gather,
        _gather_out=lambda tensors, out, dim: torch.cat(list(tensors), dim, out=out),
    )
