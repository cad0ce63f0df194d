"""Makes the matmuls around a TPU kernel round as those inside it do.

Tests compare a kernel with `x @ y`. On a chip both go through the matrix unit, which rounds its
operands to bfloat16 and takes K one pass at a time.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilesim._jax.private import mlir

_BFLOAT16_FIELDS = (8, 7)
_PASS_DEPTH = 128
_on_cpu = mlir._platform_specific_lowerings["cpu"][lax.dot_general_p].rule


def dot_general(ctx: Any, *operands: Any, **params: Any) -> Any:
    is_default = params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    if not is_default or has_a_vector(ctx.avals_in, params):
        return _on_cpu(ctx, *operands, **params)
    numbers = params["dimension_numbers"]
    if _takes_several_passes([*ctx.avals_in, *ctx.avals_out], numbers[0][0]):
        in_passes = functools.partial(_in_passes, numbers, ctx.avals_out[0])
        return mlir.lower_fun(in_passes, multiple_results=False)(ctx, *operands)
    return _on_cpu(ctx, *map(_rounded, (ctx, ctx), ctx.avals_in, operands), **params)


def has_a_vector(avals: Any, params: dict[str, Any]) -> bool:
    """XLA multiplies and sums a product with a vector in full precision (jax#16349)."""
    return 1 in (
        math.prod(size for axis, size in enumerate(aval.shape) if axis not in (*summed, *batch))
        for aval, summed, batch in zip(avals, *params["dimension_numbers"], strict=True)
    )


def as_rows(numbers: Any, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    """Both operands as [batch, row, k]."""
    # Several axes are summed in the order in which they lie. `ragged_dot` names its groups last.
    pairs, operands = sorted(zip(*numbers[0], strict=True)), []
    for side, x in enumerate((a, b)):
        summed, batch = [pair[side] for pair in pairs], numbers[1][side]
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        operands.append(x.transpose(*batch, *free, *summed).reshape(sizes))
    return operands


def _takes_several_passes(avals: Any, summed: tuple[int, ...]) -> bool:
    is_plain = all(
        aval.dtype in (jnp.float32, jnp.bfloat16)
        and all(isinstance(size, int) for size in aval.shape)
        and aval.sharding.mesh.empty
        for aval in avals
    )
    return is_plain and math.prod(avals[0].shape[axis] for axis in summed) > _PASS_DEPTH


def _in_passes(numbers: Any, out: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    if len(numbers[0][0]) > 1:
        (a, b), numbers = as_rows(numbers, a, b), (((2,), (2,)), ((0,), (0,)))
    (a_axis,), (b_axis,) = numbers[0]

    def product(start: int | jax.Array, depth: int = _PASS_DEPTH) -> jax.Array:
        left = lax.dynamic_slice_in_dim(a, start, depth, a_axis)
        right = lax.dynamic_slice_in_dim(b, start, depth, b_axis)
        return lax.dot_general(left, right, numbers, lax.Precision.DEFAULT, jnp.float32)

    whole, rest = divmod(a.shape[a_axis], _PASS_DEPTH)
    add_pass = lambda index, total: total + product(index * _PASS_DEPTH)
    total: jax.Array = lax.fori_loop(1, whole, add_pass, product(0))
    if rest:
        total += product(whole * _PASS_DEPTH, rest)
    return total.reshape(out.shape).astype(out.dtype)


def _rounded(ctx: Any, aval: Any, operand: Any) -> Any:
    if aval.dtype != jnp.float32:
        return operand
    rule = mlir.lower_fun(
        lambda x: lax.reduce_precision(x, *_BFLOAT16_FIELDS), multiple_results=False
    )
    return rule(ctx.replace(avals_in=[aval], avals_out=[aval]), operand)[0]
