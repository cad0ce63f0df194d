"""Everyday Triton kernels, each with the same sum in plain float32 PyTorch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Case:
    launch: Callable[[], object]
    reference: Callable[[], Any]
    operands: tuple[Any, ...]
    """The last is the output."""


@triton.jit  # type: ignore[untyped-decorator]
def _add(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit  # type: ignore[untyped-decorator]
def _softmax(x: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + column
    row = tl.load(x + at, column < n, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), column < n)


@triton.jit  # type: ignore[untyped-decorator]
def _column_sums(x: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * N + tl.arange(0, N)[None, :])
    tl.atomic_add(out + tl.arange(0, N), tl.sum(tile, 0))


@triton.jit  # type: ignore[untyped-decorator]
def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, N, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * N + k[None, :])
        total = tl.dot(left, tl.load(b + k[:, None] * N + columns[None, :]), total)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


def add(scale: int = 1, n: int = 1 << 22) -> Case:
    x, y, out = torch.randn(n := n * scale), torch.randn(n), torch.zeros(n)
    return Case(lambda: _add[(n // 1024,)](x, y, out, n, 1024), lambda: x + y, (x, y, out))


def small_view(scale: int = 1) -> Case:
    """A launch on 1,024 elements of a 256 MiB cache."""
    x, out = torch.zeros(scale << 26)[:1024], torch.ones(1024)
    return Case(lambda: _add[(1,)](x, x, out, 1024, 1024), lambda: x + x, (x, out))


def softmax(scale: int = 1) -> Case:
    x, out = torch.randn(2048 * scale, 1000), torch.zeros(2048 * scale, 1000)
    return Case(lambda: _softmax[(len(x),)](x, out, 1000, 1024), lambda: x.softmax(1), (x, out))


def column_sums(scale: int = 1) -> Case:
    x, out = torch.randn(16384 * scale, 128), torch.zeros(128)
    launch = lambda: _column_sums[(len(x) // 32,)](x, out.zero_(), 32, 128)
    return Case(launch, lambda: x.sum(0), (x, out))


def matmul(scale: int = 1) -> Case:
    a, b = torch.randn(1024 * scale, 1024).half(), torch.randn(1024, 1024).half()
    out, wide = torch.zeros(len(a), 1024), (a.float(), b.float())
    launch = lambda: _matmul[(len(a) // 128, 8)](a, b, out, 1024, 128, 64)
    return Case(launch, lambda: wide[0] @ wide[1], (a, b, out))


CASES: dict[str, tuple[str, Callable[[int], Case]]] = {
    "tiny_launch": ("h100", lambda scale: add(scale, 1024)),
    "small_view": ("h100", small_view),
    "add": ("h100", add),
    "softmax": ("h100", softmax),
    "column_sums": ("h100", column_sums),
    "hopper_matmul": ("h100", matmul),
    "blackwell_matmul": ("b200", matmul),
}
