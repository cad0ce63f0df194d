"""tilesim refuses what the TPU compiler refuses, by its recorded verdicts, and says why."""

import inspect
import json
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim

RECORDS = pathlib.Path(__file__).parents[3] / "conformance" / "tpu_compiler"
sys.path.insert(0, str(RECORDS))
import compare  # noqa: E402

X = np.arange(32 * 256, dtype=np.float32).reshape(32, 256)
OUT = jax.ShapeDtypeStruct((8, 256), X.dtype)


# The lines at which tilesim and the compiler differ. docs/evidence/testing.md says why.
DISAGREEMENTS = {
    "generated.jsonl": dict.fromkeys([95, 299, 447, 729, 730], "miss")
    | dict.fromkeys([113, 325, 568], "false alarm"),
    "probes.jsonl": dict.fromkeys([292, 293, 294, 1112, 1283, 1284, 1285, 1308, 1368], "miss"),
}
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("file", DISAGREEMENTS)
def test_every_recorded_verdict(file, part):
    cases = dict(enumerate(map(json.loads, (RECORDS / file).read_text().splitlines()), 1))
    lines = [at for at in cases if at % PARTS == part and cases[at]["verdict"] != "jax"]
    outcomes = {at: compare.outcome(cases[at])[0] for at in lines}
    assert {"both accept", "both refuse"} <= set(outcomes.values())
    different = {at: it for at, it in outcomes.items() if not it.startswith("both")}
    assert different == {at: it for at, it in DISAGREEMENTS[file].items() if at % PARTS == part}


def test_single_rows_that_are_viewed_128_wide_take_a_stride():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref.reshape(-1, 128)[1::2]

    with tilesim.emulate("tpu-v6e"):
        out = pl.pallas_call(kernel, jax.ShapeDtypeStruct((32, 128), X.dtype))(X[:, None])
    np.testing.assert_array_equal(out, X[:, 128:])


def rows_from(start, promise=lambda index: index):
    def kernel(start_ref, x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(promise(start_ref[0]), 8)]

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    return pl.pallas_call(kernel, OUT, in_specs=specs)(np.array([start], np.int32), X)


LOAD_LINE = inspect.getsourcelines(rows_from)[1] + 2


@pytest.mark.every_jax
def test_a_refusal_names_the_line_and_its_fix_works():
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("tpu-v5e") as run:
        rows_from(8)
    [finding] = run.findings
    assert finding == caught.value.finding
    assert (finding.kind, finding.buffer) == ("illegal-instruction", "x_ref")
    assert (finding.file, finding.line, run.launches) == (__file__, LOAD_LINE, [])
    assert "pl.multiple_of(index, 8)" in finding.help
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(rows_from(8, lambda i: pl.multiple_of(i, 8)), X[8:16])


def test_a_refused_kernel_runs_if_asked_to():
    ignore = [("illegal-instruction", f"test_tpu_refusals.py:{LOAD_LINE}")]
    for options in ({"checks": "off"}, {"ignore": ignore}):
        with tilesim.emulate("tpu-v5e", **options) as run:
            np.testing.assert_array_equal(rows_from(3), X[3:11])
        assert not run.findings
    warning = pytest.warns(tilesim.KernelWarning, match="multiple of 8")
    with warning, tilesim.emulate("tpu-v5e", checks="warn"):
        np.testing.assert_array_equal(rows_from(3), X[3:11])


def test_code_that_the_compiler_drops_is_not_judged():
    def kernel(x_ref, o_ref):
        x_ref[pl.ds(0, 8, 2)]
        o_ref[...] = x_ref[:8]

        @pl.when(jnp.int32(1) > 2)
        def _():
            o_ref[...] = x_ref[pl.ds(0, 8, 2)]

    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(pl.pallas_call(kernel, OUT)(X), X[:8])


@pytest.mark.every_jax
def test_an_overflow_lists_padded_sizes_and_is_an_error_of_jax_too():
    def kernel(x_ref, o_ref, table, counts):
        o_ref[...] = x_ref[:8]

    scratch = [pltpu.SMEM((2047, 4), jnp.int32), pltpu.SMEM((3,), jnp.int32)]
    with pytest.raises(jax.errors.JaxRuntimeError) as caught, tilesim.emulate("tpu-v6e"):
        pl.pallas_call(kernel, OUT, scratch_shapes=scratch)(X)
    finding = caught.value.finding
    assert (finding.kind, finding.buffer) == ("resource-limit", "table")
    assert [row.split() for row in finding.notes[1:3]] == [
        ["table", "i32[2047,4]", str(2048 * 128 * 4), "scratch"],
        ["counts", "i32[3]", "512", "scratch"],
    ]
