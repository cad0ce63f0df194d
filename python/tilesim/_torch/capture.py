"""Operators while a CUDA graph is captured. They get their results' memory, and run in a replay."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilesim._torch.placement import gpu_of, innermost, on_host

_Tag = torch.Tag
_UNKNOWN: Any = object()


def is_recorded(func: Any) -> bool:
    """Views and allocations are the host's work, and happen at once."""
    if _recording() is None or func.namespace != "aten" or func.is_view:
        return False
    return _Tag.inplace_view not in func.tags and "empty" not in func.name()


def record(func: Any, args: Any, kwargs: dict[str, Any], gpu: int) -> Any:
    if _Tag.data_dependent_output in func.tags:
        wait()
    reals: dict[int, Any] = {}

    def trial(make: Any, **options: Any) -> Any:
        """Runs it on stand-ins, for the shapes of its results."""

        def stand_in(tensor: Any) -> Any:
            made = make(tensor)
            reals[id(made)] = made, tensor
            return made

        given, named = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        return func(*given, **named | {key: options[key] for key in options.keys() & named.keys()})

    def allocated(shaped: Any) -> Any:
        if id(shaped) not in reals:
            return _like(shaped, "cpu").zero_()
        real = reals[id(shaped)][1]
        return real if real.shape == shaped.shape else real.resize_(shaped.shape)

    shapes = _UNKNOWN
    # Only oneDNN knows how large its workspaces are.
    if "mkldnn" not in func.name():
        with contextlib.suppress(RuntimeError):
            shapes = trial(functools.partial(_like, device="meta"), device="meta", generator=None)
    if shapes is _UNKNOWN:
        if _Tag.dynamic_output_shape in func.tags:
            wait()
        shapes = trial(torch.clone, generator=None)
    result = tree_map_only(torch.Tensor, allocated, shapes)
    outputs = [
        (at, _frozen(real))
        for at, (shaped, real) in enumerate(zip(*map(tree_leaves, (shapes, result)), strict=True))
        if isinstance(real, torch.Tensor) and id(shaped) not in reals
    ]
    args, kwargs = tree_map_only(torch.Tensor, _operand, (args, kwargs))
    steps = _recording()
    assert steps is not None
    # Some operators leave results out unless a backward pass may follow.
    steps.append(
        functools.partial(_replay, func, args, kwargs, outputs, gpu, torch.is_grad_enabled())
    )
    return result


def wait(*_: object) -> None:
    """The host waits for the GPU. No work is ever pending, unless it is being captured."""
    if _recording() is not None:
        # The words are CUDA's.
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")


def _recording() -> list[Any] | None:
    device = innermost()
    return None if device is None else device.gpus.recording


def _like(tensor: Any, device: str) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _frozen(tensor: Any) -> Any:
    """The same memory, whatever becomes of the tensor, and unknown to autograd."""
    return torch.ops.aten.alias.default(tensor)


def _operand(tensor: Any) -> Any:
    """A scalar on the host is a kernel's argument, so the graph holds its value."""
    return tensor.clone() if tensor.dim() == 0 and gpu_of(tensor) is None else _frozen(tensor)


def _replay(
    func: Any,
    args: Any,
    kwargs: Any,
    outputs: list[tuple[int, Any]],
    gpu: int,
    is_grad_enabled: bool,
) -> None:
    with (
        torch.inference_mode(),
        torch.set_grad_enabled(is_grad_enabled),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        on_host(destination=gpu),
    ):
        results = tree_leaves(func(*args, **kwargs))
        for at, output in outputs:
            # A gradient that nobody asked for has a shape, and no value.
            if results[at] is not None:
                output.copy_(results[at])
