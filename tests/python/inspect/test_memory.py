"""Buffers and barriers by name."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, gpu_deadlock, like, line_of, tpu_block
from tutorial_kernels import race, racing_matmul

import tilesim


def here(marker):
    return line_of(marker, __file__)


@pytest.mark.every_jax
def test_a_race_leaves_its_operands_in_their_logical_shapes():
    memory, a, b = race().memory, racing_matmul.A, racing_matmul.B
    np.testing.assert_array_equal(memory["a"].values, [a[:, 128:192], a[:, 64:128]])
    acc = memory["acc"]
    assert (acc.space, acc.dtype, acc.defined.all()) == ("TMEM", "float32", True)
    np.testing.assert_array_equal(acc.values, a[:, :64].astype(np.float32) @ b[:64])
    # Under the 128-byte swizzle, row 1 has its first two chunks exchanged.
    raw = memory["a"].raw.view(np.float16)
    np.testing.assert_array_equal(raw[64:80], a[1, [*range(136, 144), *range(128, 136)]])
    with pytest.raises(KeyError, match=r"the names are.*acc"):
        memory["nothing"]
    with pytest.raises(KeyError, match=r"memory\.barrier"):
        memory["full"]


@pytest.mark.parametrize("checks", ["raise", "off"])
def test_shared_memory_knows_its_writers(checks):
    def kernel(x_ref, out_ref, rows):
        rows[0] = x_ref[0]  # first row
        rows[1] = rows[3] + 1  # from nowhere
        out_ref[...] = rows[0]

    call = plgpu.kernel(kernel, out_type=like(TILE[0]), scratch_types=[plgpu.SMEM((4, 128), "f4")])
    with tilesim.emulate("h100", checks=checks) as run:
        call(TILE)
    rows = run.launches[0].inspect().memory["rows"]
    assert rows.defined.all(1).tolist() == [True, checks == "off", False, False]
    assert rows.lines[:, 7].tolist() == [here("first row"), here("from nowhere"), 0, 0]
    assert (rows.writer(0, 0).file, rows.writer(2, 0)) == (__file__, None)
    np.testing.assert_array_equal(rows.values[0], TILE[0])


@pytest.mark.every_jax
@pytest.mark.parametrize("semantics", ["Lane", "Warpgroup"])
@pytest.mark.parametrize("swizzle", [None, 64, 128])
def test_shared_memory_layouts(semantics, swizzle):
    x = (np.arange(64 * 128).reshape(64, 128) % 251).astype(np.float16)
    tiled = swizzle and (plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle))

    def kernel(x_ref, out_ref, landed, acc, tile):
        plgpu.copy_gmem_to_smem(x_ref, tile, landed)
        plgpu.barrier_wait(landed)
        plgpu.copy_smem_to_gmem(tile, out_ref)
        plgpu.wait_smem_to_gmem(0)

    tile = plgpu.SMEM(x.shape, x.dtype, transforms=tiled or ())
    scratch = [plgpu.Barrier(), plgpu.ACC((64, 8)), tile]
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])
    with tilesim.emulate("h100") as run:
        plgpu.kernel(kernel, out_type=like(x), scratch_types=scratch, compiler_params=params)(x)
    np.testing.assert_array_equal(run.launches[0].inspect().memory["tile"].values, x, strict=True)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("rows", "dtype", "packed"),
    [(128, "bfloat16", True), (128, "float16", False), (64, "float32", None)],
)
def test_tensor_memory_layouts(rows, dtype, packed):
    x = (np.arange(rows * 64).reshape(rows, 64) % 251).astype(dtype)
    layout = plgpu.Layout.TCGEN05 if rows == 128 else plgpu.Layout.WGMMA

    def kernel(x_ref, out_ref, tmem):
        plgpu.async_store_tmem(tmem, plgpu.load(x_ref, layout=layout, optimized=False))
        plgpu.commit_tmem()
        out_ref[...] = jnp.zeros(128, jnp.float32)

    scratch = [plgpu.TMEM(x.shape, x.dtype, packed=packed)]
    with tilesim.emulate("b200") as run:
        plgpu.kernel(kernel, out_type=like(TILE[0]), scratch_types=scratch)(x)
    np.testing.assert_array_equal(run.launches[0].inspect().memory["tmem"].values, x, strict=True)


def test_a_deadlock_shows_its_barrier():
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        gpu_deadlock(TILE)
    barrier = raised.value.memory.barrier("barrier")
    assert (barrier.phase, barrier.pending_bytes, barrier.count) == (0, 0, None)
    assert barrier.pending_arrivals > 0


def test_vmem_and_semaphores_at_a_deadlock():
    def kernel(x_ref, out_ref, half, sems):
        half[:8] = x_ref[...].astype(jnp.bfloat16)  # half
        pl.semaphore_signal(sems.at[1], 3)
        pl.semaphore_wait(sems.at[0])
        out_ref[...] = x_ref[...]

    x = TILE.astype(np.uint32)
    scratch = [pltpu.VMEM((16, 128), jnp.bfloat16), pltpu.SemaphoreType.REGULAR((2,))]
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("tpu-v5e"):
        pl.pallas_call(kernel, like(x), scratch_shapes=scratch)(x)
    memory = raised.value.memory
    np.testing.assert_array_equal(memory["x_ref"].values, x, strict=True)
    np.testing.assert_array_equal(memory["half"].values[:8], x.astype(jnp.bfloat16), strict=True)
    assert memory["half"].lines[:, 0].tolist() == [here("half")] * 8 + [0] * 8
    assert memory["half"].defined.sum() == 8 * 128 and not memory["out_ref"].defined.any()
    assert [memory.barrier(f"sems[{i}]").count for i in range(2)] == [0, 3]


@pytest.mark.parametrize(
    ("keeps", "expected"),
    [(None, [True, False, True, False]), (True, [True] * 4), (False, [False] * 4)],
)
def test_inputs_are_kept_within_a_budget_and_for_findings(keeps, expected):
    def is_kept(launch):
        try:
            return bool(launch.inspect())
        except ValueError as error:
            assert "keep_inputs=True" in str(error)
            return False

    # Two of them are more than the 64 MiB that a block keeps.
    large = np.zeros((40 << 11, 128), np.float32)
    with pytest.raises(tilesim.KernelError), tilesim.emulate("tpu-v5e", keep_inputs=keeps) as run:
        for block in (0, 0, -1, -1):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.block_until_ready(tpu_block(large, block))
    assert [is_kept(launch) for launch in run.launches] == expected
