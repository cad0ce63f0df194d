"""Triton kernels for the tests, and tensors for them that need no PyTorch."""

import types

import numpy as np
import triton
import triton.language as tl


class Tensor:
    """A NumPy array, with what Triton asks of a tensor."""

    def __init__(self, array):
        self.array, self.shape = np.ascontiguousarray(array), array.shape
        self.dtype = _Dtype(array.dtype)

    def data_ptr(self):
        return self.array.ctypes.data

    def stride(self):
        return tuple(step // self.array.itemsize for step in self.array.strides)

    def element_size(self):
        return self.array.itemsize


def allocate(size, alignment, stream):
    """For `triton.set_allocator`."""
    return Tensor(np.empty(size, np.int8))


class _Dtype(types.SimpleNamespace):
    def __init__(self, dtype):
        super().__init__(name=dtype.name, itemsize=dtype.itemsize)
        self.is_floating_point = "float" in dtype.name

    def __str__(self):
        return self.name

    def __hash__(self):
        return hash(self.name)


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    place = tl.program_id(0) * columns + index
    row = tl.load(x + place, mask=index < columns, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + place, weights / tl.sum(weights), mask=index < columns)


@triton.jit
def layer_norm(x, scale, shift, out, columns, epsilon, BLOCK: tl.constexpr):
    start = tl.program_id(0) * columns
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, columns, BLOCK):
        index = first + tl.arange(0, BLOCK)
        part = tl.load(x + start + index, mask=index < columns, other=0).to(tl.float32)
        sums, squares = sums + part, squares + part * part
    mean = tl.sum(sums) / columns
    factor = tl.rsqrt(tl.sum(squares) / columns - mean * mean + epsilon)
    for first in range(0, columns, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside = index < columns
        normal = (tl.load(x + start + index, mask=inside).to(tl.float32) - mean) * factor
        result = normal * tl.load(scale + index, mask=inside) + tl.load(shift + index, mask=inside)
        tl.store(out + start + index, result, mask=inside)


@triton.jit
def persistent_matmul(
    a, b, out, m, n, k, TILE: tl.constexpr, SPECIALIZE: tl.constexpr, FLATTEN: tl.constexpr
):
    """`a` times `b` transposed, all given as descriptors. Each block takes several tiles."""
    across = tl.cdiv(n, TILE)
    tiles = tl.cdiv(m, TILE) * across
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN, warp_specialize=SPECIALIZE
    ):
        row, column = tile // across * TILE, tile % across * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for depth in range(0, k, 64):
            total = tl.dot(a.load([row, depth]), b.load([column, depth]).T, total)
        out.store([row, column], total.to(tl.float16))


@triton.jit
def matmul_with_own_maps(a, b, out, m, n, k, TILE: tl.constexpr, SPECIALIZE: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, 64])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [TILE, 64])
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [TILE, TILE])
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for depth in tl.range(0, k, 64, warp_specialize=SPECIALIZE):
        total = tl.dot(left.load([row, depth]), right.load([column, depth]).T, total)
    result.store([row, column], total.to(tl.float16))


@triton.jit
def scaled_matmul(
    a,
    a_scales,
    b,
    b_scales,
    out,
    k,
    FORMAT: tl.constexpr,
    PACKING: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):
    """One tile of 128 x 128. A scale covers 32 elements of K, and a byte holds `PACKING`."""
    lines = tl.arange(0, 128)[:, None]
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(0, k // 128, warp_specialize=SPECIALIZE):
        scales = lines * (k // 32) + step * 4 + tl.arange(0, 4)[None, :]
        left, right = a.load([0, step * 128 // PACKING]), b.load([0, step * 128 // PACKING])
        left_scales, right_scales = tl.load(a_scales + scales), tl.load(b_scales + scales)
        total = tl.dot_scaled(left, left_scales, FORMAT, right.T, right_scales, FORMAT, total)
    tl.store(out + lines * 128 + tl.arange(0, 128)[None, :], total)


@triton.jit
def attention(q, k, v, out, length, ROWS: tl.constexpr, SPECIALIZE: tl.constexpr):
    """Causal, over descriptors, with heads of 64."""
    first = tl.program_id(0) * ROWS
    query, rows = q.load([first, 0]), first + tl.arange(0, ROWS)[:, None]
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, 64), tl.float32)
    for start in tl.range(0, length, 64, warp_specialize=SPECIALIZE):
        scores = tl.dot(query, k.load([start, 0]).T) * 0.125
        scores = tl.where(start + tl.arange(0, 64)[None, :] <= rows, scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), v.load([start, 0]), total * decay[:, None])
    out.store([first, 0], (total / mass[:, None]).to(tl.float16))


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index))  # unmasked


@triton.jit(debug=True)
def talk(x, limit):
    value = tl.load(x + tl.program_id(0))
    tl.device_print("value", value)
    tl.device_assert(value < limit, "too large")  # asserts


@triton.jit
def add_rows(x, total, COLUMNS: tl.constexpr):
    index = tl.arange(0, COLUMNS)
    row = tl.load(x + tl.program_id(0) * COLUMNS + index)
    tl.atomic_add(total + index, row)  # adds in any order
