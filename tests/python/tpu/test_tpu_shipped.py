"""JAX's own TPU attention and grouped matmul kernels, unmodified, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

import tilesim

pytestmark = pytest.mark.every_jax


def normal(seed, shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.bfloat16)


def assert_close(actual, expected, tolerance):
    error = np.abs(np.asarray(actual).astype(float) - expected).max()
    assert error <= tolerance * np.abs(expected).max()


def causal_attention(q, k, v):
    q, k, v = (x.astype(float) for x in (q, k, v))
    scores = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.swapaxes(-1, -2), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def test_flash_attention():
    q, k, v = (normal(seed, (1, 2, 256, 128)) for seed in range(3))
    with tilesim.emulate("tpu-v5e"):
        out = flash_attention.flash_attention(q, k, v, causal=True)
    assert_close(out, causal_attention(q, k, v), 1e-2)


@pytest.mark.parametrize("target", ["tpu-v5e", "tpu-v5p"])
def test_splash_attention(target):
    q, k, v = (normal(seed, (2, 256, 128)) for seed in range(3))
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((256, 256))] * 2)
    with tilesim.emulate(target):
        out = splash_attention.make_splash_mha_single_device(mask)(q, k, v)
    assert_close(out, causal_attention(q, k, v), 1e-2)


def test_grouped_matmul():
    lhs, rhs = normal(0, (384, 200)), normal(1, (4, 200, 256))
    sizes = np.array([100, 0, 157, 127], np.int32)
    with tilesim.emulate("tpu-v5e"):
        out = megablox.gmm(lhs, rhs, sizes, jnp.float32, (128, 128, 128))
    groups = zip(np.split(lhs, sizes.cumsum()[:-1]), rhs, strict=True)
    assert_close(out, np.concatenate([a.astype(float) @ b.astype(float) for a, b in groups]), 1e-6)
