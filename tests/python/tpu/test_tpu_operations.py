"""Each operation inside a TPU kernel, against the same function outside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim


def sample(dtype, seed=0, shape=(16, 128)):
    rng = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)
    return (4 * rng.standard_normal(shape)).astype(dtype)


def run(kernel, like, *arguments, compiles=True):
    """What the TPU compiler refuses runs only with checks off."""
    with tilesim.emulate("tpu-v6e", checks="raise" if compiles else "off"):
        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(like.shape, like.dtype))
        return np.asarray(call(*arguments))


def check(function, *arguments, expected=None, rtol=0.0, atol=0.0, compiles=True):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    if expected is None:
        expected = np.asarray(function(*map(jnp.asarray, arguments)))
    actual = run(kernel, expected, *arguments, compiles=compiles)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def stacked(*functions):
    """One kernel for many operations, since tracing costs more than running."""
    return lambda *arguments: jnp.stack([function(*arguments) for function in functions])


COMPARISONS = [
    lambda a, b, compare=compare: jnp.where(compare(a, b), a, b + 1)
    for compare in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, *COMPARISONS]


@pytest.mark.every_jax
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_float_arithmetic(dtype):
    a, b = sample(dtype), sample(dtype, 1)
    a[0, :4], b[0, :4] = [np.nan, 1, np.inf, 2], [1, np.nan, np.inf, 2]
    check(stacked(*ARITHMETIC), a, b, compiles=dtype == jnp.float32)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.uint32, jnp.int16, jnp.uint16, jnp.int8])
def test_integer_arithmetic(dtype):
    a, b = sample(dtype), sample(dtype, 1)
    b[0], b[1] = a[0], 0
    bitwise = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    shifts = [
        lambda a, b, shift=shift: shift(a, b & 63)
        for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    ]
    counts = [lambda a, b: lax.clz(a), lambda a, b: lax.population_count(a)]
    check(stacked(*ARITHMETIC, *bitwise, *shifts, *counts), a, b, compiles=dtype == jnp.int32)


def test_functions_of_a_float():
    x = sample(jnp.float32)
    x[0, :6] = [0.5, 1.5, -2.5, np.inf, -np.inf, np.nan]
    exact = [lax.neg, lax.abs, lax.sign, lax.ceil, lax.floor, lax.round, jnp.round]
    check(stacked(*exact, lambda x: jnp.where(jnp.isfinite(x), x, 0)), x)
    smooth = [lax.exp, lax.exp2, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.logistic, lax.erf]
    circular = [lax.sin, lax.cos, lax.tan, lax.tanh, lambda x: jnp.abs(x) ** (x / 4)]
    check(stacked(*smooth, *circular), x, rtol=2e-6)


@pytest.mark.parametrize(
    "dtype",
    [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int32, jnp.int8, jnp.uint8],
)
def test_conversions(dtype):
    compiles = dtype != jnp.float16
    check(lambda x: x.astype(dtype), 20 * sample(jnp.float32), compiles=compiles)
    check(lambda x: x.astype(jnp.float32), sample(dtype), compiles=compiles)


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, jnp.float8_e8m0fnu])
def test_microscaling_formats_widen(dtype):
    x = np.abs(sample(jnp.float32)).astype(dtype)
    compiles = dtype != jnp.float4_e2m1fn
    check(lambda x: x.astype(jnp.float32), x, expected=x.astype(np.float32), compiles=compiles)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_four_bit_integers(dtype):
    check(lambda x: x.astype(jnp.int32), sample(dtype))
    check(lambda x: x.astype(dtype), sample(jnp.int32))


def test_booleans():
    a, b = sample(jnp.float32) > 0, sample(jnp.float32, 1) > 0
    check(lambda a, b: (a & ~b) | (a ^ b), a, b)


MOVES = {
    "transpose": lambda x: x.transpose(1, 2, 0),
    "reshape": lambda x: x.reshape(32, 384),
    "slice": lambda x: x[1:, 3:11, 100:],
    "index": lambda x: x[2, 5],
    "scalar": lambda x: x + x[1, 2, 3],
    "broadcast": lambda x: x[:, :1] + x[:1, :, :1],
    "concatenate": lambda x: jnp.concatenate([x[:, 8:], x, x[:, :3]], axis=1),
    "tile": lambda x: jnp.tile(x, (1, 2, 3)),
    "iota": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1),
    "gather": lambda x: jnp.take_along_axis(x[0, :, :128], x[1, :, :128] & 127, axis=1),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    check(MOVES[name], sample(jnp.int32, shape=(3, 16, 256)))


def test_roll():
    x = sample(jnp.float32)
    check(lambda x: pltpu.roll(x, 3, 0), x, expected=np.roll(x, 3, 0))
    skewed = np.stack([np.roll(row, 5 + 2 * at) for at, row in enumerate(x)])
    check(lambda x: pltpu.roll(x, 5, 1, stride=2, stride_axis=0), x, expected=skewed)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)])
def test_reductions(axis):
    x = np.round(sample(jnp.float32, shape=(3, 13, 200)))
    reductions = [lambda x, f=f: f(x, axis) for f in (jnp.sum, jnp.max, jnp.min)]
    check(stacked(*reductions), x)
    check(stacked(*reductions), x.astype(np.int32))


@pytest.mark.parametrize("axis", [0, 1])
def test_positions_of_extremes(axis):
    check(stacked(lambda x: x.argmax(axis), lambda x: x.argmin(axis)), sample(jnp.float32))


def test_bitcasts_pack_neighbouring_rows():
    narrow = sample(jnp.uint16)
    wide = narrow[0::2].astype(np.uint32) | narrow[1::2].astype(np.uint32) << 16
    for source, target in [(narrow, wide), (wide, narrow)]:

        def load(x_ref, o_ref):
            o_ref[...] = x_ref.bitcast(o_ref.dtype)[...]

        def store(x_ref, o_ref):
            o_ref.bitcast(x_ref.dtype)[...] = x_ref[...]

        check(lambda x, dtype=target.dtype: pltpu.bitcast(x, dtype), source, expected=target)
        np.testing.assert_array_equal(run(load, target, source), target)
        np.testing.assert_array_equal(run(store, target, source), target)


def test_a_chain_of_reference_transforms():
    def kernel(x_ref, o_ref):
        lower_half = x_ref.bitcast(jnp.int8).reshape(2, 32, 128).at[1]
        o_ref[...] = lower_half.bitcast(jnp.uint16)[...]

    x = sample(jnp.uint32)
    halves = np.stack([x[8:] & 0xFFFF, x[8:] >> 16], axis=1).reshape(16, 128).astype(np.uint16)
    np.testing.assert_array_equal(run(kernel, halves, x), halves)


def test_strided_masked_and_reshaped_accesses():
    def kernel(x_ref, o_ref):
        o_ref[0::2] = x_ref[1::2]
        o_ref[1::2] = x_ref.reshape(2, 8, 128)[1]
        pltpu.store(o_ref, x_ref[...], mask=x_ref[...] > 0)

    x = sample(jnp.float32)
    woven = np.stack([x[1::2], x[8:]], axis=1).reshape(x.shape)
    np.testing.assert_array_equal(run(kernel, x, x), np.where(x > 0, x, woven))


def test_nested_loops_that_swap_what_they_carry():
    def function(x, y):
        def inner(i, pair):
            a, b = pair
            return b, lax.switch(i % 3, [lambda: a, lambda: a + x, lambda: a * b])

        def outer(state):
            count, a, b = state
            return count + 1, *lax.fori_loop(0, count, inner, (b, a))

        _, a, b = lax.while_loop(lambda state: state[0] < 6, outer, (0, x, y))
        return a - 3 * b

    check(function, sample(jnp.int32), sample(jnp.int32, 1))


@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs"),
    [
        ("mk,kn->mn", (24, 200), (200, 130)),
        ("mk,nk->mn", (24, 200), (130, 200)),
        ("km,kn->mn", (200, 24), (200, 130)),
        ("km,nk->mn", (200, 24), (130, 200)),
        ("bmk,bnk->bmn", (3, 8, 128), (3, 16, 128)),
        ("mbk,bkn->bmn", (8, 3, 128), (3, 128, 16)),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_matmul_dimension_numbers(subscripts, lhs, rhs, dtype):
    a, b = sample(jnp.int8, 0, lhs).astype(dtype), sample(jnp.int8, 1, rhs).astype(dtype)
    wide = np.int32 if dtype == jnp.int8 else np.float32
    expected = np.einsum(subscripts, a.astype(wide), b.astype(wide))
    check(
        lambda a, b: jnp.einsum(subscripts, a, b, preferred_element_type=wide),
        a,
        b,
        expected=expected,
    )


def test_f32_matmul_passes_as_bf16_unless_asked_otherwise():
    a, b = sample(jnp.float32), sample(jnp.float32, 1, (128, 128))
    rounded = a.astype(jnp.bfloat16).astype(float) @ b.astype(jnp.bfloat16).astype(float)
    exact = a.astype(float) @ b.astype(float)
    assert np.abs(rounded - exact).max() > 0.1
    check(jnp.dot, a, b, expected=rounded.astype(np.float32), atol=1e-3)
    highest = lambda a, b: jnp.dot(a, b, precision="highest")
    check(highest, a, b, expected=exact.astype(np.float32), atol=1e-3)


def test_a_product_with_a_vector_keeps_f32():
    a, b = sample(jnp.float32), sample(jnp.float32, 1, (128,))
    check(jnp.dot, a, b, expected=(a.astype(float) @ b).astype(np.float32), atol=1e-3)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older lowerings refuse this precision")
def test_three_pass_matmul():
    a, b = sample(jnp.float32), sample(jnp.float32, 1, (128, 128))
    exact = (a.astype(float) @ b.astype(float)).astype(np.float32)
    check(lambda a, b: jnp.dot(a, b, precision="high"), a, b, expected=exact, atol=1e-2)


def test_arithmetic_takes_subnormals_for_zero():
    x = np.resize(np.float32([1e-45, -1e-39, 2e-38, -3e-38, 0, 1]), (16, 128))
    large = lambda x: x * 1e30
    functions = [large, lambda x: x * 0.25, jnp.sqrt, jnp.ceil, lambda x: jnp.exp(x - 90), jnp.abs]
    functions.append(lambda x: x.astype(bool).astype(jnp.float32))
    assert np.asarray(large(jnp.asarray(x)))[0, 0] == 0, "XLA's CPU backend flushes them too"
    check(stacked(*functions), x, rtol=1e-6)
