"""`pl.pad_ref`, which opens a reference up to the end of its last tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like, line_of

import tilesim

X = TILE[:5, :100]
PADDED = np.pad(X, ((0, 3), (0, 28)))


def masked(x, rows=5):
    row, column = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
    return jnp.where((row < rows) & (column < 100), x, 0)


def run(kernel, x=X, out=TILE, **options):
    with tilesim.emulate("tpu-v6e", strict=True) as block:
        out = pl.pallas_call(kernel, like(out), **options)(x)
    assert block.findings == [] and block.launches[0].verdict.deterministic
    return np.asarray(out)


def fault_of(kernel, *arrays):
    with pytest.raises(tilesim.KernelError) as caught:
        run(kernel, *arrays)
    return caught.value.finding


@pytest.mark.parametrize("x", [X, TILE[:, :100]], ids=["whole", "slice"])
def test_the_padding_may_be_read_but_not_used(x):
    def double(rows):
        def kernel(x_ref, out_ref):
            out_ref[...] = masked(pl.pad_ref(x_ref.at[:5], (8, 128))[...] * 2, rows)  # use

        return kernel

    np.testing.assert_array_equal(run(double(5), x), PADDED * 2)
    finding = fault_of(double(6), x)
    assert (finding.kind, finding.line) == ("uninitialized", line_of("use", __file__))


def test_a_padded_reference_keeps_its_own_bounds():
    def row(index):
        def kernel(x_ref, out_ref):
            padded = pl.pad_ref(x_ref, (7, 128))
            out_ref[...] = masked(padded[pl.ds(index + pl.program_id(0), 1)], 0) + 1

        return lambda: run(kernel, out=TILE[:1], grid=(1,))

    np.testing.assert_array_equal(row(6)(), 1)
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
        row(7)()


def test_a_store_may_cover_padding_but_not_a_neighbour():
    def kernel(x_ref, out_ref):
        pl.pad_ref(out_ref.at[:5], (8, 128))[...] = x_ref[...]

    np.testing.assert_array_equal(run(kernel, TILE, X), X)
    assert fault_of(kernel, TILE, TILE).kind == "out-of-bounds"


def test_a_dma_takes_a_padded_reference():
    def kernel(x_ref, out_ref, tile):
        pltpu.sync_copy(pl.pad_ref(x_ref, (8, 128)), tile)
        out_ref[...] = masked(tile[...])

    options = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)]}
    out = run(kernel, scratch_shapes=[pltpu.VMEM(TILE.shape, TILE.dtype)], **options)
    np.testing.assert_array_equal(out, PADDED)


def test_padding_beyond_the_last_tile_is_refused():
    def kernel(x_ref, out_ref):
        out_ref[...] = masked(pl.pad_ref(x_ref, (8, 256))[...])

    finding = fault_of(kernel, X, jax.ShapeDtypeStruct((8, 256), jnp.float32))
    assert finding.kind == "illegal-instruction" and "from 100 to 256" in finding.message
