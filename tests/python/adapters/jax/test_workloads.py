"""JAX's shipped kernels at working sizes, and the gradients of those for a TPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention
from workloads import WORKLOADS, Workload

import tilesim

pytestmark = pytest.mark.every_jax


@pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_within_its_tolerance(name):
    workload = WORKLOADS[name]
    inputs = workload.inputs()
    with tilesim.emulate(workload.target, checks="warn") as run:
        out = jax.jit(workload.fn)(*inputs)
    assert run.launches
    # docs/evidence/faults.md describes this fault.
    is_faulty = (name, jax.__version__) == ("blackwell_matmul_collective", "0.11.2")
    errors = {finding.kind for finding in run.findings if finding.severity == "error"}
    assert errors == ({"barrier-misuse"} if is_faulty else set())
    assert workload.error(out, workload.reference(*inputs)) <= workload.tolerance


def attention(q, k, v):
    scores = jnp.where(np.tri(q.shape[-2], dtype=bool), q @ k.swapaxes(-1, -2), -jnp.inf)
    return jax.nn.softmax(scores) @ v


def splash(q, k, v):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((256, 256))] * len(q))
    return splash_attention.make_splash_mha_single_device(mask)(q, k, v)


SIZES = np.array([100, 0, 157, 127], np.int32)


def grouped(lhs, rhs):
    groups = zip(jnp.split(lhs, SIZES.cumsum()[:-1]), rhs, strict=True)
    return jnp.concatenate([a @ b for a, b in groups])


DIFFERENTIABLE = {
    "flash": (
        functools.partial(flash_attention.flash_attention, causal=True),
        attention,
        [(1, 2, 256, 128)] * 3,
    ),
    "splash": (splash, attention, [(2, 256, 128)] * 3),
    "gmm": (
        lambda lhs, rhs: megablox.gmm(lhs, rhs, SIZES, jnp.float32, (128, 128, 128)),
        grouped,
        [(384, 256), (4, 256, 256)],
    ),
}


@pytest.mark.parametrize("target", ["tpu-v5e", "tpu-v5p"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_those_of_plain_jax(name, target):
    kernel, reference, shapes = DIFFERENTIABLE[name]
    random = np.random.default_rng(0)
    inputs = [(0.3 * random.standard_normal(shape)).astype(jnp.bfloat16) for shape in shapes]
    weights = random.standard_normal(jax.eval_shape(reference, *inputs).shape, np.float32)

    def gradients(function, inputs):
        return jax.jit(jax.grad(lambda inputs: (function(*inputs) * weights).sum()))(inputs)

    expected = gradients(reference, [x.astype(np.float32) for x in inputs])
    with tilesim.emulate(target):
        actual = gradients(kernel, inputs)
    for found, wanted in zip(actual, expected, strict=True):
        assert Workload.error(found, wanted) <= 1e-2
