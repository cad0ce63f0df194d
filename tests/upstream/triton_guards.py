"""Answers what Triton's tests ask of `torch.cuda`, and gives them CPU tensors for `cuda` ones."""

import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
import triton  # noqa: F401  Before pytest puts the checkout, which has no compiler, on the path.

from tilesim._launch import Target


class _OnTheCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Some tests name `cuda` whatever `--device` says."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0].clone()
        named = {name: _moved(value) for name, value in (kwargs or {}).items()}
        return function(*map(_moved, args), **named)


def _moved(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


def report_as_device(target: Target) -> None:
    """For the rest of the process. Triton's own driver is left to `tilesim.emulate`."""
    major, minor = map(int, target.device["compute_capability"].split("."))
    properties = types.SimpleNamespace(
        major=major, minor=minor, multi_processor_count=target.device["core_count"]
    )
    vars(torch.cuda).update(
        get_device_capability=lambda *_: (major, minor),
        get_device_properties=lambda *_: properties,
        get_device_name=lambda *_: target.name,
        synchronize=lambda *_: None,
    )
    _OnTheCpu().__enter__()
    # Older tests, and those of Triton-to-tile-IR, import what the wheel does not have.
    utilities = vars(importlib.import_module("triton._internal_testing"))
    utilities.setdefault("is_tileir", lambda: False)
    utilities.setdefault("get_arch", lambda: str(10 * major + minor))
