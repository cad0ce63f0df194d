"""A pytest plugin that leaves out the PyTorch cases that are too large for a CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import pytest

MAX_ELEMENTS = 2**20


def _if_small(factory: Callable[..., Any], *args: Any, **options: Any) -> Any:
    shapes = [one for one in (*args, options.get("size")) if isinstance(one, tuple | list)]
    if math.prod(shapes[0] if shapes else args) > MAX_ELEMENTS:
        pytest.skip("left out: too large")
    return factory(*args, **options)


@pytest.fixture(autouse=True)
def _limit(monkeypatch: pytest.MonkeyPatch) -> None:
    import torch

    for name in ("rand", "randn", "randint", "zeros"):
        monkeypatch.setattr(torch, name, functools.partial(_if_small, getattr(torch, name)))
