"""Reads out of bounds and false promises, which are faults only where their values matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import like, line_of

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
SPECS = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM, pl.ANY)]


def run_kernel(kernel, numbers, **options):
    """The kernel gets `numbers` in SMEM, `X` in VMEM and in HBM, and eight rows to write."""
    call = pl.pallas_call(kernel, like(X[:8]), in_specs=SPECS)
    with tilesim.emulate("tpu-v6e", **options) as run:
        return np.asarray(call(np.array(numbers, np.int32), X, X)), run.findings


def error_of(kernel, numbers, **options):
    with pytest.raises(tilesim.KernelError) as raised:
        run_kernel(kernel, numbers, **options)
    return raised.value.finding


def masked_rows(n, x, _, out):
    rows = x[pl.ds(n[0], 8)]  # rows
    number = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 0) + n[0]
    out[...] = jnp.where((number >= 0) & (number < n[1]), rows, 0)


@pytest.mark.parametrize("checks", ["raise", "warn", "off"])
@pytest.mark.parametrize("start", [-100, -3, 11, 16, 2**30])
def test_rows_that_a_select_drops_are_a_warning(start, checks):
    result, findings = run_kernel(masked_rows, [start, 16], checks=checks)
    expected = [X[row] if 0 <= row < 16 else np.zeros(128) for row in range(start, start + 8)]
    np.testing.assert_array_equal(result, expected)
    warning = ("warning", "out-of-bounds", line_of("rows", __file__))
    assert [(it.severity, it.kind, it.line) for it in findings] == [warning] * (checks != "off")


def test_one_row_that_is_kept_is_an_error():
    _, (finding,) = run_kernel(masked_rows, [11, 17], checks="warn")
    assert (finding.severity, finding.kind, finding.index) == ("error", "out-of-bounds", (16, 0))
    assert "128 of the 1024 elements of the output `out`, starting at [5, 0]" in finding.notes[0]


def test_strict_allows_no_such_read():
    assert error_of(masked_rows, [11, 16], strict=True).line == line_of("rows", __file__)


def test_a_dropped_read_through_a_bitcast():
    def kernel(n, x, _, out):
        rows = x.at[pl.ds(pl.multiple_of(n[0], 8), 8)].bitcast(jnp.int32)[...]
        out[...] = jnp.where(n[0] < 16, rows, 0).astype(jnp.float32)

    result, (finding,) = run_kernel(kernel, [16])
    assert (finding.severity, result.any()) == ("warning", False)


def to_a_branch(value, x, hbm, out):
    pl.when(value > 0)(lambda: out.__setitem__(..., x[8:]))


def to_an_address(value, x, hbm, out):
    out[...] = x[pl.ds(value, 8)]


def to_a_dma(value, x, hbm, out):
    pltpu.sync_copy(hbm.at[pl.ds(value, 8)], out)


def to_a_wait(value, x, hbm, out):
    rows = hbm.at[pl.ds(0, 8 * value)]
    pl.run_scoped(
        lambda sem: pltpu.make_async_copy(rows, rows, sem).wait(), pltpu.SemaphoreType.DMA
    )


def to_an_output(value, x, hbm, out):
    out[...] = jnp.full(out.shape, value, jnp.float32)


@pytest.mark.parametrize("use", [to_a_branch, to_an_address, to_a_dma, to_a_wait, to_an_output])
def test_a_scalar_that_is_used_is_an_error_at_its_read(use):
    def kernel(n, x, hbm, out):
        out[...] = x[:8]
        use(n[n[0]], x, hbm, out)  # scalar

    finding = error_of(kernel, [5, 0])
    assert (finding.kind, finding.line) == ("out-of-bounds", line_of("scalar", __file__))
    assert (finding.buffer, finding.index) == ("n", (5,))
    assert run_kernel(kernel, [1, 0])[1] == []


def test_the_error_names_the_element_that_was_used():
    def kernel(n, x, _, out):
        pick = lambda i, last: jax.lax.select(i == 3, n[i], last)
        to_an_output(jax.lax.fori_loop(0, n[0], pick, 0), x, _, out)

    assert error_of(kernel, [6]).index == (3,)


@pytest.mark.parametrize("use", [to_an_address, to_a_dma])
def test_a_false_promise_that_places_an_access(use):
    def kernel(n, *refs):
        use(pl.multiple_of(n[0], 8) + n[1] * 8, *refs)  # promise

    finding = error_of(kernel, [5, 0])
    assert (finding.kind, finding.line) == ("illegal-instruction", line_of("promise", __file__))
    assert finding.message.startswith(
        "`pl.multiple_of` promises a multiple of 8, but the value is 5"
    )
    assert finding.other.callers[0].line == finding.line
    assert run_kernel(kernel, [-8, 2])[1] == []


def test_a_false_promise_that_places_nothing():
    def kernel(n, x, hbm, out):
        start = pl.multiple_of(n[0], 8)
        pl.when(n[1] > 0)(lambda: to_an_address(start, x, hbm, out))
        to_an_address(jax.lax.select(n[1] > 0, start, 8), x, hbm, out)
        out[...] += start

    result, findings = run_kernel(kernel, [5, 0])
    np.testing.assert_array_equal(result, X[8:] + 5)
    assert findings == []
