"""Makes JAX's CPU client stand for the target's, and gives the name "cpu" to a second one.

Only what a program is told changes. JAX lowers for a client's `_raw_platform`, which stays "cpu".
JAX's search for libtpu and for a cloud's metadata host goes by the hardware, and is never set off.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.extend.backend

from tilesim._jax.private import bridge, dispatch, mlir, xla_client
from tilesim._launch import Target

type Patch = contextlib.AbstractContextManager[Any]

CUDA_VERSION = 13000

# Taken once, so that an inner block never wraps the outer block's patches.
_started = bridge.backends
_canonicalize = bridge.canonicalize_platform
_lowering_backend = mlir.ModuleContext.get_backend
_CLIENT = dict(vars(xla_client.Client))
_hosts: dict[Any, Any] = {}
"""The second client of JAX's own. It outlives the block, as the arrays on it may."""
_starting = threading.RLock()


def is_chip(client: Any) -> bool:
    return client is not None and client is bridge._backends.get("cpu")


def is_host(client: Any) -> bool:
    return client in _hosts.values()


def clients() -> list[Any]:
    """Those on which a kernel may have run."""
    chip = _started()["cpu"]
    return [chip, _hosts[chip]] if chip in _hosts else [chip]


def lowering_platform(target: Target) -> str:
    return "cuda" if target.family == "GPU" else "tpu"


class Backends:
    def __init__(self, target: Target, count: int | None) -> None:
        self._target, self._count = target, count
        self._platform, self._name = target.family.lower(), lowering_platform(target)

    def patches(self) -> Iterator[Patch]:
        # The count may be meant for PyTorch alone, so beside it only a use of JAX fails.
        is_shared = self._target.family == "GPU" and "torch" in sys.modules
        if self._count and bridge.backends_are_initialized() and not is_shared:
            self._chip()
        yield mock.patch.multiple(
            bridge,
            backends=self._all,
            _get_backend_uncached=self._named,
            canonicalize_platform=self._canonical,
        )
        yield mock.patch.object(jax.extend.backend, "backends", _backends)
        version = (
            f"cuda {CUDA_VERSION}" if self._name == "cuda" else self._target.device["device_kind"]
        )
        yield mock.patch.multiple(
            xla_client.Client,
            platform=_fact("platform", self._platform),
            platform_version=_fact("platform_version", f"tilesim\n{version}"),
            devices=self._limited("devices"),
            local_devices=self._limited("local_devices"),
            device_count=lambda client: len(client.devices()),
            local_device_count=lambda client: len(client.local_devices()),
        )
        yield mock.patch.object(mlir.ModuleContext, "get_backend", _backend_of_module)
        # JAX packs many arguments into a tuple for a TPU, and the CPU's runtime takes none.
        yield mock.patch.object(dispatch, "should_tuple_args", lambda *_: False)

    def _limited(self, method: str) -> Callable[[Any], list[Any]]:
        return lambda client: _CLIENT[method](client)[: self._count if is_chip(client) else None]

    def _canonical(self, platform: str) -> str:
        return self._name if platform == self._platform else _canonicalize(platform)

    def _all(self) -> dict[str, Any]:
        return {"cpu": self._host(), self._name: self._chip()}

    def _named(self, platform: Any = None) -> Any:
        if platform is not None and not isinstance(platform, str):
            return platform
        if not platform or platform in (self._platform, self._name):
            return self._chip()
        if platform == "cpu":
            return self._host()
        raise RuntimeError(
            f"Unknown backend {platform}. Available backends are {['cpu', self._name]}, "
            f"since tilesim is emulating {self._target.name}."
        )

    def _chip(self) -> Any:
        with _starting:
            if not bridge.backends_are_initialized():
                self._start()
        if (chip := _started().get("cpu")) is None:
            raise RuntimeError("tilesim needs JAX's CPU backend; add `cpu` to JAX_PLATFORMS")
        if (started := len(_CLIENT["local_devices"](chip))) < (self._count or 1):
            raise RuntimeError(
                f"tilesim was asked for {self._count} devices, but JAX has already started with "
                f"{started}. Open the block before JAX's first computation, or set "
                f"JAX_NUM_CPU_DEVICES={self._count}."
            )
        return chip

    def _start(self) -> None:
        """As late as JAX would, since the program may configure it first."""
        if self._count and bridge.num_cpu_devices.value < self._count:
            jax.config.update("jax_num_cpu_devices", self._count)
        # A program may insist on the chip, whose runtime JAX would then look for.
        asked = jax.config.values["jax_platforms"]
        jax.config.update("jax_platforms", asked and "cpu")
        try:
            _started()
        finally:
            jax.config.update("jax_platforms", asked)

    def _host(self) -> Any:
        with _starting:
            if (chip := self._chip()) not in _hosts:
                _hosts.clear()
                count = len(_CLIENT["local_devices"](chip))
                _hosts[chip] = xla_client.make_cpu_client(num_devices=count)
            return _hosts[chip]


@functools.wraps(_started)
def _backends() -> Any:
    """A program that imports it by name keeps it after the block."""
    return bridge.backends()


def _fact(name: str, value: str) -> property:
    return property(lambda client: value if is_chip(client) else _CLIENT[name].__get__(client))


def _backend_of_module(context: Any, optional: bool = False) -> Any:
    if is_chip(context.backend) and tuple(context.platforms) == ("cpu",):
        return context.backend
    return _lowering_backend(context, optional)
