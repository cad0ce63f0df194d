"""Seeded operands."""

import jax.numpy as jnp
import numpy as np

F16, BF16, F32 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32))


def sample(seed, shape, dtype, spread=0):
    """Normal values, each scaled by 2**k with |k| <= spread."""
    rng = np.random.RandomState(seed)
    values = np.ldexp(rng.standard_normal(shape), rng.randint(-spread, spread + 1, shape))
    return values.astype(F32).astype(dtype)


def corners(dtype):
    """Sixteen values, three of them NaNs."""
    info, unsigned = jnp.finfo(dtype), f"u{dtype.itemsize}"
    normal, tiny, huge = map(float, (info.smallest_normal, info.smallest_subnormal, info.max))
    values = [np.nan, 0, -0.0, 1, -1, np.inf, -np.inf, tiny, -3 * tiny, normal, huge, -huge, 3, 0.1]
    infinity = int(np.array(np.inf, dtype).view(unsigned))
    nans = np.array([infinity + 1, 2**info.bits - 2], unsigned).view(dtype)
    return np.concatenate([np.array(values).astype(dtype), nans])


def ordinary(dtype, size):
    """Four rows near 1. The first two start with every pair of corner values."""
    rows, special = sample(0, (4, size), dtype, 2), corners(dtype)
    rows[0, :256], rows[1, :256] = np.repeat(special, 16), np.tile(special, 16)
    rows[2:, :256] = special[np.random.RandomState(1).randint(0, 16, (2, 256))]
    return rows


def far_and_wide(dtype, size):
    """The same, with a quarter each of arbitrary bits, larger values and multiples of a half."""
    rows, rng, part = ordinary(dtype, size), np.random.RandomState(2), size // 4
    rows[:, -part:] = np.frombuffer(rng.bytes(4 * part * dtype.itemsize), dtype).reshape(4, part)
    rows[:, -2 * part : -part] = sample(3, (4, part), dtype, 8)
    rows[:, part : part + 128] = (rng.randint(-320, 321, (4, 128)) / 2).astype(dtype)
    return rows
