"""The CUDA runtime inside a block, for libraries that are built there and work on its tensors."""

import ctypes
import functools
import json
import pathlib
import threading
from collections.abc import Callable
from typing import Any

from tilesim import _native
from tilesim._call import Lent, call_site
from tilesim._ctrl_c import CTRL_C
from tilesim._cuda import toolkit
from tilesim._device import Device
from tilesim._findings import unsupported
from tilesim._launch import Array, Launch, Site
from tilesim._tally import count
from tilesim._triton.arguments import allocations

_bridges: dict[pathlib.Path, ctypes.CDLL] = {}
_open: list["Guest"] = []


class _Thread(threading.local):
    errors: list[Exception] | None = None
    """Those of the library's call in progress, if its return can raise them."""


_THREAD = _Thread()


class Guest:
    """Its first three methods are for `_native.Cuda`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._runtime: _native.Cuda | None = None

    def site(self) -> tuple[str, int]:
        site = call_site()
        return site.file, site.line

    def lend(self) -> tuple[str | None, list[tuple[str, Lent]], _native.Interrupt, object]:
        """What is unsupported, if anything; the tensors; Ctrl-C; and what keeps those alive."""
        if self._device.gpus.recording is not None:
            return "a CUDA C++ kernel under `torch.cuda.graph`", [], CTRL_C.interrupt, None
        views = list(allocations(self._device))
        return (
            None,
            [(json.dumps(vars(view.whole(name))), view.lent()) for name, view in views],
            CTRL_C.interrupt,
            views,
        )

    def tell(
        self, launched: tuple[str, str, bool] | None, outcome: tuple[str, _native.Kept | None]
    ) -> None:
        launch = launched and _read_launch(*launched[:2])
        kept, error = self._device.conclude(launch, *outcome)
        if launched and launch:
            self._device.note(launch, kept)
            count("repeated", launched[2])
        if isinstance(error, InterruptedError) or error is None:
            return
        if _THREAD.errors is None:
            self._device.errors.owe(error)
        else:
            _THREAD.errors.append(error)

    def settle(self) -> None:
        """The runtime does not see PyTorch's waits, so each return to Python counts as one."""
        if self._runtime is not None:
            self._runtime.synchronize()

    def __enter__(self) -> None:
        _open.append(self)
        # A library from an earlier block may be called in this one.
        if _bridges:
            self.home()

    def __exit__(self, *_: object) -> None:
        _open.pop()
        if self._runtime is not None:
            self._runtime.close()

    def home(self) -> pathlib.Path:
        """The `CUDA_HOME` to build a library with. That can be loaded from now on."""
        try:
            path = toolkit.home(self._device.target.name, is_guest=True)
        except toolkit.Refusal as refusal:
            raise unsupported(f"CUDA C++ here ({refusal})", call_site()) from None
        if not _bridges:
            _bridges[path] = _load_bridge(path)
        if self._runtime is None:
            gpus = self._device.target.name, self._device.gpus.count
            self._runtime = _native.Cuda(self._device.native, gpus, path / "real/ptxas", self)
        return path


def innermost() -> Guest:
    return _open[-1]


def raising[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A library's function, which now raises what its kernels were found to do."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _open:
            raise RuntimeError(
                "this extension was built inside tilesim.emulate, so call it inside such a block"
            )
        outer, _THREAD.errors = _THREAD.errors, (errors := list[Exception]())
        with _open[-1]._device.errors.raised_at_once():
            try:
                result = function(*args, **kwargs)
            except Exception:
                # The library has only passed on CUDA's error code.
                if not errors:
                    raise
            finally:
                _open[-1].settle()
                _THREAD.errors = outer
            if errors:
                raise errors[0]
        return result

    return call


def _load_bridge(home: pathlib.Path) -> ctypes.CDLL:
    bridge = ctypes.CDLL(str(home / "lib" / toolkit.BRIDGE), ctypes.RTLD_GLOBAL)
    own, names = ctypes.CDLL(_native.__file__), _native.cuda_functions()
    table = (ctypes.c_void_p * len(names)).in_dll(bridge, "tilesim_functions")
    table[:] = [ctypes.cast(own[name], ctypes.c_void_p) for name in names]
    return bridge


@functools.lru_cache(16)
def _shared(text: str) -> str:
    """The launches of one module keep one copy of it."""
    return text


def _read_launch(record: str, ptx: str) -> Launch:
    fields: dict[str, Any] = json.loads(record)
    outputs = (Array(**one | {"shape": tuple(one["shape"])}) for one in fields["outputs"])
    read: dict[str, Any] = {
        "module": _shared(ptx),
        "outputs": tuple(outputs),
        "call_site": Site(**fields["call_site"]),
    }
    empty: dict[str, Any] = dict.fromkeys(("inputs", "aliases", "mesh", "scratch"), ())
    return Launch(**fields | read | empty)
