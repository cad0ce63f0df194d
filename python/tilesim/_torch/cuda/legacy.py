"""`torch.cuda.FloatTensor` and its relatives, whose constructors would start the driver."""

import functools
from typing import Any
from unittest import mock

import torch

from tilesim._torch.cuda.answers import Patches, answering, own
from tilesim._torch.cuda.refusals import refuse
from tilesim._torch.placement import innermost

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if innermost() is None:
            return cls.real(*args, **kwargs)
        device = kwargs.pop("device", None)
        on_host = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        return getattr(torch, cls.__name__)(*on_host, **kwargs).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == f"torch.cuda.{cls.__name__}"

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


@functools.cache
def _stand_in(name: str) -> type:
    return _TensorType(name, (), {"__module__": "torch.cuda", "real": getattr(torch.cuda, name)})


def _set_default_type(kind: Any) -> None:
    if kind.is_cuda:
        refuse("a default tensor type on the GPU", "`torch.set_default_device` works")
    own(torch._C, "_set_default_tensor_type")(kind)


def patches() -> Patches:
    stand_ins: dict[str, Any] = {f"{kind}Tensor": _stand_in(f"{kind}Tensor") for kind in _KINDS}
    yield mock.patch.multiple(torch.cuda, **stand_ins)
    yield answering(torch._C, _set_default_tensor_type=_set_default_type)
