"""A TPU kernel that sums rows, wrongly but with no finding. See docs/guides/debugging.md."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def row_sums(x_ref: Any, out_ref: Any, acc_ref: Any) -> None:
    row, column = pl.program_id(0), pl.program_id(1)

    @pl.when(row + column == 0)
    def _() -> None:
        acc_ref[...] = jnp.zeros_like(acc_ref)

    acc_ref[...] += x_ref[...]
    out_ref[...] = acc_ref[...].sum(axis=1, keepdims=True)


kernel = pl.pallas_call(
    row_sums,
    jax.ShapeDtypeStruct((16, 1), jnp.float32),
    grid=(2, 3),
    in_specs=[pl.BlockSpec((8, 128), lambda row, column: (row, column))],
    out_specs=pl.BlockSpec((8, 1), lambda row, column: (row, 0)),
    scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)],
)
X = np.ones((16, 384), np.float32)

if __name__ == "__main__":
    print("rows that are wrong:", np.flatnonzero(kernel(X)[:, 0] != X.sum(axis=1)).tolist())
