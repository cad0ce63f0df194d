"""The functions that move a tensor between devices, or ask where it is."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device

from tilesim._torch import capture
from tilesim._torch.placement import gpu_named, gpu_of, on_host, place, storage_of
from tilesim._torch.tensors import device_of

_PINNED = "_tilesim_is_pinned"
_Tensor = torch._C.TensorBase
HANDLERS: dict[Any, Callable[..., Any]] = {}


def _handles[F: Callable[..., Any]](*functions: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _is_real(tensor: Any) -> bool:
    """Not a compiler's fake tensor, which needs no help to say "cuda"."""
    return not isinstance(tensor, torch._subclasses.FakeTensor)


@_handles(_Tensor.to)
def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    named = kwargs.pop("device", None)
    if args and isinstance(args[0], torch.Tensor):
        named, args = args[0].device, (args[0].dtype, *args[1:])
    elif args and isinstance(args[0], str | int | torch.device | None):
        named, args = args[0], args[1:]
    options = dict(zip(("dtype", "non_blocking", "copy"), args, strict=False)) | kwargs
    if len(args) > 3 or (args and not isinstance(args[0], torch.dtype | type | None)):
        return _Tensor.to(tensor, *args, **kwargs)
    source = gpu_of(tensor)
    gpu = source if named is None else gpu_named(named)
    if gpu is not None and _is_real(tensor):
        named = "cpu"
    options["copy"] = options.get("copy", False) or (gpu != source and _is_real(tensor))
    if source is not None and gpu is None and not options.get("non_blocking"):
        capture.wait()
    with on_host(destination=gpu, is_moving=gpu != source):
        moved = _Tensor.to(tensor, device=named, **options)
        if moved is not tensor:
            place(moved, gpu)
        if gpu != source and moved.grad_fn is not None:
            moved.grad_fn.register_hook(functools.partial(_move_back, source))
    return moved


def _move_back(gpu: int | None, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    def moved(gradient: Any) -> Any:
        if gradient is not None and gpu_of(gradient) != gpu:
            place(gradient := gradient.clone(), gpu)
        return gradient

    return tuple(map(moved, gradients))


@_handles(_Tensor.cuda)
def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if device is not None and gpu_named(device) is None:
        # The words are PyTorch's.
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(tensor, "cuda" if device is None else device, **options)


@_handles(torch.ops.prims.device_put.default)
def _put(tensor: Any, device: Any, non_blocking: bool = False) -> Any:
    """Inductor calls it as it folds constants."""
    return _to(tensor, device)


@_handles(_Tensor.cpu)
def _cpu(tensor: Any, **options: Any) -> Any:
    return _to(tensor, "cpu", **options)


@_handles(_Tensor.tolist)
def _tolist(tensor: Any) -> Any:
    if gpu_of(tensor) is not None:
        capture.wait()
    with on_host():
        return _Tensor.tolist(tensor)


@_handles(_Tensor.type_as)
def _type_as(tensor: Any, other: Any) -> Any:
    # It keeps the GPU's number.
    return _to(tensor, other.dtype if tensor.is_cuda and other.is_cuda else other)


@_handles(_Tensor.type)
def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = _Tensor.type(tensor)
        return name if gpu_of(tensor) is None else name.replace("torch.", "torch.cuda.", 1)
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype, **options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = _Tensor.type(tensor, name.replace(".cuda", ""), **options)
    if ".cuda" not in name:
        return _cpu(converted)
    return converted if converted.is_cuda else _cuda(converted)


def _converter(function: Any) -> Callable[..., Any]:
    """These give their argument back, or share its memory, if it is on the device already."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        named = kwargs.pop("device", None)
        named = _device.CURRENT_DEVICE if named is None else named
        gpu = None if named is None else gpu_named(named)
        with on_host():
            tensor = function(*args, **kwargs, device=named if gpu is None else "cpu")
        if named is None or gpu == gpu_of(tensor):
            return tensor
        if kwargs.get("requires_grad"):
            return _to(tensor.detach(), named).requires_grad_()
        return _to(tensor, named)

    return convert


HANDLERS.update({one: _converter(one) for one in (torch.as_tensor, torch.asarray)})


@_handles(_Tensor.get_device, torch.get_device)
def _get_device(tensor: Any) -> int:
    gpu = gpu_of(tensor)
    return int(_Tensor.get_device(tensor) if gpu is None else gpu)


@_handles(torch.device)
def _named_device(*args: Any, **kwargs: Any) -> Any:
    """A bare number means the accelerator, which PyTorch's CPU build does not have."""
    is_number = len(args) == 1 and isinstance(args[0], int)
    return torch.device("cuda", *args) if is_number else torch.device(*args, **kwargs)


@_handles(torch._C._nn._parse_to)
def _parse_to(*args: Any, **kwargs: Any) -> Any:
    """`Module.to` reads its arguments with this."""
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (device_of(args[0]), *args[1:])
    return torch._C._nn._parse_to(*args, **kwargs)


@_handles(torch.Tensor.__repr__)
def _repr(tensor: Any, *, tensor_contents: Any = None) -> str:
    with on_host():
        text = str(torch.Tensor.__repr__(tensor, tensor_contents=tensor_contents))
    if (gpu := gpu_of(tensor)) is None:
        return text
    # The device is the first of what follows the elements.
    head, mark, tail = text.rpartition("]") if tensor.dim() else ("", "", text)
    cut = min(at for at in (tail.find(","), tail.rfind(")")) if at >= 0)
    return f"{head}{mark}{tail[:cut]}, device='cuda:{gpu}'{tail[cut:]}"


def pin(tensor: Any) -> None:
    setattr(storage_of(tensor), _PINNED, True)


@_handles(_Tensor.is_pinned)
def _is_pinned(tensor: Any, device: Any = None) -> bool:
    return hasattr(storage_of(tensor), _PINNED)


@_handles(_Tensor.pin_memory)
def _pin_memory(tensor: Any, device: Any = None) -> Any:
    if tensor.is_cuda:
        # The words are PyTorch's.
        raise RuntimeError(f"cannot pin '{_type(tensor)}' only dense CPU tensors can be pinned")
    if not _is_pinned(tensor):
        pin(tensor := tensor.clone())
    return tensor


@_handles(_Tensor.record_stream)
def _record_stream(tensor: Any, s: Any) -> None:
    """Nothing is in flight when a tensor is freed."""


@_handles(torch.Tensor.__deepcopy__)
def _deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    with on_host():
        copy = torch.Tensor.__deepcopy__(tensor, memo)
        for old, new in ((tensor, copy), (tensor.grad, copy.grad)):
            place(new, gpu_of(old))
    return copy
