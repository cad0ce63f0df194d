"""Sends the 16-bit matmuls around a GPU kernel through the tensor core, as XLA does.

Tests compare a kernel with `a @ b` bit for bit, and name algorithms that the CPU backend lacks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilesim._jax import row_dots
from tilesim._jax.callback import as_bytes, call_on_buffers, is_for_one_cpu
from tilesim._jax.precision import as_rows, has_a_vector
from tilesim._jax.private import mlir
from tilesim._launch import Target
from tilesim._product import product

_PRESETS = {
    lax.DotAlgorithmPreset.F16_F16_F32: np.dtype(jnp.float16),
    lax.DotAlgorithmPreset.BF16_BF16_F32: np.dtype(jnp.bfloat16),
}


def lower_dot(target: Target, ctx: Any, *operands: Any, **params: Any) -> Any:
    if (dtype := _operand_type(ctx, params)) is None:
        return row_dots.lower_dot(ctx, *operands, **params)

    def narrowed(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        return as_rows(params["dimension_numbers"], a.astype(dtype), b.astype(dtype))

    rows = _avals(jax.eval_shape(narrowed, *map(_shape, ctx.avals_in)))
    sums = [jax.core.ShapedArray((*rows[0].shape[:2], rows[1].shape[1]), np.float32)]
    values = mlir.lower_fun(narrowed)(ctx.replace(avals_out=rows), *operands)
    multiply = functools.partial(_multiply, target)
    values = call_on_buffers(ctx.replace(avals_in=rows, avals_out=sums), values, multiply)
    (out,) = ctx.avals_out
    finish = mlir.lower_fun(lambda sums: [sums.reshape(out.shape).astype(out.dtype)])
    return finish(ctx.replace(avals_in=sums), *values)


def _operand_type(ctx: Any, params: dict[str, Any]) -> np.dtype[Any] | None:
    """None for what stays with the CPU: other types, products with a vector, and sharded arrays."""
    avals = [*ctx.avals_in, *ctx.avals_out]
    is_plain = all(
        jnp.issubdtype(aval.dtype, jnp.floating)
        and all(isinstance(size, int) and size for size in aval.shape)
        and aval.sharding.mesh.empty
        for aval in avals
    )
    if not is_plain or not is_for_one_cpu(ctx):
        return None
    if isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return _PRESETS.get(params["precision"])  # type: ignore[arg-type]
    a, b = ctx.avals_in
    is_narrow = a.dtype == b.dtype and a.dtype in _PRESETS.values()
    return a.dtype if is_narrow and not has_a_vector(ctx.avals_in, params) else None


def _shape(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _avals(shapes: list[Any]) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in shapes]


def _multiply(target: Target, _: Any, outputs: Any, *inputs: Any) -> None:
    for out, a, b in zip(*map(np.asarray, (*outputs, *inputs)), strict=True):
        sums = product(target, a.dtype.name, a.view(np.uint8), b.view(np.uint8))
        as_bytes(out)[:] = sums.view(np.uint8).ravel().data
