"""Each GPU's random numbers. The state is a seed and an offset, as there. The numbers differ."""

import contextlib
import functools
import hashlib
import secrets
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self
from unittest import mock

import torch

from tilesim._device import Device
from tilesim._gpus import Gpus
from tilesim._torch.placement import Patch, gpu_named, innermost
from tilesim._torch.tensors import device_of

_Base: Any = torch._C.Generator
_STATE = struct.Struct("<Qq")
_DEFAULT_SEED = 67280421310721
"""`default_rng_seed_val` in PyTorch's `c10/core/GeneratorImpl.h`."""
_drawing = threading.RLock()
_generators: weakref.WeakValueDictionary[int, "_GpuGenerator"] = weakref.WeakValueDictionary()
"""By their C++ object, which PyTorch 2.13 and older wrap anew for an operator."""


class _GpuGenerator(_Base):  # type: ignore[misc]
    """A CPU generator that is seeded anew for each operator."""

    def __new__(cls, gpu: int, seed: int) -> Any:
        return super().__new__(cls)

    def __init__(self, gpu: int, seed: int) -> None:
        self.gpu, _generators[self._cdata] = gpu, self
        self.manual_seed(seed)

    @property
    def device(self) -> Any:
        return device_of(self.gpu) if innermost() else super().device

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def initial_seed(self) -> int:
        return int(self._seed)

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        if offset % 4:
            # The words are PyTorch's.
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset
        return self

    def get_state(self) -> Any:
        state = bytearray(_STATE.pack(self._seed, self._offset))
        return torch.frombuffer(state, dtype=torch.uint8).clone()

    def set_state(self, state: Any) -> Self:
        if state.numel() != _STATE.size:
            # The words are PyTorch's.
            raise RuntimeError("RNG state is wrong size")
        with torch.utils._python_dispatch._disable_current_modes():
            seed, offset = _STATE.unpack(bytes(state.tolist()))
        return self.manual_seed(seed).set_offset(offset)

    def clone_state(self) -> "_GpuGenerator":
        return _GpuGenerator(self.gpu, self._seed).set_offset(self._offset)

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, other: "_GpuGenerator") -> Self:
        return self.manual_seed(other._seed).set_offset(other._offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return _GpuGenerator, (self.gpu, self._seed), (self._offset,)

    def __setstate__(self, state: tuple[int]) -> None:
        self.set_offset(*state)

    def next_seed(self) -> int:
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=8).digest()
        self._offset += 4
        return int.from_bytes(digest)


class _AnyGenerator(type(_Base)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Base)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _Base)


class Generator(_Base, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Stands for `torch.Generator`, whose constructor would ask the driver."""

    def __new__(cls, device: Any = "cpu") -> Any:
        gpu = gpu_named(device) if innermost() else None
        if gpu is not None:
            return _GpuGenerator(gpu, _DEFAULT_SEED)
        return _Base(device) if cls is Generator else super().__new__(cls, device)


class _Defaults(Sequence[_GpuGenerator]):
    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        # A program may have called `torch.manual_seed` before the block.
        self.seed = torch.default_generator.initial_seed()
        self._made = functools.cache(lambda gpu: _GpuGenerator(gpu, self.seed))

    def __len__(self) -> int:
        return self._gpus.count

    def __getitem__(self, gpu: Any) -> Any:
        return self._made(range(len(self))[gpu])

    def seed_all(self, seed: int) -> None:
        """Also of the GPUs that the program has yet to name."""
        self.seed = int(seed)
        for generator in self:
            generator.manual_seed(self.seed)


def patches(device: Device) -> Iterator[Patch]:
    defaults, gpus = _Defaults(device.gpus), device.gpus
    yield mock.patch.object(torch, "Generator", Generator)
    yield mock.patch.object(torch.cuda, "default_generators", defaults)

    def at_once(call: Callable[[], None], seed_all: bool = False, **_: bool) -> None:
        call()
        if seed_all:
            defaults.seed_all(defaults[0].initial_seed())

    yield mock.patch.multiple(
        torch.cuda.random,
        _lazy_call=at_once,
        _lazy_init=lambda: None,
        current_device=lambda: gpus.current,
        device_count=lambda: gpus.count,
    )


@contextlib.contextmanager
def drawing(given: Any, gpu: int | None) -> Iterator[None]:
    """Goes around a random operator, whose `generator` argument is `given`."""
    if given is not None and (ours := _generators.get(given._cdata)) is not None:
        _Base.manual_seed(ours, ours.next_seed())
    if given is not None or gpu is None:
        yield
        return
    # Some operators, such as dropout, take no generator.
    with _drawing:
        host = torch.default_generator.get_state()
        torch.default_generator.manual_seed(torch.cuda.default_generators[gpu].next_seed())
        try:
            yield
        finally:
            torch.default_generator.set_state(host)
