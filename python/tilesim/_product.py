"""The tensor core's product, for the matmuls that a program does outside its own kernels."""

import numpy as np

from tilesim import _native
from tilesim._ctrl_c import CTRL_C
from tilesim._float_mode import keeping_subnormals
from tilesim._launch import Target

_STEP_BYTES = 32
"""What one instruction takes of each row."""


def product(target: Target, dtype: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a` times the transpose of `b`, in float32. Each is given as rows of bytes."""
    if lack := -a.shape[1] % _STEP_BYTES:
        a, b = (np.pad(side, ((0, 0), (0, lack))) for side in (a, b))
    sums = np.empty((len(a), len(b)), np.float32)
    operands, out = [a.ravel(), b.ravel()], sums.view(np.uint8).ravel()
    with keeping_subnormals():
        _native.product(target.name, dtype, operands, a.shape[1], out, CTRL_C.interrupt)
    return sums
