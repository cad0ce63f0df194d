"""From a Triton kernel's arguments to the parameters of its PTX entry."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tilesim import _native
from tilesim._call import Call, Param, View, any_float, any_integer, tensor_map
from tilesim._findings import Unsupported

_HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
"""Where `tensormap.replace` and `CUtensorMapDataType` number element types differently."""
_TF32 = 11


def flatten(call: Call, kernel: Any, values: Sequence[Any]) -> list[Param]:
    maps = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())

    def params(name: str, kind: Any, value: Any) -> Iterator[Param]:
        if isinstance(kind, tuple):
            for number, (own, part) in enumerate(zip(kind, value, strict=True)):
                yield from params(f"{name}[{number}]", own, part)
        elif kind.startswith("tensordesc"):
            yield from _descriptor(call, name, value, next(maps, None))
        elif kind.startswith("*"):
            yield call.pointer(name, _view(name, value))
        elif kind in _HALVES:
            yield {"bytes": list(np.array(value, _HALVES[kind]).tobytes())}
        elif kind.startswith("f"):
            yield any_float(float(value))
        elif kind != "constexpr":
            yield any_integer(int(value))

    arguments = zip(kernel.src.signature.items(), values, strict=True)
    return [param for (name, kind), value in arguments for param in params(name, kind, value)]


def _descriptor(call: Call, name: str, descriptor: Any, layout: Any) -> Iterator[Param]:
    """The map, then the tensor's shape and strides."""
    if layout is None or layout["fp4_padded"] or layout.get("is_im2col"):
        raise Unsupported(f"tilesim does not support `{name}`: it is no plain tiled tensor map")
    rounds = getattr(descriptor, "round_f32_to_tf32", False)
    yield tensor_map(
        call.pointer(name, _view(name, descriptor.base)),
        descriptor.shape,
        [stride * layout["elem_size"] for stride in descriptor.strides[:-1]],
        layout["block_size"],
        swizzle=16 << layout["swizzle"],
        fill_nan=descriptor.padding == "nan",
        element_type=_TF32
        if rounds
        else _DRIVER_TYPES.get(layout["elem_type"], layout["elem_type"]),
    )
    yield from (any_integer(int(size)) for size in (*descriptor.shape, *descriptor.strides))


def _view(name: str, tensor: Any) -> View:
    """Of a PyTorch tensor, or of anything else that Triton takes for one."""
    if type(tensor).__name__ == "TensorWrapper":
        tensor = tensor.base
    if not all(hasattr(tensor, one) for one in ("data_ptr", "shape", "stride", "element_size")):
        raise TypeError(f"`{name}` must be a tensor, not {tensor!r}")
    if (device := str(getattr(tensor, "device", "cpu"))) != "cpu":
        raise ValueError(
            f"`{name}` is on {device}, but inside `emulate` tensors must be on the CPU"
        )
    address, width, shape = tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape)
    if hasattr(tensor, "untyped_storage"):
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    else:
        last = sum((n - 1) * step for n, step in zip(shape, tensor.stride(), strict=True))
        start, size = address, (last + 1) * width * all(shape)
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    is_whole = tuple(tensor.stride()) == dense and math.prod(shape) * width == size
    dtype = str(tensor.dtype).rpartition(".")[2]
    if not _native.is_known_dtype(dtype):
        dtype = f"uint{8 * width}"
    allocation = range(start, start + size)
    return View(address or start, dtype, width, shape if is_whole else None, allocation, tensor)
