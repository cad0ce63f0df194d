"""Gives `lax.empty` the fill by which kernels know unwritten memory. On a CPU, JAX gives zeros.

`jnp.empty`, `pl.empty` and empty references all come down to it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tilesim import _native
from tilesim._jax.lines import call_site
from tilesim._jax.private import hlo, ir, lax, mlir
from tilesim._launch import Site


def lower_empty(device: _native.Device, ctx: Any, **params: Any) -> Any:
    [zeros], [aval] = mlir._lowerings[lax.empty_p].rule(ctx, **params), ctx.avals_out
    # A stored program outlives the fill's meaning, and `debug_nans` would stop at the fill itself.
    if ctx.module_context.lowering_parameters.for_export or jax.config.jax_debug_nans:
        return [zeros]
    site = call_site()
    if (fill := device.fill(str(aval.dtype), site.file, site.line)) is None:
        return [zeros]
    shape, words = zeros.type.shape, np.frombuffer(fill, f"<u{aval.dtype.itemsize}")
    if math.prod(shape[-1:]) % words.size:
        return [zeros]
    row = words[0] if words.size == 1 else np.resize(words, shape[-1])
    constant = mlir.ir_constant(row)
    bits = ir.RankedTensorType.get(shape, constant.type.element_type)
    axes = mlir.dense_int_array(range(len(shape) - row.ndim, len(shape)))
    # The zeros carry the sharding.
    filled = hlo.or_(hlo.bitcast_convert(bits, zeros), hlo.broadcast_in_dim(bits, constant, axes))
    return [hlo.bitcast_convert(zeros.type, filled)]


def eager_empty() -> Callable[..., Any]:
    """JAX would compile one program for each shape, and all lines would share the first's fill."""

    @functools.lru_cache(256)
    def compiled(_: Site, **params: Any) -> Any:
        return jax.jit(lambda: lax.empty_p.bind(**params))

    def empty(**params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(call_site(), **params)()

    return empty
