"""Runs a PTX entry on NumPy arrays."""

import dataclasses
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilesim._arguments import whole_number
from tilesim._call import Call, Param, View, any_float, any_integer, tensor_map
from tilesim._run import Run, emulate

_NAMED_SCALARS = {"int32": "s32", "uint32": "u32", "int64": "s64", "uint64": "u64"}


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A tiled `CUtensorMap` of an array, which may be a strided view. It is passed by value."""

    array: np.ndarray
    """Its last axis must be contiguous, and no stride negative. Stores change it in place."""
    box: Sequence[int]
    """The elements that one copy moves along each axis, in the order of the array's axes."""
    swizzle: int = 0
    """In bytes: 32, 64 or 128. Both 0 and 16 are none."""
    fill_nan: bool = False
    """Whether a load fills what lies outside the array with NaN, in place of zeros."""


def run_ptx(
    ptx: str | os.PathLike[str],
    target: str,
    *,
    entry: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Iterable[Any] = (),
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    **options: Any,
) -> Run:
    """Runs one kernel, which changes its arrays in place, and returns its findings and its launch.

    Args:
      ptx: A module's text, or a `pathlib.Path` to it.
      target: A GPU, as for `emulate`.
      entry: The kernel's name.
      grid, block, cluster: Up to three sizes each, x first.
      args: For each parameter, an array for a pointer, a `TensorMap`, a number, `None` for a
        null pointer, or `bytes` for a struct.
      shared_bytes: Of dynamic shared memory.
      **options: As for `emulate`.
    """
    run, call = emulate(target, **options), Call()
    record = {
        "entry": entry,
        "grid": _sizes("grid", grid),
        "block": _sizes("block", block),
        "cluster": None if cluster is None else _sizes("cluster", cluster),
        "shared_bytes": whole_number("shared_bytes", shared_bytes, range(2**32)),
        "params": [_param(call, f"arg{number}", one) for number, one in enumerate(args)],
        "file": None if isinstance(ptx, str) else os.fspath(ptx),
    }
    if isinstance(ptx, str) and ptx.endswith(".ptx") and "\n" not in ptx:
        raise TypeError(f"ptx must be the text or a path, as in pathlib.Path({ptx!r})")
    module = ptx if isinstance(ptx, str) else pathlib.Path(ptx).read_text(errors="replace")
    call.run(run.target, module, record, run._launch_alone)
    return run


def _sizes(name: str, sizes: object) -> list[int]:
    parts = sizes if isinstance(sizes, Iterable) else [sizes]
    return [whole_number(f"each size of {name}", part, range(1, 2**32)) for part in parts]


def _param(call: Call, name: str, value: object) -> Param:
    match value:
        case np.ndarray():
            return call.pointer(name, _view(name, value))
        case TensorMap(array, box, swizzle, fill_nan):
            if array.ndim == 0 or array.strides[-1] != array.itemsize or min(array.strides) < 0:
                raise ValueError(f"the tensor map {name} needs contiguous rows in ascending order")
            base = call.pointer(name, _view(name, array))
            strides = array.strides[:-1]
            return tensor_map(base, array.shape, strides, box, swizzle=swizzle, fill_nan=fill_nan)
        case np.integer() if value.dtype.name in _NAMED_SCALARS:
            return {_NAMED_SCALARS[value.dtype.name]: int(value)}
        case np.generic() | bytes():
            return {"bytes": list(value if isinstance(value, bytes) else value.tobytes())}
        case int():
            return any_integer(whole_number(name, int(value), range(-(2**63), 2**64)))
        case float():
            return any_float(value)
        case None:
            return {"scratch_bytes": 0}
    raise TypeError(f"{name} must be a NumPy array, a TensorMap, a number or bytes, not {value!r}")


def _view(name: str, array: np.ndarray) -> View:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if array.dtype.hasobject or root.dtype.hasobject or not array.dtype.isnative:
        dtype = root.dtype if root.dtype.hasobject else array.dtype
        raise TypeError(f"{name} has elements of {dtype}, which no kernel can read")
    if not (root.flags.c_contiguous or root.flags.f_contiguous):
        # Whatever lies in its gaps is not the caller's to lend.
        raise ValueError(f"{name} is not a part of a contiguous NumPy array")
    whole = range(*np.lib.array_utils.byte_bounds(root)) if root.size else range(0)
    address = array.ctypes.data if root.size else 0
    # Records and narrow types go as their bytes.
    is_plain = array.dtype.kind in "biuf" or array.dtype.name.startswith(("bfloat16", "float8"))
    if not is_plain:
        return View(address, "uint8", 1, None, whole, root, array.flags.writeable)
    shape = array.shape if array.flags.c_contiguous and array.nbytes == len(whole) else None
    return View(
        address, array.dtype.name, array.itemsize, shape, whole, root, array.flags.writeable
    )
