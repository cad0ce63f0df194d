"""Float arithmetic as the device compiler rewrites it, through both of Pallas's lowerings.

Each case pairs a function with the instructions that it becomes, evaluated in NumPy. They were read
from the PTX and SASS that JAX 0.11.2 and CUDA 13 compile for sm_90a, not recorded on a chip.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import tilesim

pytestmark = pytest.mark.every_jax

SIZE = 512
FLOATS = [np.dtype(dtype) for dtype in (jnp.float32, jnp.float16, jnp.bfloat16)]
F32 = np.float32


def operands(dtype):
    """Four rows. The first two start with every pair of 16 corner values."""
    rng = np.random.RandomState(0)
    info = jnp.finfo(dtype)
    unsigned = f"u{info.bits // 8}"
    normal, tiny, huge = map(float, (info.smallest_normal, info.smallest_subnormal, info.max))
    paired = [np.nan, 0, -0.0, 1, -1, np.inf, -np.inf, tiny, -3 * tiny, normal, huge, -huge, 3, 0.1]
    infinity = int(np.array(np.inf, dtype).view(unsigned))
    nans = np.array([infinity + 1, 2**info.bits - 2], unsigned).view(dtype)
    corners = np.concatenate([np.array(paired).astype(dtype), nans])
    edges = [0.5 - float(info.epsneg) / 2, 0.5, 1.5, 2.5, 2.0**info.nmant + 1, 127.5, 128, 255.5]
    edges += [256, 448, 465, 32768, 65504, 65520, 65536, 2.0**31, 2.0**32, 2.0**-25, 1 + 2.0**-8]
    rows = np.ldexp(rng.standard_normal((4, SIZE)), rng.randint(-2, 3, (4, SIZE)))
    rows[0, 256 : 256 + 2 * len(edges)] = edges + [-edge for edge in edges]
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32).astype(dtype)
    rows[0, :256], rows[1, :256] = np.repeat(corners, 16), np.tile(corners, 16)
    rows[2:, :256] = corners[rng.randint(0, 16, (2, 256))]
    return rows


def apply(functions, dtype, semantics):
    """Each function gets its own copy of the operands, and `n`, a 5 that is not a constant."""
    rows = operands(dtype)

    def call(function, row, rounds):
        spec = inspect.getfullargspec(function)
        return function(*map(row, range(len(spec.args))), **{n: rounds() for n in spec.kwonlyargs})

    def body(source, rounds, *outputs):
        for at, (function, output) in enumerate(zip(functions, outputs, strict=True)):
            output[...] = call(function, lambda row, at=at: source[at, row], lambda: rounds[0])

    def out_type(function):
        return jax.eval_shape(lambda rows: call(function, lambda row: rows[row], lambda: 5), rows)

    kernel = plgpu.kernel(
        body,
        out_type=list(map(out_type, functions)),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics]),
    )
    results = jax.jit(kernel)(np.stack([rows] * len(functions)), np.full(4, 5, np.int32))
    return [np.asarray(result) for result in results]


def bits(array):
    return array.view(f"u{array.dtype.itemsize}")


def fma(x, y, z):
    """x * y + z, rounded once: the f64 sum is rounded to odd, and then to the grid of x's type."""
    info = jnp.finfo(x.dtype)
    y, z = (np.asarray(value, x.dtype).astype(float) for value in (y, z))
    product = x.astype(float) * y
    total = product + z
    error = (product - (total - (total - product))) + (z - (total - product))
    moves = (abs(error) > 0) & (bits(total) % 2 == 0)
    total = np.where(moves, np.nextafter(total, error * np.inf), total)
    step = np.ldexp(1.0, np.maximum(np.frexp(total)[1] - 1, info.minexp) - info.nmant)
    return (np.rint(total / step) * step).astype(x.dtype)


def times(x, constant):
    return x * x.dtype.type(constant)


def quotient(x, divisor, scale=1):
    reciprocal = 1 / (F32(x.dtype.type(divisor)) * F32(scale))
    return (x.astype(F32) * F32(scale) * reciprocal).astype(x.dtype)


def loop(rounds, body, initial):
    return lax.fori_loop(0, rounds, lambda _, carry: body(carry), initial)


def five_times(body, value):
    for _ in range(5):
        value = body(value)
    return value


def wide(x):
    return x.astype(F32)


EVERY_FORMAT = {
    "x+y": (lambda x, y: x + y,) * 2,
    "x-y": (lambda x, y: x - y,) * 2,
    "x*y": (lambda x, y: x * y,) * 2,
    "x*-1": (lambda x: x * -1, lambda x: -x),
    "x*y+z": (lambda x, y, z: x * y + z, fma),
    "z+x*y": (lambda x, y, z: z + x * y, fma),
    "x*y*1+z": (lambda x, y, z: x * y * 1 + z, fma),
    "x*y-z": (lambda x, y, z: x * y - z, lambda x, y, z: fma(x, y, -z)),
    "z-x*y": (lambda x, y, z: z - x * y, lambda x, y, z: fma(-x, y, z)),
    "-(x*y)+z": (lambda x, y, z: -(x * y) + z, lambda x, y, z: fma(-x, y, z)),
    "-(x*y)-z": (lambda x, y, z: -(x * y) - z,) * 2,
    "z-(-(x*y))": (lambda x, y, z: z - (-(x * y)), fma),
    "x*y*-1-z": (lambda x, y, z: x * y * -1 - z, lambda x, y, z: fma(x, -y, -z)),
    "abs(x*y)+z": (lambda x, y, z: abs(x * y) + z,) * 2,
    "x*y+z*w": (lambda x, y, z, w: x * y + z * w, lambda x, y, z, w: fma(x, y, z * w)),
    "z*w+x*y": (lambda x, y, z, w: z * w + x * y, lambda x, y, z, w: fma(x, y, z * w)),
    "x*w+y*z": (lambda x, y, z, w: x * w + y * z, lambda x, y, z, w: fma(y, z, x * w)),
    "z*w-x*y": (lambda x, y, z, w: z * w - x * y, lambda x, y, z, w: fma(z, w, -(x * y))),
    "-x*y+z*w": (lambda x, y, z, w: -x * y + z * w, lambda x, y, z, w: fma(z, w, -(x * y))),
    "-(x*y)+z*w": (lambda x, y, z, w: -(x * y) + z * w, lambda x, y, z, w: fma(z, w, -(x * y))),
    "x*-0.3+y*z": (lambda x, y, z: x * -0.3 + y * z, lambda x, y, z: fma(y, z, times(x, -0.3))),
    "(x+y)*z+x*y": (lambda x, y, z: (x + y) * z + x * y, lambda x, y, z: fma(x, y, (x + y) * z)),
    "x*y-x*y": (lambda x, y: x * y - x * y, lambda x, y: fma(x, y, -(x * y))),
    "product used twice": (
        lambda x, y, z: (x * y + z) * (x * y),
        lambda x, y, z: fma(x, y, z) * (x * y),
    ),
    "the less used product": (
        lambda x, y, z, w: (x * y + z * w) * (x * y),
        lambda x, y, z, w: fma(z, w, x * y) * (x * y),
    ),
    "the last sum first": (
        lambda x, y, z, w: (x * y + z * w) * (x * y + w),
        lambda x, y, z, w: fma(x, y, z * w) * fma(x, y, w),
    ),
    "narrowed product": (lambda x, y, z: (wide(x) * wide(y)).astype(x.dtype) + z, fma),
    "narrowed sum": (lambda x, y, z: (wide(x * y) + wide(z)).astype(x.dtype), fma),
    "x/7": (lambda x: x / 7, lambda x: quotient(x, 7)),
    "x/0.1": (lambda x: x / 0.1, lambda x: quotient(x, 0.1)),
    "x/4+y": (lambda x, y: x / 4 + y, lambda x, y: times(x, 0.25) + y),
    "x/3+y*z": (lambda x, y, z: x / 3 + y * z, lambda x, y, z: fma(y, z, quotient(x, 3))),
    "quotient used twice": (
        lambda x, y: (x / 3 + y) * (x / 3),
        lambda x, y: (quotient(x, 3) + y) * quotient(x, 3),
    ),
    "in a loop": (
        lambda x, y, z, *, n: loop(n, lambda c: c * x + y, z),
        lambda x, y, z: five_times(lambda c: fma(c, x, y), z),
    ),
    "hoisted from a loop": (
        lambda x, y, z, *, n: loop(n, lambda c: c + x * y, z),
        lambda x, y, z: five_times(lambda c: c + x * y, z),
    ),
    "after a loop": (
        lambda x, y, z, *, n: loop(n, lambda c: c * y, x) + z,
        lambda x, y, z: five_times(lambda c: c * y, x) + z,
    ),
    "into a branch": (
        lambda x, y, z, *, n: lax.cond(n > 0, lambda p: p + z, lambda p: z, x * y),
        fma,
    ),
    "out of a branch": (
        lambda x, y, z, *, n: lax.cond(n > 0, lambda: x * y, lambda: x) + z,
        lambda x, y, z: x * y + z,
    ),
}
ONLY_F32 = {
    "x/3+y": (lambda x, y: x / 3 + y, lambda x, y: fma(x, 1 / 3, y)),
    "y-x/3": (lambda x, y: y - x / 3, lambda x, y: fma(-x, 1 / 3, y)),
    "y/7+x/3": (lambda x, y: y / 7 + x / 3, lambda x, y: fma(x, 1 / 3, quotient(y, 7))),
    "x/1e38": (lambda x: x / 1e38, lambda x: quotient(x, 1e38, 0.25)),
    "x/1e-39": (lambda x: x / 1e-39, lambda x: quotient(x, 1e-39, 2**24)),
}
ONLY_16_BITS = {
    "x/3+y": (lambda x, y: x / 3 + y, lambda x, y: quotient(x, 3) + y),
    "widened product": (lambda x, y, z: wide(x * y) + wide(z),) * 2,
}


@pytest.mark.parametrize("semantics", ["Lane", "Warpgroup"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounds_where_the_compiled_code_does(dtype, semantics):
    cases = EVERY_FORMAT | (ONLY_F32 if dtype == F32 else ONLY_16_BITS)
    if semantics == "Warpgroup" and jax.__version__ == "0.11.1":
        # This lowering writes -x as 0 - x, which is another program.
        cases = {name: case for name, case in cases.items() if name[0] != "-" and "(-" not in name}
    with tilesim.emulate("h100"):
        results = apply([function for function, _ in cases.values()], dtype, semantics)
    rows, wrong = operands(dtype), []
    for (name, (_, compiled)), result in zip(cases.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = compiled(*rows[: len(inspect.signature(compiled).parameters)])
            is_nan = np.isnan(expected)
        only_nan = np.iinfo(bits(expected).dtype).max >> 1
        if not np.array_equal(bits(result), np.where(is_nan, only_nan, bits(expected))):
            wrong.append(name)
    assert not wrong


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_dropped_operation_keeps_the_payload_of_a_nan(dtype):
    identities = [lambda x: x * 1, lambda x: x / 1, lambda x: x - 0, lambda x: lax.neg(-x)]
    identities.append(lambda x: wide(x).astype(dtype))
    with tilesim.emulate("h100"):
        results = apply(identities, dtype, "Lane")
    for result in results:
        np.testing.assert_array_equal(bits(result), bits(operands(dtype)[0]))


@pytest.mark.parametrize(("narrow", "register"), [(np.int8, np.int16), (np.uint8, np.uint16)])
def test_a_cast_to_eight_bits_saturates_at_sixteen_and_wraps(narrow, register):
    with tilesim.emulate("h100"):
        [result] = apply([lambda x: x.astype(narrow)], FLOATS[0], "Lane")
    limits = np.iinfo(register)
    saturated = np.nan_to_num(operands(FLOATS[0])[0]).clip(limits.min, limits.max)
    np.testing.assert_array_equal(result, saturated.astype(register).astype(narrow))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y, z, *, n: loop(n, lambda c: (c + z) * y, x), "only if its loop is unrolled"),
        (lambda x, y, z: loop(3, lambda c: c + x * y, z), "only if its loop is unrolled"),
    ],
)
def test_refuses_what_it_cannot_match(function, reason):
    with pytest.raises(tilesim.Unsupported, match=reason), tilesim.emulate("h100"):
        apply([function], FLOATS[0], "Lane")
