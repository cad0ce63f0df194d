"""Gives the matmuls around a TPU kernel the default precision that they have on a TPU.

Tests compare a kernel with `x @ y`, and on a chip both round their operands to bfloat16.
"""

import math
from typing import Any

import jax
import numpy as np

from tilesim._jax.private import mlir

_BFLOAT16_FIELDS = (8, 7)
_on_cpu = mlir._platform_specific_lowerings["cpu"][jax.lax.dot_general_p].rule


def dot_general(ctx: Any, *operands: Any, **params: Any) -> Any:
    if _takes_one_pass(ctx.avals_in, params):
        operands = tuple(map(_rounded, (ctx, ctx), ctx.avals_in, operands))
    return _on_cpu(ctx, *operands, **params)


def _takes_one_pass(avals: Any, params: dict[str, Any]) -> bool:
    """XLA makes a product with a vector into multiplications and a sum, in full precision."""
    default = jax.lax.Precision.DEFAULT
    free_sizes = (
        math.prod(size for axis, size in enumerate(aval.shape) if axis not in (*summed, *batch))
        for aval, summed, batch in zip(avals, *params["dimension_numbers"], strict=True)
    )
    return params["precision"] in (None, (default, default)) and 1 not in free_sizes


def _rounded(ctx: Any, aval: Any, operand: Any) -> Any:
    if aval.dtype != np.float32:
        return operand
    rule = mlir.lower_fun(
        lambda x: jax.lax.reduce_precision(x, *_BFLOAT16_FIELDS), multiple_results=False
    )
    return rule(ctx.replace(avals_in=[aval], avals_out=[aval]), operand)[0]
