"""Atomics, gathers, `cp.async`, distributed shared memory and `mma.sync`, through JAX."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import gpu_double, like, line_of, plain_kernel
from test_gpu_units import integers, swizzled

import tilesim

pytestmark = pytest.mark.every_jax


def load(ref, layout=plgpu.Layout.WGMMA):
    return plgpu.load(ref, layout=layout, optimized=False)


def finding_of(target, run):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate(target):
        run()
    return caught.value.finding


@pytest.mark.parametrize(
    ("name", "dtype", "combine"),
    [
        ("atomic_add", jnp.float32, np.sum),
        ("atomic_add", jnp.bfloat16, np.sum),
        ("atomic_max", jnp.float16, np.max),
        ("atomic_xor", jnp.int32, np.bitwise_xor.reduce),
    ],
)
def test_blocks_combine_their_tiles_atomically(name, dtype, combine):
    x = integers(0, (4, 64, 32), dtype)

    def run(x):
        total = jax.new_ref(x[0])

        def body(x_ref, total_ref):
            getattr(plgpu, name)(total_ref, x_ref[lax.axis_index("block") + 1])

        plgpu.kernel(body, out_type=(), grid=(3,), grid_names=("block",))(x, total)
        return total[...]

    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(jax.jit(run)(x), combine(x, axis=0))


def gather_and_scatter(x, sources, targets):
    def body(x_ref, sources_ref, targets_ref, out_ref, stage, landed):
        rows = [load(ref, plgpu.Layout.TMA_INDICES) for ref in (sources_ref, targets_ref)]
        plgpu.copy_gmem_to_smem(x_ref.at[rows[0], :], stage, landed)
        plgpu.barrier_wait(landed)
        plgpu.copy_smem_to_gmem(stage, out_ref.at[rows[1], :])  # scatter
        plgpu.wait_smem_to_gmem(0)

    scratch = [swizzled(x.shape, x.dtype, 128), plgpu.Barrier()]
    return plgpu.kernel(body, out_type=like(x), scratch_types=scratch)(x, sources, targets)


def test_rows_are_gathered_with_zeros_outside_and_scattered():
    x, random = integers(0, (64, 64), np.float32), np.random.default_rng(1)
    sources = random.integers(0, 80, 64, np.uint32)
    targets = random.permutation(64).astype(np.uint32)
    with tilesim.emulate("b200"):
        out = np.asarray(gather_and_scatter(x, sources, targets))
    np.testing.assert_array_equal(out[targets], np.pad(x, ((0, 16), (0, 0)))[sources])


def test_scattering_to_one_row_twice_is_a_race():
    rows = np.arange(64, dtype=np.uint32)
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    finding = finding_of("b200", lambda: gather_and_scatter(x, rows, rows % 60))
    assert (finding.kind, finding.line) == ("race", line_of("scatter", __file__))


def copy_through_cp_async(x, *, uses_barrier, waits):
    def body(ctx, x_ref, out_ref, scratch):
        stage, landed = scratch
        ctx.async_copy(
            src_ref=x_ref,
            dst_ref=stage,
            implementation=mgpu.AsyncCopyImplementation.CP_ASYNC,
            oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            barrier=landed if uses_barrier else None,
        )
        if waits:
            landed.wait() if uses_barrier else ctx.await_cp_async_copy(0)
        tile = mgpu.FragmentedArray.load_strided(stage)  # read of the copy
        tile.store_untiled(out_ref)

    return plain_kernel(body, x, x, (like(x), mgpu.Barrier(1)))(x)


@pytest.mark.parametrize("uses_barrier", [False, True])
def test_cp_async_must_be_awaited(uses_barrier):
    x = integers(0, (16, 128), np.float32)
    with tilesim.emulate("h100"):
        out = copy_through_cp_async(x, uses_barrier=uses_barrier, waits=True)
    np.testing.assert_array_equal(out, x)
    finding = finding_of(
        "h100", lambda: copy_through_cp_async(x, uses_barrier=uses_barrier, waits=False)
    )
    assert (finding.kind, finding.line) == ("race", line_of("read of the copy", __file__))


def on_a_pair(body, x, barrier):
    scratch = [swizzled(x.shape[1:], x.dtype, 128), barrier]
    pair = {"cluster": (2,), "cluster_names": ("pair",)}
    return plgpu.kernel(body, out_type=like(x), scratch_types=scratch, **pair)(x)


def test_blocks_store_into_each_other():
    def body(x_ref, out_ref, stage, landed):
        own = lax.axis_index("pair")
        tile = load(x_ref.at[own])
        plgpu.async_store_smem(tile, stage, landed, cluster_idx=1 - own, cluster_dim="pair")
        plgpu.barrier_wait(landed)
        out_ref[own] = load(stage)

    x = integers(0, (2, 64, 32), np.float32)
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(on_a_pair(body, x, plgpu.Barrier()), x[::-1])


def read_the_peer(x, *, lingers):
    def body(x_ref, out_ref, stage, together):
        own = lax.axis_index("pair")
        stage[...] = load(x_ref.at[own])
        plgpu.barrier_arrive(together)
        plgpu.barrier_wait(together)
        out_ref[own] = load(plgpu.cluster_ref(stage, {"pair": 1 - own}))
        if lingers:
            plgpu.barrier_arrive(together)
            plgpu.barrier_wait(together)

    return on_a_pair(body, x, plgpu.ClusterBarrier(collective_axes=("pair",)))


def test_a_block_must_outlive_the_reads_of_its_shared_memory():
    x = integers(0, (2, 64, 32), np.float32)
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(read_the_peer(x, lingers=True), x[::-1])
    finding = finding_of("h100", lambda: read_the_peer(x, lingers=False))
    assert (finding.kind, finding.buffer) == ("race", "stage")
    assert "exit" in finding.message


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int8, jnp.bfloat16])
def test_mma_of_registers(dtype):
    a, b = integers(1, (64, 128), dtype), integers(2, (8, 128), dtype)
    acc_dtype = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else jnp.float32

    def body(a_ref, b_ref, out_ref):
        acc = plgpu.layout_cast(jnp.zeros(out_ref.shape, acc_dtype), plgpu.Layout.MMA_ACC(dtype))
        lhs = load(a_ref, plgpu.Layout.MMA_LHS(dtype))
        out_ref[...] = plgpu.mma(acc, lhs, load(b_ref.T, plgpu.Layout.MMA_RHS(dtype)))

    with tilesim.emulate("h100"):
        product = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((64, 8), acc_dtype))(a, b)
    np.testing.assert_array_equal(product, a.astype(np.int32) @ b.astype(np.int32).T)


def test_prints_reach_the_file_descriptor(capfd):
    def body(x_ref, out_ref):
        pl.debug_print("block {} has {}", lax.axis_index("block"), x_ref[1])

    x = np.full(128, 1.5, np.float32)
    with tilesim.emulate("h100", checks="off"):
        plgpu.kernel(body, out_type=like(x), grid=(2,), grid_names=("block",))(x)
    assert capfd.readouterr().out == "block 0 has 1.500000\nblock 1 has 1.500000\n"


def test_the_profiler_records_events_in_order(tmp_path):
    params = plgpu.CompilerParams(profile_space=16, profile_dir=str(tmp_path))
    with tilesim.emulate("h100"):
        gpu_double(np.ones(256, np.float32), compiler_params=params)
    (trace,) = tmp_path.iterdir()
    times = [event["ts"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert len(times) >= 2
    assert times == sorted(times)
