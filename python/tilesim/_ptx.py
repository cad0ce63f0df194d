"""Loads PTX modules, and launches their entries on NumPy arrays."""

import collections
import ctypes
import os
import pathlib
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import ml_dtypes  # noqa: F401  So that NumPy knows `bfloat16` by name.
import numpy as np

from tilesim import _native
from tilesim._arguments import whole_number
from tilesim._call import Call, Param, View, any_float, any_integer, load
from tilesim._launch import Producer
from tilesim._run import Run, emulate
from tilesim._tensor_map import TensorMap

_NAMED_SCALARS = {"int32": "s32", "uint32": "u32", "int64": "s64", "uint64": "u64"}


class Module:
    """A PTX module on a GPU. Its variables keep their values from one launch to the next."""

    def __init__(
        self,
        ptx: str | os.PathLike[str],
        target: str,
        producer: Producer | None,
        options: dict[str, Any],
    ) -> None:
        if isinstance(ptx, str) and ptx.endswith(".ptx") and "\n" not in ptx:
            raise TypeError(f"ptx must be the text or a path, as in pathlib.Path({ptx!r})")
        # Each launch reads them again.
        lists: dict[str, Any] = {k: list(v) for k, v in options.items() if isinstance(v, Iterator)}
        self._target, self._options = target, options | lists
        self._producer = _checked(producer)
        self._file = None if isinstance(ptx, str) else os.fspath(ptx)
        text = ptx if isinstance(ptx, str) else _native.decode(pathlib.Path(ptx).read_bytes())
        self._loaded = load(emulate(target, **self._options)._device, text, self._file)
        self._given = weakref.WeakValueDictionary[tuple[int, str], np.ndarray]()
        self.variables: Mapping[str, np.ndarray] = _variables(self._loaded[1])
        """The global and constant variables, as flat arrays that share their memory."""

    def launch(
        self,
        entry: str,
        *,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Iterable[Any] = (),
        shared_bytes: int = 0,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool = False,
        producer: Producer | None = None,
        **options: Any,
    ) -> Run:
        """Runs one kernel, as `run_ptx` does. `producer` and `options` replace `load_ptx`'s."""
        if not isinstance(cooperative, bool):
            raise TypeError(f"cooperative must be True or False, not {cooperative!r}")
        run = emulate(self._target, **self._options | options)
        call = Call(_checked(producer) or self._producer)
        record = {
            "entry": entry,
            "grid": _sizes("grid", grid),
            "block": _sizes("block", block),
            "cluster": None if cluster is None else _sizes("cluster", cluster),
            "shared_bytes": whole_number("shared_bytes", shared_bytes, range(2**32)),
            "params": [_param(call, f"arg{number}", one) for number, one in enumerate(args)],
            "file": self._file,
            "cooperative": cooperative,
        }
        for _, view in call.buffers.values():
            if (
                isinstance(view.owner, np.ndarray)
                and view.is_writable == view.owner.flags.writeable
            ):
                self._given.setdefault((id(view.owner), entry), view.owner)
        return run._alone(lambda device: call.run(device, self._loaded, record, self._earlier))

    def _earlier(self) -> Iterator[tuple[str, View]]:
        """A launch may have stored a pointer to any array that the module was given."""
        for (_, entry), array in list(self._given.items()):
            name = f"an array that was given to `{entry}`"
            yield name, _view(name, array)


def _checked(producer: Producer | None) -> Producer | None:
    known = get_args(Producer.__value__)
    if producer is not None and producer not in known:
        raise ValueError(f"producer must be one of {', '.join(known)}, not {producer!r}")
    return producer


def _variables(module: _native.Module) -> Mapping[str, np.ndarray]:
    """By symbol, and by the name in C++ where only one has that."""
    by_symbol, by_name = {}, collections.defaultdict(list)
    for symbol, name, dtype, address, size in module.variables():
        memory = (ctypes.c_char * size).from_address(address or 1)
        vars(memory)["owner"] = module
        by_symbol[symbol] = np.frombuffer(memoryview(memory), dtype)
        by_name[name].append(by_symbol[symbol])
    unique = {name: arrays[0] for name, arrays in by_name.items() if len(arrays) == 1}
    return types.MappingProxyType(unique | by_symbol)


def load_ptx(
    ptx: str | os.PathLike[str], target: str, *, producer: Producer | None = None, **options: Any
) -> Module:
    """Loads a module, from its text or a `pathlib.Path`. The rest is as for `run_ptx`."""
    return Module(ptx, target, producer, options)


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
    cooperative: bool = False,
    producer: Producer | None = None,
    **options: Any,
) -> Run:
    """Runs one kernel, which changes its arrays in place, and returns its findings and its launch.

    Args:
      ptx: A module's text, or a `pathlib.Path` to it.
      target: A GPU, as for `emulate`.
      entry: The kernel's name.
      grid, block, cluster: Up to three sizes each, x first.
      args: For each parameter, an array for a pointer, a `TensorMap`, a number, `None` for a
        null pointer, or a tuple of those or `bytes` for a struct.
      shared_bytes: The size of the dynamic shared memory.
      cooperative: Whether all blocks must be resident at once. A grid that cannot be is refused.
      producer: The compiler that built the module, which decides the tolerated patterns and the
        suggested fixes. By default it is "triton" if the module looks like Triton's, else "cuda".
      **options: As for `emulate`.
    """
    shape: dict[str, Any] = {"grid": grid, "block": block, "cluster": cluster}
    module = load_ptx(ptx, target, producer=producer, **options)
    return module.launch(
        entry, args=args, shared_bytes=shared_bytes, cooperative=cooperative, **shape
    )


def _sizes(name: str, sizes: object) -> list[int]:
    parts = sizes if isinstance(sizes, Iterable) else [sizes]
    return [whole_number(f"each size of {name}", part, range(1, 2**32)) for part in parts]


def _param(call: Call, name: str, value: object) -> Param:
    match value:
        case np.ndarray():
            return call.pointer(name, _view(name, value))
        case TensorMap():
            return value._param(name, call.pointer(name, _view(name, value.array)))
        case np.integer() if value.dtype.name in _NAMED_SCALARS:
            return {_NAMED_SCALARS[value.dtype.name]: int(value)}
        case tuple():
            return {"struct": [_param(call, f"{name}[{at}]", one) for at, one in enumerate(value)]}
        case np.generic() if not isinstance(value, np.flexible):
            return {"scalar": list(value.tobytes())}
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
