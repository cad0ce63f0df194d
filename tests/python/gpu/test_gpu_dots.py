"""The 16-bit matmuls around a GPU kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from workloads import WORKLOADS

import tilesim

pytestmark = pytest.mark.every_jax


def whole_numbers(seed, shape, dtype):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("formula", "left", "right"),
    [
        ("mk,kn->mn", (130, 37), (37, 259)),
        ("kbm,nkb->bmn", (20, 3, 5), (7, 20, 3)),
        ("ijk,kjl->il", (4, 3, 8), (8, 3, 2)),
    ],
)
def test_any_dimension_numbers_give_the_exact_sums_of_whole_numbers(formula, left, right, dtype):
    a, b = whole_numbers(0, left, dtype), whole_numbers(1, right, dtype)
    with tilesim.emulate("h100"):
        out = jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(out, np.einsum(formula, a.astype(float), b.astype(float)))


@pytest.mark.parametrize("precision", [None, lax.DotAlgorithmPreset.F16_F16_F32])
@pytest.mark.parametrize("name", ["hopper_matmul", "blackwell_matmul"])
def test_a_kernel_has_the_bits_of_the_matmul_beside_it(name, precision):
    workload = WORKLOADS[name]
    a, b = workload.inputs()
    with tilesim.emulate(workload.target):
        out, beside = jax.jit(workload.fn)(a, b), jnp.dot(a, b, precision=precision)
    np.testing.assert_array_equal(out, beside)
    assert (out != jnp.dot(a, b)).any()


def test_a_ragged_dot_has_the_bits_of_each_group_s_matmul():
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(jnp.bfloat16) for shape in [(64, 128), (2, 128, 32)])
    with tilesim.emulate("h100"):
        out = lax.ragged_dot(a, b, jnp.array([24, 40]), preferred_element_type=jnp.float32)
        first, second = (jnp.dot(a, group, preferred_element_type=jnp.float32) for group in b)
    np.testing.assert_array_equal(out, np.concatenate([first[:24], second[24:]]))
