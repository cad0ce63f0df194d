"""Functions and formulas against what the device compiler's machine code computes."""

import json

import jax
import jax.numpy as jnp
import number_cases
import numpy as np
import pytest
from number_cases.inputs import F32, sample
from number_cases.operations import ROUTINES, per_thread

import tilesim

EXPECTED = json.loads(number_cases.DIGESTS.read_text())
# Here the compiler fuses the other of two products. See docs/evidence/numbers.md.
KNOWN_TO_DIFFER = {"cos(w)*y+w*y"}


@pytest.mark.parametrize("suite", number_cases.SUITES)
def test_has_the_compiled_codes_bits(suite):
    names = list(number_cases.SUITES[suite][1])
    actual = {}
    with tilesim.emulate("h100"):
        # JAX's layout inference is slow on a kernel with all of them.
        for first in range(0, len(names), 12):
            actual |= number_cases.digests(suite, names[first : first + 12])
    different = {name for name in names if actual[name] != EXPECTED[suite][name]}
    assert different == KNOWN_TO_DIFFER & set(names)


def test_refuses_a_function_of_f64():
    refusal = pytest.raises(tilesim.Unsupported, match=r"`math\.log` on f64")
    with refusal, jax.enable_x64(), tilesim.emulate("h100"):
        per_thread([ROUTINES["log"]], np.dtype(np.float64))


@pytest.mark.every_jax
@pytest.mark.parametrize("formula", ["bqh,bqh->qb", "hbq,bqh->bq", "bqh,bkh->bqk", "bqh,bqh->"])
def test_a_dot_outside_a_kernel_keeps_its_meaning(formula):
    a, b = (np.round(4 * sample(seed, (64, 64, 64), F32)) for seed in (1, 2))
    with tilesim.emulate("h100"):
        result = jnp.einsum(formula, a, b)
    np.testing.assert_array_equal(result, np.einsum(formula, a, b), strict=True)
