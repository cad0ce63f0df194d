"""The TPU's rarer operations: packing, random bits, the bare matrix unit, convolutions, prints."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like

import tilesim

pytestmark = pytest.mark.every_jax
newest_jax = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX cannot lower it yet")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run(function, *arrays, out=None, target="tpu-v6e"):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    with tilesim.emulate(target):
        return np.asarray(pl.pallas_call(kernel, out or jax.eval_shape(function, *arrays))(*arrays))


def test_floats_are_rounded_as_they_are_packed():
    low, high = normal(0, 2, 8, 128)
    packed = run(lambda *xs: pltpu.pack_elementwise(xs, packed_dtype=jnp.bfloat16), low, high)
    expected = np.stack([low, high], -1).astype(ml_dtypes.bfloat16).view(np.uint32)[..., 0]
    np.testing.assert_array_equal(packed, expected)


@pytest.mark.parametrize("index", [0, 3])
def test_unpacking_extends_the_sign(index):
    words = np.random.default_rng(0).integers(0, 1 << 32, (8, 128), np.uint32)
    types = {"packed_dtype": jnp.int8, "unpacked_dtype": jnp.int32}
    unpacked = run(lambda x: pltpu.unpack_elementwise(x, index=index, **types), words)
    np.testing.assert_array_equal(unpacked, words.view(np.int8)[:, index::4])


def test_stochastic_rounding_picks_a_neighbour_without_bias():
    x = np.full((64, 128), -(1 + 2**-9), np.float32)
    bits = np.random.default_rng(0).integers(0, 1 << 32, x.shape, np.uint32)
    out = run(lambda x, bits: pltpu.stochastic_round(x, bits, target_dtype=jnp.bfloat16), x, bits)
    values, counts = np.unique(out.astype(np.float32), return_counts=True)
    np.testing.assert_array_equal(values, [-(1 + 2**-7), -1])
    assert counts[0] / x.size == pytest.approx(0.25, abs=0.02)


def test_random_bits_follow_their_seeds():
    def draw(*seeds):
        def twice():
            pltpu.prng_seed(*seeds)
            return jnp.stack([pltpu.prng_random_bits((32, 128)) for _ in range(2)])

        return run(twice).view(np.uint8)

    bits = draw(1, 2)
    np.testing.assert_array_equal(bits, draw(1, 2))
    for other in (draw(2, 1), draw(1), bits[::-1]):
        assert np.unpackbits(bits ^ other).mean() == pytest.approx(0.5, abs=0.01)


def test_a_float_with_one_zero_converts_both_ways():
    x = normal(0, 32, 128) * 16
    narrow = run(lambda x: x.astype(jnp.float8_e4m3b11fnuz), x)
    expected = x.astype(ml_dtypes.float8_e4m3b11fnuz)
    np.testing.assert_array_equal(narrow.view(np.uint8), expected.view(np.uint8))
    np.testing.assert_array_equal(
        run(lambda x: x.astype(jnp.float32), narrow), np.float32(expected)
    )


def through_the_fifo(pops):
    a, b = (np.round(normal(seed, rows, 128) * 2) for seed, rows in ((0, 16), (1, 128)))

    def multiply(a, b):
        pltpu.matmul_push_rhs(b, staging_register=0, mxu_index=0, transpose=True)
        pltpu.matmul_lhs_fifo(a[:8], mxu_index=0, load_staged_rhs=0)
        pltpu.matmul_lhs_fifo(a[8:], mxu_index=0)
        pop = {"shape": (8, 128), "dtype": jnp.float32, "mxu_index": 0}
        return jnp.concatenate([pltpu.matmul_pop_fifo(**pop) for _ in range(pops)])

    return run(multiply, a, b, target="tpu-v5e"), a @ b.T


def test_the_matrix_unit_returns_rows_in_order():
    np.testing.assert_array_equal(*through_the_fifo(2))
    for pops, problem in ((1, "ends with data in the result FIFO"), (3, "FIFO is empty")):
        with pytest.raises(tilesim.KernelError, match=problem):
            through_the_fifo(pops)


@newest_jax
@pytest.mark.parametrize(("exponent_bits", "mantissa_bits"), [(5, 10), (8, 7), (2, 0), (8, 23)])
def test_reduce_precision_is_xlas(exponent_bits, mantissa_bits):
    def reduce(x):
        return lax.reduce_precision(x, exponent_bits, mantissa_bits)

    x = normal(0, 8, 128) * np.exp2(np.linspace(-20, 20, 128, dtype=np.float32))
    np.testing.assert_array_equal(run(reduce, x), reduce(x))


@newest_jax
@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (8, {"window_strides": (1, 1), "padding": "SAME"}),
        (8, {"window_strides": (2, 1), "padding": ((2, 0), (1, 3)), "rhs_dilation": (1, 2)}),
        (4, {"window_strides": (1, 1), "padding": ((1, 1), (0, 0)), "lhs_dilation": (2, 1)}),
    ],
)
def test_convolutions_are_xlas(depth, options):
    def convolve(x, w):
        layouts = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 8 // depth}
        return lax.conv_general_dilated(x, w, **layouts, **options)

    x, w = np.round(normal(0, 2, 6, 8, 8) * 2), np.round(normal(1, 3, 2, depth, 128) * 2)
    np.testing.assert_array_equal(run(convolve, x, w), convolve(x, w))


@newest_jax
def test_a_convolution_with_groups_of_batches_is_xlas():
    def convolve(x, w):
        layouts = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "batch_group_count": 2}
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", **layouts)

    x, w = np.round(normal(0, 6, 4, 8, 8) * 2), np.round(normal(1, 3, 2, 8, 128) * 2)
    np.testing.assert_array_equal(run(convolve, x, w), convolve(x, w))


def test_prints(capfd):
    def kernel(x_ref, out_ref):
        pl.debug_print("step {} of $2: {}", pl.program_id(0) - 1, x_ref[0, 1] / 2)
        pl.when(pl.program_id(0) == 1)(lambda: pl.debug_print("corner: {}", x_ref[:2, :2]))
        out_ref[...] = x_ref[...]

    with tilesim.emulate("tpu-v5e"):
        pl.pallas_call(kernel, like(TILE), grid=(2,))(TILE)
    assert capfd.readouterr().out == (
        "step -1 of $2: 0.5\nstep 0 of $2: 0.5\ncorner: {{0.0, 1.0},\n {128.0, 129.0}}\n"
    )


def test_matmuls_outside_kernels_have_the_tpus_default_precision():
    a, b = np.full((8, 128), 1 + 2**-10, np.float32), np.eye(128, dtype=np.float32)
    with tilesim.emulate("tpu-v5e"):
        products = [jnp.dot(a, b, precision=precision)[0, 0] for precision in (None, "highest")]
        assert [*products, jnp.dot(a, b[0])[0]] == [1, a[0, 0], a[0, 0]]
    assert jnp.dot(a, b)[0, 0] == a[0, 0]


@pytest.mark.parametrize("inside", [True, False])
def test_a_matmul_sums_each_pass_of_128_on_its_own(inside):
    # Each 1 would be lost beside 2^24 if the later passes did not start from zero.
    a, b = np.zeros((8, 300), np.float32), np.ones((300, 128), np.float32)
    a[:, 0], a[:, 128:] = 2**24, 1

    def multiply(a_ref, b_ref, out_ref):
        out_ref[...] = a_ref[...] @ b_ref[...]

    with tilesim.emulate("tpu-v5e"):
        out = (pl.pallas_call(multiply, like(TILE)) if inside else jnp.dot)(a, b)
    np.testing.assert_array_equal(out, 2**24 + 172)


def test_a_ragged_dot_sums_each_pass_of_128_on_its_own():
    a, b = np.zeros((8, 384), np.float32), np.ones((2, 384, 128), np.float32)
    a[:, 0], a[:, 128:] = 2**24, 1
    with tilesim.emulate("tpu-v5e"):
        out = jax.lax.ragged_dot(a, b, jnp.array([3, 5]))
    np.testing.assert_array_equal(out, 2**24 + 256)


def test_a_kernel_on_a_mesh_of_cores_takes_an_operand_in_smem():
    def call(scale, x):
        def body(out_ref, scratch):
            scratch[...] = jnp.full(scratch.shape, scale, jnp.float32)
            pltpu.sync_copy(scratch, out_ref)

        mesh, scratch = pltpu.TensorCoreMesh(axis_name="core"), [pltpu.VMEM(x.shape, x.dtype)]
        return pl.kernel(body, like(x), mesh=mesh, scratch_types=scratch)()

    with tilesim.emulate("tpu-v5e"):
        out = jax.jit(call)(3, TILE)
    np.testing.assert_array_equal(out, 3)


@pytest.mark.parametrize("reads_early", [False, True])
def test_an_output_that_stays_in_vmem_is_its_own_window_under_a_dma(reads_early):
    def start(x_ref, kept_ref, semaphore):
        pltpu.async_copy(x_ref, kept_ref, semaphore)

    def finish(x_ref, kept_ref, semaphore, out_ref):
        if reads_early:
            out_ref[...] = kept_ref[...]
        pltpu.make_async_copy(x_ref, kept_ref, semaphore).wait()
        out_ref[...] = kept_ref[...]

    specs = [pl.BlockSpec(memory_space=at) for at in (pltpu.HBM, pltpu.VMEM, pltpu.SEMAPHORE)]
    kept = pltpu.VMEM(TILE.shape, TILE.dtype), pltpu.SemaphoreType.DMA

    def call(x):
        started = pl.pallas_call(start, kept, in_specs=specs[:1], out_specs=specs[1:])(x)
        return pl.pallas_call(finish, like(x), in_specs=specs)(x, *started)

    with tilesim.emulate("tpu-v5e", checks="warn") as run:
        out = jax.jit(call)(TILE)
    np.testing.assert_array_equal(out, TILE)
    assert [finding.kind for finding in run.findings] == ["race"] * reads_early
