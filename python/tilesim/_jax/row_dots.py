"""Sums row-wise dot products outside kernels in the order in which XLA does on a GPU.

Attention's backward pass hands its kernels one such sum for each row, and their last bits depend on
it. The order is that of XLA's Triton emitter for operands that were widened from 16 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilesim._jax.private import mlir

_LENGTHS = (64, 128, 256)
"""Those for which the order was read from XLA's code."""
_TERMS_PER_THREAD = 8

_cpu_rule = mlir._platform_specific_lowerings["cpu"][lax.dot_general_p].rule


def lower_dot(ctx: Any, *operands: Any, **params: Any) -> Any:
    """Leaves every other `dot_general` to the CPU's own rule."""
    contracted, batch = params["dimension_numbers"]
    orders = [(*rows, *row) for rows, row in zip(batch, contracted, strict=True)]
    is_row_dot = (
        len(contracted[0]) == 1
        and all(_is_plain(aval) for aval in (*ctx.avals_in, *ctx.avals_out))
        and all(aval.ndim == len(orders[0]) > 1 for aval in ctx.avals_in)
        and ctx.avals_in[0].shape[contracted[0][0]] in _LENGTHS
        and not isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    )
    if not is_row_dot:
        return _cpu_rule(ctx, *operands, **params)
    row_dot = lambda a, b: _sum_rows(a.transpose(orders[0]) * b.transpose(orders[1]))
    return mlir.lower_fun(row_dot, multiple_results=False)(ctx, *operands)


def _is_plain(aval: Any) -> bool:
    has_fixed_shape = all(isinstance(size, int) for size in aval.shape)
    return aval.dtype == jnp.float32 and has_fixed_shape and not any(aval.sharding.spec)


def _sum_rows(terms: jax.Array) -> jax.Array:
    """Each thread adds up neighbours in pairs, and then the threads fold in halves."""
    threads = terms.shape[-1] // _TERMS_PER_THREAD
    while terms.shape[-1] > threads:
        terms = terms[..., ::2] + terms[..., 1::2]
    while terms.shape[-1] > 1:
        terms = jnp.add(*jnp.split(terms, 2, axis=-1))
    return terms[..., 0]
