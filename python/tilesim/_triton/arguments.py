"""From a Triton kernel's arguments to the parameters of its PTX entry.

Values are converted as the `extract` functions of Triton's `backends/nvidia/driver.c` do it.
"""

import contextlib
import ctypes
import functools
import math
import operator
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tilesim import _native
from tilesim._call import Call, Param, View, any_integer, call_site, tensor_map
from tilesim._device import Device
from tilesim._findings import unsupported

_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
"""Where `tensormap.replace` and `CUtensorMapDataType` number element types differently."""
_TF32 = 11
_NULL: Param = {"scratch_bytes": 0}


def flatten(call: Call, kernel: Any, values: Sequence[Any]) -> list[Param]:
    maps, params = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ()), list[Param]()
    torch = sys.modules.get("torch")
    # Each question to a tensor would pass through our mode for PyTorch's functions.
    with torch._C.DisableTorchFunction() if torch else contextlib.nullcontext():
        for (name, kind), value in zip(kernel.src.signature.items(), values, strict=True):
            # A kernel that was compiled from a file of IR has numbers for names.
            _add(params, call, maps, name if isinstance(name, str) else f"arg{name}", kind, value)
    return params


def _add(
    params: list[Param], call: Call, maps: Iterator[Any], name: str, kind: Any, value: Any
) -> None:
    """No closure: one that calls itself would keep the tensors until the next collection."""
    if isinstance(kind, tuple):
        for number, (own, part) in enumerate(zip(kind, value, strict=True)):
            _add(params, call, maps, f"{name}[{number}]", own, part)
    elif kind[0] == "*":
        params.append(pointer(call, name, value))
    elif kind[0] in "iu":
        params.append(_integer(name, kind, value))
    elif kind.startswith("tensordesc"):
        if (layout := next(maps, None)) is None:
            params.extend(_decomposed(call, name, value))
        else:
            params.extend(_descriptor(call, name, value, layout))
    elif kind == "nvTmaDesc":
        raise unsupported(f"`{name}`, a tensor map that is already encoded", call_site())
    elif kind != "constexpr":
        params.append({"bytes": list(_float(kind, value))})


def pointer(call: Call, name: str, value: Any) -> Param:
    if _has_extent(tensor := _unwrapped(value)):
        return call.pointer(name, _view(name, tensor)) if tensor.data_ptr() else _NULL
    if not (value is None or isinstance(value, int) or hasattr(value, "data_ptr")):
        # The words are Triton's.
        cause = "Pointer argument must be either uint64 or have data_ptr method"
        raise TypeError(f"{cause}: `{name}` is {value!r}")
    address = value.data_ptr() if hasattr(value, "data_ptr") else value
    # It leads somewhere only into another argument, or into a "cuda" tensor.
    return {"scalar": list(address.to_bytes(8, "little"))} if address else _NULL


def allocations(device: Device) -> Iterator[tuple[str, View]]:
    """Those of all "cuda" tensors, for a kernel that finds its pointers in memory."""
    for reference in device.gpus.storages.valuerefs():
        if (storage := reference()) is not None and (size := storage.nbytes()):
            whole = range(start := storage.data_ptr(), start + size)
            name = f"the tensor of {size} bytes at {start:#x}"
            yield name, View(start, "uint8", 1, None, whole, storage)


def _unwrapped(value: Any) -> Any:
    return value.base if type(value).__name__ == "TensorWrapper" else value


def is_cpu_tensor(value: Any) -> bool:
    """PyTorch's own C++ knows where the bytes of a "cuda" tensor are."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return bool(torch._C.TensorBase.is_cpu.__get__(value))
    return _has_extent(value) and str(getattr(value, "device", "cpu")) == "cpu"


def _has_extent(value: Any) -> bool:
    names = "data_ptr", "shape", "stride", "element_size"
    return hasattr(value, "untyped_storage") or all(hasattr(value, one) for one in names)


def _integer(name: str, kind: str, value: Any) -> Param:
    """It must fit a C `long`, and is then cut to its width without a word."""
    value, is_signed, bits = operator.index(value), kind[0] == "i", int(kind[1:])
    if not (-(2**63) <= value < 2**63 if is_signed else 0 <= value < 2**64):
        raise OverflowError(f"`{name}` is of type {kind}, and cannot be {value}")
    # The entry reads one byte of a boolean's four.
    return any_integer(value % 2 ** max(bits, 8))


def _float(kind: str, value: Any) -> bytes:
    double, single = ctypes.c_double(value), ctypes.c_float(value)
    match kind:
        case "fp64":
            return bytes(double)
        case "fp32" | "f32":
            return bytes(single)
        case "fp16":
            return struct.pack("<e", double.value)
        case "bf16":
            # Cut, not rounded.
            return bytes(single)[2:]
    raise RuntimeError(f"Unknown data type: {kind!r}")


def _descriptor(call: Call, name: str, descriptor: Any, layout: Any) -> Iterator[Param]:
    """The map, then the tensor's shape and strides."""
    if descriptor.strides[-1] != 1:
        raise AssertionError(f"the last stride of `{name}` must be 1")
    if not _has_extent(base := _unwrapped(descriptor.base)):
        raise TypeError(f"`{name}` must be a tensor, not {base!r}")
    rounds = getattr(descriptor, "round_f32_to_tf32", False)
    *outer, last = descriptor.shape
    lists = {}
    if layout.get("is_im2col"):
        lists = {
            "element_strides": descriptor.element_strides,
            "lower_corner": descriptor.pixel_box_lower_corner,
            "upper_corner": descriptor.pixel_box_upper_corner,
        }
    yield tensor_map(
        call.pointer(name, _view(name, base)),
        # The descriptor counts bytes, and the map its 4-bit elements.
        [*outer, 2 * last if layout.get("fp4_padded") else last],
        [stride * layout["elem_size"] for stride in descriptor.strides[:-1]],
        layout["block_size"],
        swizzle=16 << layout["swizzle"],
        fill_nan=descriptor.padding == "nan",
        element_type=_TF32
        if rounds
        else _DRIVER_TYPES.get(layout["elem_type"], layout["elem_type"]),
        **{
            key: [int(one) for one in values] for key, values in lists.items() if values is not None
        },
    )
    yield from (_integer(name, "i32", size) for size in descriptor.shape)
    yield from (_integer(name, "i64", stride) for stride in descriptor.strides)


def _decomposed(call: Call, name: str, descriptor: Any) -> Iterator[Param]:
    """For a chip without TMA, the compiler takes a pointer and the map's fields in its place."""
    yield pointer(call, name, descriptor.base)
    yield from (_integer(name, "i64", one) for one in (*descriptor.shape, *descriptor.strides))
    yield _integer(name, "u1", descriptor.padding == "nan")
    if hasattr(descriptor, "round_f32_to_tf32"):
        yield _integer(name, "u1", descriptor.round_f32_to_tf32)
    yield from (_integer(name, "i32", size) for size in descriptor.shape)
    yield from (_integer(name, "i64", stride) for stride in descriptor.strides)


def _view(name: str, tensor: Any) -> View:
    """Of a PyTorch tensor, or of anything else that Triton takes for one."""
    if not is_cpu_tensor(tensor):
        raise ValueError(
            f"`{name}` is on {tensor.device}, but inside `emulate` tensors must be on the CPU"
        )
    address, width = tensor.data_ptr(), tensor.element_size()
    shape, strides = tuple(tensor.shape), tuple(tensor.stride())
    if hasattr(tensor, "untyped_storage"):
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
    else:
        last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        start, size = address, (last + 1) * width * all(shape)
    dtype, dense_bytes = _layout(tensor.dtype, width, shape, strides)
    whole = shape if dense_bytes == size else None
    return View(address or start, dtype, width, whole, range(start, start + size), tensor)


@functools.lru_cache(1024)
def _layout(
    dtype: Any, width: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[str, int | None]:
    """Our name of the type, and the tensor's bytes if its rows are dense."""
    dtype = str(dtype).rpartition(".")[2]
    is_dense = strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    known = dtype if _native.is_known_dtype(dtype) else f"uint{8 * width}"
    return known, math.prod(shape) * width if is_dense else None
