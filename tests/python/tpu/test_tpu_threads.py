"""Parts of a TPU's grid run side by side only where that changes nothing."""

import json
import os
import pathlib
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim

X = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)
BLOCKS = X.reshape(8, 8, 128)
EACH = pl.BlockSpec((8, 128), lambda i: (i, 0))
FIRST = pl.BlockSpec((8, 128), lambda i: (0, 0))


def independent(x_ref, o_ref, scratch):
    scratch[...] = x_ref[...]
    o_ref[...] = 2 * scratch[...]


def running_sum(x_ref, o_ref, scratch):
    scratch[...] = jnp.where(pl.program_id(0) == 0, 0, scratch[...]) + x_ref[...]
    o_ref[...] = scratch[...]


def total(x_ref, o_ref, _):
    o_ref[...] = jnp.where(pl.program_id(0) == 0, 0, o_ref[...]) + x_ref[...]


def counts_in_its_input(x_ref, o_ref, _):
    x_ref[...] += 1
    o_ref[...] = x_ref[...]


def skips_a_block(x_ref, o_ref, _):
    @pl.when(pl.program_id(0) != 5)
    def _():
        o_ref[...] = x_ref[...]


def outcome(kernel, checks, reads=EACH, writes=EACH, rows=64):
    like, scratch = jax.ShapeDtypeStruct((rows, 128), X.dtype), [pltpu.VMEM((8, 128), X.dtype)]
    call = pl.pallas_call(
        kernel, like, grid=(8,), in_specs=[reads], out_specs=writes, scratch_shapes=scratch
    )
    with warnings.catch_warnings(action="ignore"), tilesim.emulate("tpu-v5e", checks=checks) as run:
        column = np.nan_to_num(call(X)[::8, 0], nan=-1)
    return [column.tolist(), [finding.kind for finding in run.findings]]


def outcomes(checks):
    return [
        outcome(independent, checks),
        outcome(running_sum, checks),
        outcome(total, checks, writes=FIRST, rows=8),
        outcome(counts_in_its_input, checks, reads=FIRST),
        outcome(skips_a_block, checks),
        outcome(independent, checks, rows=72),
        outcome(independent, checks, writes=pl.BlockSpec((8, 128), lambda i: (i % 4, 0)), rows=32),
    ]


def test_state_that_passes_between_steps_survives_four_threads():
    script = (
        "import json, test_tpu_threads as t; print(json.dumps([*map(t.outcomes, sys.argv[1:])]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import sys; {script}", "warn", "off"],
        cwd=pathlib.Path(__file__).parent,
        env={**os.environ, "RAYON_NUM_THREADS": "4", "JAX_PLATFORMS": "cpu"},
    )
    first = BLOCKS[:, 0, 0]
    expected = [
        (2 * first, []),
        (first.cumsum(), []),
        ([first.sum()], []),
        (np.arange(1, 9), []),
        (np.where(np.arange(8) == 5, -1, first), ["uninitialized"]),
        ([*(2 * first), -1], ["uninitialized"]),
        (2 * first[4:], ["pipeline-misuse"]),
    ]
    checked, unchecked = json.loads(printed)
    assert checked == [[list(values), kinds] for values, kinds in expected]
    assert unchecked == [[list(values), []] for values, _ in expected]
