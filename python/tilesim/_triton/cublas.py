"""Triton's wrapper of cuBLASLt, which its tutorials and tests take as their reference.

Like PyTorch's own operators it is not checked. For 8-bit floats it asks cuBLAS for fast
accumulation, which leaves the whole sum to the tensor core.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton._C.libtriton import nvidia

from tilesim._device import Device
from tilesim._launch import Target
from tilesim._product import product

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def patches(device: Device) -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield mock.patch.object(CublasLt, "target", device.target, create=True)
    yield mock.patch.object(nvidia.cublas, "CublasLt", CublasLt)


class CublasLt:
    """Each `b` has a row for each column of the result."""

    target: Target

    def __init__(self, workspace: Any) -> None:
        self._target = self.target

    def matmul(self, a: Any, b: Any, c: Any) -> None:
        c.detach().copy_(_product(self._target, a, b, c))

    def gemm(self, a: Any, b: Any, c: Any, d: Any, alpha: float, beta: float) -> None:
        sums = alpha * _product(self._target, a, b, d)
        d.detach().copy_(sums + beta * c.detach().float() if beta else sums)

    def block_scaled_matmul_mxfp8(self, a: Any, b: Any, c: Any, a_scale: Any, b_scale: Any) -> None:
        import torch

        a_scale, b_scale = (one.view(torch.float8_e8m0fnu) for one in (a_scale, b_scale))
        self.matmul(_scaled(a, a_scale, 32), _scaled(b, b_scale, 32), c)

    def block_scaled_matmul_nvfp4(self, a: Any, b: Any, c: Any, a_scale: Any, b_scale: Any) -> None:
        import torch

        values = a.new_tensor([*_E2M1, *(-one for one in _E2M1)], dtype=torch.float32)
        pairs = torch.cartesian_prod(values, values).flip(1)
        a, b = (
            _scaled(pairs[side.int()].flatten(1), scale.view(torch.float8_e4m3fn), 16)
            for side, scale in ((a, a_scale), (b, b_scale))
        )
        self.matmul(a, b, c)


def _product(target: Target, a: Any, b: Any, result: Any) -> Any:
    if a.dtype != b.dtype:
        raise RuntimeError(f"Data types do not match: A={a.dtype}, B={b.dtype}")
    if a.dim() != 2 or b.shape[1:] != a.shape[1:] or result.shape != (len(a), len(b)):
        shapes = ", ".join(str(list(one.shape)) for one in (a, b, result))
        raise RuntimeError(f"Matrix dimensions do not match: {shapes}. B must be transposed")
    a, b = _as_stored(a), _as_stored(b)
    if a.element_size() <= 2 and a.numel() and b.numel():
        return _on_tensor_cores(target, a, b)
    return a.float() @ b.float().T


def _on_tensor_cores(target: Target, a: Any, b: Any) -> Any:
    import torch

    sides = [side.view(torch.uint8).cpu().numpy() for side in (a, b)]
    sums = product(target, str(a.dtype).removeprefix("torch."), *sides)
    return torch.from_numpy(sums).to(a.device)


def _as_stored(matrix: Any) -> Any:
    """The wrapper passes a pointer and a shape, and no strides."""
    return matrix.detach().as_strided(matrix.shape, (matrix.shape[1], 1))


def _scaled(matrix: Any, scales: Any, block: int) -> Any:
    """The scales come in tiles of 128 rows and 4 columns (cuBLAS, "1D Block Scaling Factors")."""
    rows, columns = matrix.shape
    across = -(-columns // (4 * block))
    tiles = scales.float().reshape(-1, across, 32, 4, 4)
    plain = tiles.permute(0, 3, 2, 1, 4).reshape(-1, 4 * across)
    return matrix.float() * plain.repeat_interleave(block, 1)[:rows, :columns]
