"""A value that nobody wrote is reported where it matters, and nowhere else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import line_of

import tilesim

ROWS = np.arange(4 * 128, dtype=np.float32).reshape(4, 128)
A = (np.arange(128 * 64).reshape(128, 64) % 7 - 3).astype(np.float16)
B = (np.arange(64 * 64).reshape(64, 64) % 5 - 2).astype(np.float16)
PRODUCT = A.astype(np.float32) @ B.astype(np.float32)
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def out(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def operand(*shape):
    return plgpu.SMEM(shape, jnp.float16, transforms=SWIZZLED)


def silent(target, kernel, *arguments):
    with tilesim.emulate(target) as run:
        result = np.asarray(kernel(*arguments))
    assert not run.findings
    return result


def assert_reported(target, read, use, kernel, *arguments):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(target):
        np.asarray(kernel(*arguments))
    finding = raised.value.finding
    assert raised.value.kind == "uninitialized"
    assert (finding.line, finding.other.line) == (line_of(read, __file__), line_of(use, __file__))
    assert finding.help
    return finding


def half_filled(combine, dtype=jnp.float32):
    """Gives `combine` a row of which only the first half was written, and which those are."""

    def body(x_ref, out_ref, cache, landed):
        plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(0, 128)], cache.at[pl.ds(0, 128)], landed)
        plgpu.barrier_wait(landed)
        entries = cache[...]  # reads the cache
        out_ref[...] = combine(entries, x_ref[...] < 128)  # stores the entries

    scratch = [plgpu.SMEM((256,), dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=out(256, dtype=dtype), scratch_types=scratch)
    return kernel(np.arange(256).astype(dtype))


@pytest.mark.parametrize("target", ["h100", "b200"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_select_masks_but_a_zero_factor_does_not(target, dtype):
    def multiply(entries, valid):
        return entries * jnp.where(valid, 1.0, 0.0).astype(dtype)

    def select(entries, valid):
        return jnp.where(valid, entries * 2, 0)

    finding = assert_reported(
        target, "reads the cache", "stores the entries", half_filled, multiply, dtype
    )
    assert tuple(finding.index) == (128,)
    expected = np.where(np.arange(256) < 128, 2 * np.arange(256), 0)
    np.testing.assert_array_equal(silent(target, half_filled, select, dtype), expected)


def test_bits_that_are_masked_away_are_defined():
    def keep(bits):
        return lambda entries, valid: ((entries << 8) & bits) + 1

    assert_reported(
        "h100", "reads the cache", "stores the entries", half_filled, keep(0x1FF), jnp.int32
    )
    np.testing.assert_array_equal(silent("h100", half_filled, keep(0xFF), jnp.int32), 1)


def test_a_plain_copy_is_a_warning():
    with tilesim.emulate("h100") as run:
        result = np.asarray(half_filled(lambda entries, valid: entries))
    assert [(found.kind, found.severity) for found in run.findings] == [
        ("uninitialized", "warning")
    ]
    assert np.isnan(result[128:]).all()


def test_nothing_is_followed_without_checks():
    with tilesim.emulate("h100", checks="off") as run:
        result = np.asarray(half_filled(lambda entries, valid: entries + 1))
    assert not run.findings
    assert np.isnan(result[128:]).all()


def summed(written, overwritten=False):
    def body(x_ref, out_ref, terms):
        for row in range(written):
            terms[row] = x_ref[row]
        total = terms[...].sum()  # reads the terms
        out_ref[...] = x_ref[0] + total  # stores the sum
        if overwritten:
            out_ref[...] = x_ref[0]

    scratch = [plgpu.SMEM(ROWS.shape, ROWS.dtype)]
    return plgpu.kernel(body, out_type=out(128), scratch_types=scratch)(ROWS)


def test_a_reduction_across_lanes():
    assert_reported("h100", "reads the terms", "stores the sum", summed, 3)
    np.testing.assert_array_equal(silent("h100", summed, 4), ROWS[0] + ROWS.sum())


def test_an_output_that_is_overwritten():
    np.testing.assert_array_equal(silent("h100", summed, 3, True), ROWS[0])


def steered(written, branches):
    def body(x_ref, out_ref, choices):
        if written:
            choices[...] = jnp.ones((128,), jnp.int32)
        choice = choices[5] & 1  # reads the choice
        if branches:

            def copy():
                out_ref[...] = x_ref[1]

            pl.when(choice == 1)(copy)  # branches on the choice
        else:
            out_ref[...] = x_ref[choice]  # indexes by the choice

    scratch = [plgpu.SMEM((128,), jnp.int32)]
    return plgpu.kernel(body, out_type=out(128), scratch_types=scratch)(ROWS)


@pytest.mark.parametrize(
    "branches, use", [(True, "branches on the choice"), (False, "indexes by the choice")]
)
def test_a_branch_and_an_address(branches, use):
    assert_reported("h100", "reads the choice", use, steered, False, branches)
    np.testing.assert_array_equal(silent("h100", steered, True, branches), ROWS[1])


def padded_matmul(rows, in_registers):
    """Only 32 of A's 64 rows are fetched, and TMA clips the product to `rows`."""

    def body(a_ref, b_ref, out_ref, a, b, stage, landed):
        plgpu.copy_gmem_to_smem(a_ref.at[pl.ds(0, 32)], a.at[pl.ds(0, 32)], landed)
        plgpu.copy_gmem_to_smem(b_ref, b, landed)
        plgpu.barrier_wait(landed)

        def multiply(acc):
            if in_registers:
                lhs = plgpu.load(a, layout=plgpu.Layout.WGMMA)  # loads the padded rows
                plgpu.wgmma(acc, lhs, b)
            else:
                plgpu.wgmma(acc, a, b)  # multiplies the padded rows
            return acc[...]

        stage[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64), jnp.float32)).astype(jnp.float16)
        plgpu.commit_smem()
        tile = pl.ds(64 * jax.lax.axis_index("tile"), 64)
        plgpu.copy_smem_to_gmem(stage, out_ref.at[tile])  # stores the tile
        plgpu.wait_smem_to_gmem(0)

    scratch = [operand(64, 64)] * 3 + [plgpu.Barrier(num_arrivals=2)]
    out_type = out(rows, 64, dtype=jnp.float16)
    grid = {"grid": (1,), "grid_names": ("tile",)}
    return plgpu.kernel(body, out_type=out_type, scratch_types=scratch, **grid)(A, B)


@pytest.mark.parametrize(
    "in_registers, read", [(True, "loads the padded rows"), (False, "multiplies the padded rows")]
)
def test_wgmma_spoils_only_the_rows_that_tma_may_clip(in_registers, read):
    finding = assert_reported("h100", read, "stores the tile", padded_matmul, 40, in_registers)
    assert tuple(finding.index) == (32, 0)
    np.testing.assert_array_equal(silent("h100", padded_matmul, 32, in_registers), PRODUCT[:32])


def tensor_core_matmul(accumulate, depth, zeroed=False):
    def body(a_ref, b_ref, out_ref, a, b, acc, landed, done):
        plgpu.copy_gmem_to_smem(a_ref, a, landed)
        plgpu.copy_gmem_to_smem(b_ref.at[pl.ds(0, depth)], b.at[pl.ds(0, depth)], landed)
        if zeroed:
            plgpu.async_store_tmem(acc, jnp.zeros((128, 64), jnp.float32))
            plgpu.commit_tmem()
        plgpu.barrier_wait(landed)
        plgpu.tcgen05_mma(acc, a, b, done, accumulate=accumulate)  # starts the MMA
        plgpu.barrier_wait(done)
        out_ref[...] = plgpu.async_load_tmem(acc)  # stores the accumulator
        plgpu.wait_load_tmem()

    scratch = [
        operand(128, 64),
        operand(64, 64),
        plgpu.TMEM((128, 64), jnp.float32),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    return plgpu.kernel(body, out_type=out(128, 64), scratch_types=scratch)(A, B)


@pytest.mark.parametrize("accumulate, depth", [(True, 64), (False, 56)])
def test_tcgen05_mma_onto_fresh_memory_or_from_a_short_operand(accumulate, depth):
    lines = ("starts the MMA", "stores the accumulator")
    assert_reported("b200", *lines, tensor_core_matmul, accumulate, depth)
    result = silent("b200", tensor_core_matmul, accumulate, 64, accumulate)
    np.testing.assert_array_equal(result, PRODUCT)


def through_tmem(written):
    def body(out_ref, first, second):
        if written:
            plgpu.async_store_tmem(first, jnp.ones((128, 64), jnp.float16))
            plgpu.commit_tmem()
        doubled = 2 * plgpu.async_load_tmem(first)  # loads the first buffer
        plgpu.wait_load_tmem()
        plgpu.async_store_tmem(second, doubled)
        plgpu.commit_tmem()
        out_ref[...] = plgpu.async_load_tmem(second).astype(jnp.float32)  # stores the second buffer
        plgpu.wait_load_tmem()

    scratch = [plgpu.TMEM((128, 64), jnp.float16, packed=packed) for packed in (False, True)]
    return plgpu.kernel(body, out_type=out(128, 64), scratch_types=scratch)()


def test_a_value_keeps_its_origin_through_tensor_memory():
    lines = ("loads the first buffer", "stores the second buffer")
    assert_reported("b200", *lines, through_tmem, False)
    np.testing.assert_array_equal(silent("b200", through_tmem, True), 2)


def test_an_output_that_is_written_in_part_is_a_warning():
    def body(x_ref, out_ref):
        out_ref[0:3] = x_ref[0:3]

    with (
        pytest.warns(tilesim.KernelWarning, match="128 of the 512"),
        tilesim.emulate("h100") as run,
    ):
        result = np.asarray(plgpu.kernel(body, out_type=out(4, 128))(ROWS))
    (finding,) = run.findings
    assert (finding.kind, finding.buffer, finding.index) == ("uninitialized", "out_ref", (3, 0))
    assert np.isnan(result[3]).all()


@pytest.mark.parametrize("zeroes_first", [True, False])
def test_an_output_is_no_accumulator_until_it_is_written(zeroes_first):
    def body(x_ref, out_ref):
        if zeroes_first:
            out_ref[...] = jnp.zeros_like(out_ref)
        total = out_ref[...]  # read the output
        out_ref[...] = total + x_ref[...]  # add to the output

    kernel = plgpu.kernel(body, out_type=out(4, 128))
    if zeroes_first:
        np.testing.assert_array_equal(silent("h100", kernel, ROWS), ROWS)
    else:
        found = assert_reported("h100", "read the output", "add to the output", kernel, ROWS)
        assert "alias it" in found.help


SEMANTICS = [plgpu.LoweringSemantics.Lane, plgpu.LoweringSemantics.Warpgroup]


def scoped_sums(semantics, in_a_loop, zeroes_again):
    """Each scope adds a row to a buffer that lies where the last scope's did."""

    def body(x_ref, out_ref):
        def step(row, zeroes):
            def scope(total):
                @pl.when(zeroes)
                def _():
                    total[...] = jnp.zeros((128,), jnp.float32)

                old = total[...]  # reads the scoped total
                out_ref[row] = old + x_ref[row]  # stores the scoped sum

            pl.run_scoped(scope, plgpu.SMEM((128,), jnp.float32))

        if in_a_loop:
            pl.loop(0, 4)(lambda row: step(row, (row == 0) | zeroes_again))
        else:
            for row in range(4):
                step(row, row == 0 or zeroes_again)

    params = plgpu.CompilerParams(lowering_semantics=semantics)
    return plgpu.kernel(body, out_type=out(4, 128), compiler_params=params)(ROWS)


@pytest.mark.every_jax
@pytest.mark.parametrize("semantics", SEMANTICS)
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_scope_does_not_inherit_the_last_one_s_data(semantics, in_a_loop):
    lines = "reads the scoped total", "stores the scoped sum"
    assert_reported("h100", *lines, scoped_sums, semantics, in_a_loop, False)
    np.testing.assert_array_equal(silent("h100", scoped_sums, semantics, in_a_loop, True), ROWS)


def scoped_tensor_memory(stores_again):
    def body(x_ref, out_ref):
        x = plgpu.load(x_ref, layout=plgpu.Layout.TCGEN05, optimized=False)

        def scope(is_first, columns):
            if is_first or stores_again:
                plgpu.async_store_tmem(columns, x)
                plgpu.commit_tmem()
            old = plgpu.async_load_tmem(columns)  # reads the scoped columns
            plgpu.wait_load_tmem()
            out_ref[...] = old + 1  # stores the scoped columns

        for is_first in (True, False):
            pl.run_scoped(functools.partial(scope, is_first), plgpu.TMEM((128, 64), jnp.float32))

    return plgpu.kernel(body, out_type=out(128, 64))(PRODUCT)


def test_nor_does_it_inherit_tensor_memory():
    lines = "reads the scoped columns", "stores the scoped columns"
    assert_reported("b200", *lines, scoped_tensor_memory, False)
    np.testing.assert_array_equal(silent("b200", scoped_tensor_memory, True), PRODUCT + 1)


@pytest.mark.parametrize("seed", range(4))
def test_a_warp_that_is_still_in_the_last_scope_keeps_its_data(seed):
    def body(x_ref, out_ref):
        def scope(row, staged):
            staged[...] = x_ref[row]
            out_ref[row] = staged[...] * 2

        for row in range(4):
            pl.run_scoped(functools.partial(scope, row), plgpu.SMEM((128,), jnp.float32))

    with tilesim.emulate("h100", seed=seed) as run:
        np.testing.assert_array_equal(plgpu.kernel(body, out_type=out(4, 128))(ROWS), 2 * ROWS)
    assert not run.findings
