"""The matmuls that ship with JAX, unmodified, against NumPy in float64."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper
from jax.experimental.pallas.ops.tpu import matmul as tpu

import tilesim

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32
M, N = hopper.MatmulDimension
# Relative to the largest element: twice what rounding the result costs. A TPU rounds float32
# operands to bfloat16.
TOLERANCE = {F16: 1e-3, BF16: 8e-3, F32: 8e-3, jnp.int8: 0}


def every_jax(*values):
    return pytest.param(*values, marks=pytest.mark.every_jax)


def operand(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    values = rng.integers(-128, 128, shape) if dtype == jnp.int8 else rng.standard_normal(shape)
    return values.astype(dtype)


def check(target, matmul, shape, dtype, addend=0, kinds=frozenset(), **options):
    m, n, k = shape
    a, b = operand(0, (m, k), dtype), operand(1, (k, n), dtype)
    with tilesim.emulate(target, **options) as run:
        result = np.asarray(jax.jit(matmul)(a, b))
    expected = a.astype(np.float64) @ b.astype(np.float64) + np.asarray(addend, np.float64)
    assert result.shape == expected.shape
    error = np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
    assert error <= TOLERANCE[dtype]
    assert len(run.launches) == 1
    assert {finding.kind for finding in run.findings} == kinds
    return result


@pytest.mark.parametrize(
    ("target", "shape", "block", "dtype"),
    [
        every_jax("tpu-v5e", (1024, 1024, 1024), (256, 256, 256), BF16),
        ("tpu-v5e", (8, 128, 128), (8, 128, 128), F32),
        ("tpu-v5e", (96, 384, 640), (32, 128, 128), BF16),
        ("tpu-v4", (384, 256, 512), (128, 256, 256), BF16),
        ("tpu-v5p", (512, 512, 384), (256, 128, 128), F32),
        ("tpu-v6e", (256, 512, 1024), (128, 512, 512), jnp.int8),
    ],
)
def test_tpu(target, shape, block, dtype):
    out_dtype = jnp.int32 if dtype == jnp.int8 else dtype

    def matmul(a, b):
        return tpu.matmul(a, b, block_shape=block[:2], block_k=block[2], out_dtype=out_dtype)

    check(target, matmul, shape, dtype)


@pytest.mark.parametrize(
    ("shape", "tile", "stages", "dtype", "options"),
    [
        every_jax((1024, 1024, 1024), (128, 128, 64), 4, F16, {}),
        ((64, 128, 64), (64, 64, 64), 2, F16, {}),
        ((384, 256, 320), (64, 128, 32), 3, BF16, {"wg_dimension": M}),
        ((256, 256, 512), (128, 64, 128), 2, BF16, {"cluster_dimension": N}),
        ((256, 128, 48), (64, 32, 16), 6, F16, {"cluster_dimension": M, "epi_tile_n": 32}),
        # More tiles than the chip has multiprocessors, so blocks take several.
        ((1152, 1152, 128), (64, 64, 64), 2, F16, {"grid_minor_dim": M, "grid_tile_width": 4}),
    ],
)
def test_hopper(shape, tile, stages, dtype, options):
    config = hopper.TuningConfig(*tile, stages, **options)
    check("h100", lambda a, b: hopper.matmul(a, b, None, config), shape, dtype)


def test_hopper_with_an_addend():
    config = hopper.TuningConfig(64, 64, 64, 2)
    c = operand(2, (128, 256), F32)
    check("h100", lambda a, b: hopper.matmul(a, b, c, config), (128, 256, 192), F16, addend=c)


# In JAX 0.11.2 each block of a pair cancels a cluster of its own, and both answers go to both.
LOSES_TILES = jax.__version__ == "0.11.2"
PAIRS = [False] if LOSES_TILES else [False, True]


def blackwell_matmul(tile, stages, collective, **options):
    config = blackwell.TuningConfig(*tile, stages, collective, **options)
    return lambda a, b: blackwell.matmul_kernel(a, b, config)


@pytest.mark.parametrize("collective", [False, True])
@pytest.mark.parametrize(
    ("shape", "tile", "stages", "dtype", "options"),
    [
        every_jax((1024, 1024, 1024), (128, 128, 64), 4, F16, {}),
        ((256, 128, 64), (128, 64, 64), 2, BF16, {}),
        ((512, 256, 384), (128, 128, 128), 2, BF16, {"grid_tile_width": 2}),
        ((256, 384, 224), (128, 64, 32), 6, F16, {"epilogue_tile_n": 32}),
    ],
)
def test_blackwell(shape, tile, stages, dtype, options, collective):
    # The second answer's bytes are more than the barrier expects.
    fault = {"checks": "warn", "kinds": {"barrier-misuse"}} if collective and LOSES_TILES else {}
    check("b200", blackwell_matmul(tile, stages, collective, **options), shape, dtype, **fault)


@pytest.mark.every_jax
@pytest.mark.parametrize("collective", [False, True])
def test_blackwell_with_more_tiles_than_the_chip_holds(collective):
    matmul = blackwell_matmul((128, 128, 64), 4, collective)
    is_faulty = collective and LOSES_TILES
    expected = pytest.raises(tilesim.KernelError, match="two different `try_cancel` responses")
    with expected if is_faulty else contextlib.nullcontext():
        check("b200", matmul, (2048, 2560, 64), F16)


@pytest.mark.every_jax
@pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
@pytest.mark.parametrize("collective", PAIRS)
def test_blackwell_bits_do_not_depend_on_who_takes_a_tile(collective):
    matmul = blackwell_matmul((128, 64, 64), 3, collective)
    # A pair that takes three tiles has the faults that docs/evidence/faults.md describes.
    faults = (
        {"barrier-misuse"} if jax.__version_info__ >= (0, 12, 2) else {"race", "barrier-misuse"}
    )
    options = {"checks": "warn", "kinds": faults if collective else set()}
    first, second = (
        check(
            "b200", matmul, (512, 512, 256), F16, resident_clusters=clusters, seed=seed, **options
        )
        for clusters, seed in [(1, 0), (3, 7)]
    )
    np.testing.assert_array_equal(first, second)
