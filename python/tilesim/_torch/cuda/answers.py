"""Replaces PyTorch's functions and the members of its classes for the length of a block."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tilesim._torch.refusals import refusal

type Patch = contextlib.AbstractContextManager[Any]
type Patches = Iterator[Patch]

_answers: dict[tuple[object, str], Callable[..., Any]] = {}
_allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)(
    ("PyType_GenericAlloc", ctypes.pythonapi)
)


@contextlib.contextmanager
def answering(module: object, /, **answers: Callable[..., Any]) -> Iterator[None]:
    """A name that is imported meanwhile is PyTorch's own again later, and ours in a later block."""
    forwarders: dict[str, Any] = {name: _forwarder(module, name) for name in answers}
    with (
        mock.patch.dict(_answers, {(module, name): answer for name, answer in answers.items()}),
        mock.patch.multiple(module, create=True, **forwarders),
    ):
        yield


def own(module: object, name: str) -> Any:
    """PyTorch's own function, whether or not it is replaced."""
    return vars(_forwarder(module, name))["own"]


@functools.cache
def _forwarder(module: object, name: str) -> Callable[..., Any]:
    def absent(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"this build of PyTorch has no {name} outside tilesim.emulate")

    original = getattr(module, name, absent)

    @functools.wraps(original, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return _answers.get((module, name), original)(*args, **kwargs)

    vars(forward)["own"] = original
    return forward


def behaving_as(model: type, real: type) -> Patch:
    """The class stays the same object, for `isinstance`, subclasses and earlier imports."""
    of_any_class = ("__module__", "__dict__", "__weakref__", "__doc__", "__annotations__")
    members = {name: member for name, member in vars(model).items() if name not in of_any_class}
    patch: Patch = mock.patch.multiple(real, create=True, **members)
    return patch


def standing_for(model: type, real: type) -> Patch:
    """For a class of pybind11, which has no instance without a call of its C++ constructor."""

    def refuse(_: object, name: str) -> Any:
        if not hasattr(real, name):
            raise AttributeError(name)
        raise refusal(f"torch.cuda.{real.__name__}.{name}")

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not real:
            raise refusal(f"subclasses of torch.cuda.{real.__name__}")
        return stand_in(*args, **kwargs)

    members = {"__class__": property(lambda _: real), "__getattr__": refuse}
    stand_in = type(real.__name__, (model,), members)
    return mock.patch.object(real, "__new__", staticmethod(new))


def blank(cls: type) -> Any:
    """An instance made without its C++ constructor, which would call the driver.

    Its C++ part is zeros: the CPU's default stream, or an event that was never recorded.
    """
    return _allocate(cls, 0)


def always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


nothing = always(None)
