"""Correct kernels on several GPUs, held against NumPy."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import collective_matmul_mgpu
from jax.experimental.pallas.ops.gpu.all_gather_mgpu import all_gather
from jax.experimental.pallas.ops.gpu.reduce_scatter_mgpu import reduce_scatter
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from meshes import P, on_devices, rolled, rows, silent
from small_kernels import like, plain_kernel

import tilesim

SEMAPHORE = plgpu.SemaphoreType.REGULAR
TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
SWIZZLED = (plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))

pytestmark = pytest.mark.every_jax


def neighbour(step):
    return lax.rem(lax.axis_index("x") + step, lax.axis_size("x"))


def meet(semaphore):
    plgpu.semaphore_signal_multicast(semaphore, collective_axes="x")
    pl.semaphore_wait(semaphore, lax.axis_size("x"))


@pytest.mark.parametrize("semantics", plgpu.LoweringSemantics)
@pytest.mark.parametrize("route", ["store", "load", "copy out", "copy in"])
def test_a_tile_moves_to_the_next_device(route, semantics):
    def body(x_ref, out_ref, staged, landed, done):
        source, target = (
            plgpu.remote_ref(x_ref, neighbour(2)),
            plgpu.remote_ref(out_ref, neighbour(1)),
        )
        if route == "store":
            target[...] = x_ref[...]
        elif route == "load":
            out_ref[...] = source[...]
        else:
            plgpu.copy_gmem_to_smem(source if route == "copy in" else x_ref, staged, landed)
            plgpu.barrier_wait(landed)
            plgpu.copy_smem_to_gmem(staged, target if route == "copy out" else out_ref)
            plgpu.wait_smem_to_gmem(0)
        plgpu.semaphore_signal_parallel(
            *(plgpu.SemaphoreSignal(done, device_id=neighbour(step)) for step in (1, 2))
        )
        pl.semaphore_wait(done, 2)

    kernel = plgpu.kernel(
        body,
        out_type=TILE,
        scratch_types=[
            plgpu.SMEM(TILE.shape, TILE.dtype, transforms=SWIZZLED),
            plgpu.Barrier(),
            SEMAPHORE,
        ],
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
    )
    np.testing.assert_array_equal(silent(3, kernel, rows(3)), rolled(rows(3)))


@pytest.mark.parametrize("route", ["registers", "tiled copy", "bulk copy"])
def test_a_multicast_store_reaches_every_device(route):
    def body(x_ref, out_ref, staged, landed, done):
        own = pl.ds(8 * lax.axis_index("x"), 8)
        if route == "registers":
            plgpu.multimem_store(x_ref[...], out_ref.at[own], "x")
        else:
            plgpu.copy_gmem_to_smem(x_ref, staged, landed)
            plgpu.barrier_wait(landed)
            plgpu.copy_smem_to_gmem(staged, plgpu.multicast_ref(out_ref, "x").at[own])
            plgpu.wait_smem_to_gmem(0)
        meet(done)

    x = rows(4)
    staged = plgpu.SMEM(TILE.shape, TILE.dtype, transforms=SWIZZLED * (route == "tiled copy"))
    kernel = plgpu.kernel(
        body, out_type=like(x), scratch_types=[staged, plgpu.Barrier(), SEMAPHORE]
    )
    np.testing.assert_array_equal(silent(4, kernel, x), np.tile(x, (4, 1)))


def test_devices_are_numbered_by_the_axes_of_their_mesh():
    def body(out_ref, done):
        row, column = lax.axis_index("y"), lax.axis_index("x")
        above = {"y": 1 - row}
        plgpu.remote_ref(out_ref, above)[...] = jnp.full((1, 128), 10 * row + column)
        pl.semaphore_signal(done, device_id=above)
        pl.semaphore_wait(done)

    out = jax.ShapeDtypeStruct((1, 128), jnp.int32)
    kernel = plgpu.kernel(body, out_type=out, scratch_types=[SEMAPHORE])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("y", "x"))
    mapped = jax.shard_map(kernel, mesh=mesh, in_specs=(), out_specs=P("y", "x"), check_vma=False)
    with tilesim.emulate("b200") as run:
        result = np.asarray(jax.jit(mapped)())
    assert (result[:, ::128].tolist(), run.findings) == ([[10, 11, 12, 13], [0, 1, 2, 3]], [])


@pytest.mark.parametrize("knows_mesh", [True, False], ids=["metadata", "nvshmem"])
def test_plain_mosaic_gpu(knows_mesh):
    def body(ctx, x_ref, semaphore, out_ref, _):
        own = ctx.device_id()
        other = arith.subi(arith.constant(own.type, 1), own)
        mgpu.FragmentedArray.load_strided(x_ref).store_untiled(ctx.to_remote(out_ref, other))
        mgpu.warpgroup_barrier()
        everyone = mgpu.utils.memref_ptr(ctx.to_remote_multicast(semaphore).ref)
        mgpu.SemaphoreRef.signal_multimem(everyone, 1)
        mgpu.SemaphoreRef(mgpu.utils.memref_ptr(semaphore)).wait(2)

    zero = np.zeros(1, np.int32)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    with tilesim.emulate("h100") as run:
        with jax.set_mesh(mesh if knows_mesh else None):
            kernel = plain_kernel(body, TILE, TILE, inout_shape=like(zero))
        result = on_devices(2, lambda x: kernel(x, zero)[0], rows(2))
    assert (run.findings, "nvshmem_ptr" in run.launches[0].module) == ([], not knows_mesh)
    np.testing.assert_array_equal(result, rolled(rows(2)))


def test_a_multimem_bulk_reduction_reaches_every_device():
    def body(ctx, x_ref, semaphore, sum_ref, out_ref, staged):
        for ref in (staged, out_ref):
            mgpu.FragmentedArray.load_strided(x_ref).store_untiled(ref)
        mgpu.commit_shared()
        ends = [mgpu.utils.memref_ptr(it) for it in (ctx.to_remote_multicast(sum_ref).ref, staged)]
        ptx = """multimem.cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32
            [$0], [$1], 4096;
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
        with mgpu.single_thread():
            llvm.inline_asm(ir.Type.parse("!llvm.void"), ends, ptx, "l,r", has_side_effects=True)
        mgpu.warpgroup_barrier()
        everyone = mgpu.utils.memref_ptr(ctx.to_remote_multicast(semaphore).ref)
        mgpu.SemaphoreRef.signal_multimem(everyone, 1)
        mgpu.SemaphoreRef(mgpu.utils.memref_ptr(semaphore)).wait(2)

    zero, zeros, x = np.zeros(1, np.int32), np.zeros(TILE.shape, np.float32), rows(2)
    with tilesim.emulate("h100") as run:
        kernel = plain_kernel(body, TILE, TILE, TILE, inout_shape=(like(zero), TILE))
        result = on_devices(2, lambda x: kernel(x, zero, zeros)[-1], x)
    assert not run.findings
    np.testing.assert_array_equal(result, np.tile(x[:8] + x[8:], (2, 1)))


@pytest.mark.skipif(not hasattr(plgpu, "get_barrier_semaphore"), reason="it is new in JAX 0.12")
def test_barrier_semaphores_last_from_launch_to_launch():
    def launch(count, x):
        def body(x_ref, out_ref):
            barrier = plgpu.get_barrier_semaphore().at[0]
            pl.semaphore_signal(barrier, device_id=neighbour(1))
            pl.semaphore_wait(barrier, count, decrement=False)
            out_ref[...] = x_ref[...] + pl.semaphore_read(barrier).astype(jnp.float32)

        params = plgpu.CompilerParams(collective_id=5)
        return plgpu.kernel(body, out_type=TILE, compiler_params=params)(x)

    result = silent(2, lambda x: launch(2, launch(1, x)), rows(2))
    np.testing.assert_array_equal(result, rows(2) + 1 + 2)


@jax.jit
def pass_on(x):
    def body(x_ref, out_ref, done):
        plgpu.remote_ref(out_ref, neighbour(1))[...] = x_ref[...]
        meet(done)

    return plgpu.kernel(body, out_type=TILE, scratch_types=[SEMAPHORE])(x)


def test_independent_launches_meet_in_one_order():
    """XLA would start each as soon as its input is ready, which differs from device to device."""

    def nested(x):
        x = lax.fori_loop(0, 2, lambda _, x: pass_on(x), (x @ x)[:8, :128])
        return lax.cond(x[0, 0] >= 0, pass_on, lambda x: x, x)

    mesh = jax.sharding.Mesh(jax.devices(), "x")
    direct, nested = (
        jax.shard_map(one, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        for one in (lambda x: pass_on((x @ x)[:8, :128]), nested)
    )
    program = jax.jit(lambda squares: [(direct(x), nested(x + 1)) for x in squares])
    squares = np.random.default_rng(0).integers(0, 3, (6, 8, 256, 256)).astype(np.float32)
    corner = lambda x: (x @ x)[:, :8, :128]
    with tilesim.emulate("h100"):
        results = program(list(squares.reshape(6, -1, 256)))
    for x, (once, thrice) in zip(squares, results, strict=True):
        np.testing.assert_array_equal(once.reshape(8, 8, 128), np.roll(corner(x), 1, axis=0))
        np.testing.assert_array_equal(thrice.reshape(8, 8, 128), np.roll(corner(x + 1), 3, axis=0))


def test_many_calls_in_a_row():
    mesh, x = jax.sharding.Mesh(jax.devices(), "x"), rows(8)
    step = jax.jit(
        jax.shard_map(pass_on, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    )
    with tilesim.emulate("h100"):
        for _ in range(65):
            x = step(x)
    np.testing.assert_array_equal(x, rolled(rows(8)))


def test_the_shipped_all_gather():
    x = rows(8, jnp.bfloat16)
    gather = functools.partial(all_gather, axis_name="x", num_blocks=2, tile_size=256, vec_size=2)
    np.testing.assert_array_equal(silent(8, gather, x), np.tile(x, (8, 1)))


@pytest.mark.parametrize(
    ("dtype", "reduction", "reference"),
    [(np.float32, "add", np.add), (np.float16, "max", np.maximum), (np.int32, "min", np.minimum)],
)
def test_the_shipped_reduce_scatter(dtype, reduction, reference):
    x = rows(64, dtype)
    scatter = functools.partial(reduce_scatter, axis_name="x", reduction=reduction, num_blocks=2)
    np.testing.assert_array_equal(silent(8, scatter, x), reference.reduce(x.reshape(8, 64, 128)))


def test_the_shipped_collective_matmul():
    random = np.random.default_rng(0)
    lhs, rhs = (random.integers(-2, 3, (8 * 128, 128)).astype(np.float16) for _ in range(2))
    config = collective_matmul_mgpu.TuningConfig(64, 64, 64, max_concurrent_steps=2)
    matmul = functools.partial(
        collective_matmul_mgpu.all_gather_lhs_matmul, axis_name="x", config=config
    )
    # It starts a block for each multiprocessor, of which most would have no tile.
    with tilesim.emulate("h100") as run, mock.patch.object(jax.Device, "core_count", 3):
        result = on_devices(8, matmul, lhs, rhs)
    assert run.findings == []
    expected = lhs.astype(np.float32) @ rhs.reshape(8, 128, 128).astype(np.float32)
    np.testing.assert_array_equal(result.reshape(expected.shape), expected)
